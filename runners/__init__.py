"""The runners: named implementations of each family, and the contexts that they run in."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names

if TYPE_CHECKING:
    from ._core.contexts import DisableCuDNN as DisableCuDNN
    from ._core.contexts import DummyContext as DummyContext
    from ._core.runner import RNNRunner as RNNRunner
    from ._select.own_family import family_of as family_of
    from ._select.own_family import reference_of as reference_of
    from ._select.registry import get_nn_runners as get_nn_runners
    from ._select.registry import nn_runners as nn_runners
    from ._select.registry import register as register

# Loaded on first use, because they import torch, which reading saved results does not need.
_HOMES = {
    "._core.contexts": ["DisableCuDNN", "DummyContext"],
    "._core.runner": ["RNNRunner"],
    "._select.own_family": ["family_of", "reference_of"],
    "._select.registry": ["get_nn_runners", "nn_runners", "register"],
}
__all__ = [name for names in _HOMES.values() for name in names]
__getattr__, __dir__ = lazy_names(globals(), _HOMES)
