"""Ways in which honest kernels round, for yardsticks. None changes the function in exact arithmetic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._bundle import at_least_fp32
from ._steps import stepwise_scan

CHUNK = 64
Rounding = Callable[[Tensor], Tensor]


def truncated_to_tf32(x: Tensor) -> Tensor:
    """Triton drops an fp32 operand's last 13 bits, where cuBLAS rounds them."""
    return (x.view(torch.int32) & -(2**13)).view(torch.float32) if x.dtype == torch.float32 else x


def operand_rounding(dtype: torch.dtype) -> Rounding:
    """What tensor cores make of a factor, in a kernel for `dtype`. The oracle sets the switch for each yardstick."""
    if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return truncated_to_tf32
    return lambda x: x.to(dtype).to(x.dtype)


def rounded_product(a: Tensor, b: Tensor, rounding: Rounding) -> Tensor:
    """a @ b, with the factors rounded, and in backward the gradient too."""
    return _RoundedProduct.apply(a, b, rounding)


class _RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, rounding: Rounding) -> Tensor:
        a, b, ctx.rounding = rounding(a), rounding(b), rounding
        ctx.save_for_backward(a, b)
        return a @ b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (a, b), grad = ctx.saved_tensors, ctx.rounding(grad)
        return (grad @ b.mT).sum_to_size(a.shape), (a.mT @ grad).sum_to_size(b.shape), None


def through_chunk_sums(log_gates: Tensor, axis: int) -> Tensor:
    """The gates that a chunked kernel in effect uses: differences of their running sum within each chunk."""
    sums = (chunk.cumsum(axis) for chunk in log_gates.to(at_least_fp32(log_gates.dtype)).split(CHUNK, axis))
    return torch.cat([x.diff(dim=axis, prepend=torch.zeros_like(x.narrow(axis, 0, 1))) for x in sums], axis)


def log_space_scan(a: Tensor, x: Tensor, initial_state: Tensor | None = None, reverse: bool = False) -> Tensor:
    """Within a chunk, x_s reaches h_t through exp(sum_t - sum_s). Each sum's gradient is then a difference too."""
    # The logarithm's gradient would overflow for the smallest gates.
    usable = a.abs() > 1e-18
    decays, ones = [], []
    for chunk in a.where(usable, 1).log().split(CHUNK):
        sums = chunk.cumsum(0)
        as_target, as_source = sums.clone(), sums.clone()
        decays.append(as_target - torch.cat([torch.zeros_like(sums[:1]), as_source[:-1]]))
        ones.append(as_target - as_source)
    return stepwise_scan(torch.cat(decays).exp().where(usable, a), x * torch.cat(ones).exp(), initial_state, reverse)
