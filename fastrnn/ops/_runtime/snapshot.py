"""Copies of CPU tensors, such as lengths, that are read after a call has returned.

By then a data loader may have refilled the original. Autograd would refuse that or, through NumPy, not notice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .autograd import needs_custom_op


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
