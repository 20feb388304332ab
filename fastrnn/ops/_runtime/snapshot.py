"""Copies of tensors that are read after a call has returned, by when the original may have been overwritten.

A data loader may refill lengths on the CPU, which autograd would refuse or, through NumPy, not notice. The compiler's
CUDA graphs overwrite their results at the next call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .autograd import needs_custom_op
from .composite import why_composite


def host_operation(name: str, run: Callable[..., Tensor], allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`run` reads CPU memory at every call: the compiler neither drops it, as it would a clone, nor replays it."""
    op = torch.library.custom_op(f"fastrnn::{name}", run, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
    op.register_fake(allocate)

    def call(*args: Any) -> Tensor:
        result: Tensor = op(*args) if needs_custom_op() else run(*args)
        return result

    return call


def _copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


snapshot = host_operation("snapshot", _copy, lambda x: x.new_empty(x.shape))
torch.library.register_autograd("fastrnn::snapshot", lambda ctx, grad: grad)


def outlasting(x: Tensor) -> Tensor:
    """For a state, which the caller will pass to the next call."""
    return snapshot(x) if torch.compiler.is_compiling() and x.is_cuda and not why_composite() else x
