"""The gradients of q and k, which the kernels give for each value head and with the norms held constant."""

import torch
import triton
from torch import Tensor

from .._gla.chunk_buffers import operand_dtype
from .._runtime.triton_launch import on_grid
from .key_kernels import gather_gradients
from .operands import Operands


def new_terms(op: Operands) -> list[Tensor]:
    """Unfilled. They are the gradients themselves where nothing is left to do."""
    if op.group == 1 and not op.normalize:
        return [torch.empty_like(op.q), torch.empty_like(op.k)]
    return [x.new_empty((*op.v.shape[:3], x.shape[3]), dtype=operand_dtype(op.path)) for x in (op.q, op.k)]


def gather(op: Operands, x: Tensor, terms: Tensor) -> Tensor:
    if op.group == 1 and not op.normalize:
        return terms
    dx, K = terms if terms.dtype == x.dtype and op.group == 1 else torch.empty_like(x), x.shape[3]
    rows, KP = x.numel() // K, triton.next_power_of_2(K)
    block = max(1, 2048 // KP)
    on_grid(gather_gradients, -(-rows // block))(x, terms, dx, rows, K, KP, block, op.group, op.normalize)
    return dx
