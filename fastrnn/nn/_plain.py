"""Whether calling a submodule would do no more than PyTorch's formula on its parameters.

Only then may a layer read the parameters and skip the call. Adapters, offloading, quantisation and profilers all work
by changing what the call does.
"""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops._runtime import private

_PLAIN = Tensor, nn.Parameter
_DEFINITIONS = {
    "torch.nn.modules.linear.Linear.forward",
    "torch.nn.modules.normalization.LayerNorm.forward",
    "torch.nn.functional.layer_norm",
    *private.CALL_DEFINITIONS,
}


@private.assume_constant_result  # The compiler does not watch these for torch.nn's own layers either.
def is_torch_nn_unpatched() -> bool:
    """Whether every function that a call of a Linear or a LayerNorm passes through is still PyTorch's."""
    calls = *private.call_methods(nn.Linear), *private.call_methods(nn.LayerNorm)
    return F.linear is private.linear and _are_pytorchs(nn.Linear.forward, nn.LayerNorm.forward, F.layer_norm, *calls)


def is_plain_linear(linear: Any, inputs: int, outputs: int) -> bool:
    if type(linear) is not nn.Linear or private.is_intercepted(linear):
        return False
    bias = linear.bias
    return _is_plain(linear.weight, (outputs, inputs)) and (bias is None or _is_plain(bias, (outputs,)))


def is_plain_norm(norm: Any, width: int) -> bool:
    if type(norm) is not nn.LayerNorm or private.is_intercepted(norm) or norm.normalized_shape != (width,):
        return False
    return _is_plain(norm.weight, (width,)) and _is_plain(norm.bias, (width,))


@functools.lru_cache(maxsize=8)
def _are_pytorchs(*functions: object) -> bool:
    """By where they were defined: a patch may be older than this module, and functools.wraps copies names."""
    return all(
        type(f) is FunctionType and f"{f.__globals__.get('__name__')}.{f.__code__.co_qualname}" in _DEFINITIONS
        for f in functions
    )


def _is_plain(x: Any, shape: tuple[int, ...]) -> bool:
    if type(x) not in _PLAIN and (torch.compiler.is_dynamo_compiling() or type(x) not in private.TRACING_TENSORS):
        return False
    return bool(x.shape == shape and x.layout == torch.strided)
