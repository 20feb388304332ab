"""Ways in which honest kernels round, for yardsticks. None changes the function in exact arithmetic."""

import torch
from torch import Tensor

from ..ops._checks import state_dtype
from ..ops._scan.reference import scan_reference

_CHUNK = 64


def truncated_to_tf32(x: Tensor) -> Tensor:
    """Triton drops an fp32 operand's last 13 bits, where cuBLAS rounds them."""
    return (x.view(torch.int32) & -(2**13)).view(torch.float32) if x.dtype == torch.float32 else x


def through_chunk_sums(log_gates: Tensor, axis: int) -> Tensor:
    """The gates that a chunked kernel in effect uses: differences of their running sum within each chunk."""
    sums = (chunk.cumsum(axis) for chunk in log_gates.to(state_dtype(log_gates.dtype)).split(_CHUNK, axis))
    return torch.cat([x.diff(dim=axis, prepend=torch.zeros_like(x.narrow(axis, 0, 1))) for x in sums], axis)


def log_space_scan(a: Tensor, x: Tensor, initial_state: Tensor | None = None, reverse: bool = False) -> Tensor:
    # The logarithm's gradient would overflow for the smallest gates.
    usable = a.abs() > 1e-18
    rounded = through_chunk_sums(a.where(usable, 1).log(), 0).exp()
    return scan_reference(rounded.where(usable, a), x, initial_state, reverse)
