"""What the chunked forward returns. It needs no Triton, since torch.compile asks for the shapes too."""

from typing import Any

import torch
from torch import Tensor

from .chunk_tiling import pad
from .operands import Operands


def allocate(*args: Any) -> list[Tensor]:
    """o, the final state, the masks, and for each chunk and head its operands, its decay and the state before it."""
    *operands, precision, training = args
    op = Operands._make(operands)
    sequences, T, H = op.sizes
    C, K, V = pad(int(op.k.shape[3]), int(op.v.shape[3]), precision)
    slots, dtype = count_slots(sequences, T, H, C, op.cu_seqlens is not None), operand_dtype(precision)
    return [
        *op.new_results(),
        new_masks(op.q, op.gk, C, precision, not op.has_head_gates),
        op.q.new_empty(slots, C * (2 * K + C), dtype=dtype),
        op.q.new_empty(slots, K, dtype=torch.float32),
        op.q.new_empty(slots if training else 0, K, V, dtype=dtype),
    ]


def count_slots(sequences: int, T: int, H: int, C: int, is_packed: bool) -> int:
    """One for each chunk and head, however T is divided among packed sequences."""
    return H * (T // C + sequences if is_packed else sequences * ((T + C - 1) // C))


def operand_dtype(precision: str) -> torch.dtype:
    return torch.bfloat16 if precision == "bf16" else torch.float32


def new_masks(q: Tensor, gates: Tensor | None, C: int, precision: str, are_needed: bool) -> Tensor:
    """Gates are summed by products with the masks: as they are if they have 16 bits, and else in two parts."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    if gates is not None and gates.dtype.itemsize == 2:
        dtype = gates.dtype
    return q.new_empty(C.bit_length() + 2 if are_needed else 0, C, C, dtype=dtype)
