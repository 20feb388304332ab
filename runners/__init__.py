"""The runners: named implementations of each family, and the contexts that they run in."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._contexts import DisableCuDNN, DummyContext
    from ._registry import get_nn_runners, nn_runners
    from ._runner import RNNRunner

__all__ = ["DisableCuDNN", "DummyContext", "RNNRunner", "get_nn_runners", "nn_runners"]

# Loaded on first use, because they import torch, which reading saved results does not need.
_HOMES = {
    "DisableCuDNN": "._contexts",
    "DummyContext": "._contexts",
    "RNNRunner": "._runner",
    "get_nn_runners": "._registry",
    "nn_runners": "._registry",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
