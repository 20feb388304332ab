"""Checkpoints for references. torch.utils.checkpoint would import torch._dynamo, which takes seconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def recomputed(function: Callable[..., Any], *tensors: Tensor | None) -> Any:
    """`function(*tensors)`, which backward runs again so that only `tensors` are kept. It must not be random."""
    return _Recomputed.apply(function, *tensors)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Any], *tensors: Tensor | None) -> Any:
        ctx.function = function
        ctx.save_for_backward(*tensors)
        return function(*tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[1:]
        inputs = [x.detach().requires_grad_() if need else x for x, need in zip(ctx.saved_tensors, needed, strict=True)]
        with torch.enable_grad():
            outputs = ctx.function(*inputs)
        pairs = zip((outputs,) if isinstance(outputs, Tensor) else outputs, grads, strict=True)
        outputs, grads = zip(*[(y, grad) for y, grad in pairs if y.requires_grad], strict=True)
        found = iter(torch.autograd.grad(outputs, [x for x, need in zip(inputs, needed, strict=True) if need], grads))
        return None, *(next(found) if need else None for need in needed)
