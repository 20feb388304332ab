"""The runners: named implementations of each family, and the contexts that they run in."""

from ._contexts import DisableCuDNN, DummyContext
from ._registry import get_nn_runners, nn_runners
from ._runner import RNNRunner

__all__ = ["DisableCuDNN", "DummyContext", "RNNRunner", "get_nn_runners", "nn_runners"]
