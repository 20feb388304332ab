"""Public names that load on first use, since torch and pandas take seconds to import."""

import importlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any


def lazy_names(
    namespace: dict[str, Any], homes: Mapping[str, Iterable[str]], submodules: Collection[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`. `homes` has the names that each module defines."""
    home_of = {name: home for home, names in homes.items() for name in names}

    def find(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f".{name}", namespace["__package__"])
        if name not in home_of:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return getattr(importlib.import_module(home_of[name], namespace["__package__"]), name)

    return find, lambda: sorted({*namespace, *home_of, *submodules})
