"""The runners: named implementations of each family, and the contexts that they run in."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._contexts import DisableCuDNN, DummyContext
    from ._own_family import family_of, reference_of
    from ._registry import get_nn_runners, nn_runners, register
    from ._runner import RNNRunner

__all__ = [
    "DisableCuDNN",
    "DummyContext",
    "RNNRunner",
    "family_of",
    "get_nn_runners",
    "nn_runners",
    "reference_of",
    "register",
]

# Loaded on first use, because they import torch, which reading saved results does not need.
_HOMES = {
    "DisableCuDNN": "._contexts",
    "DummyContext": "._contexts",
    "RNNRunner": "._runner",
    "get_nn_runners": "._registry",
    "nn_runners": "._registry",
    "register": "._registry",
    "family_of": "._own_family",
    "reference_of": "._own_family",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
