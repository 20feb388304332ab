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
    slots = H * (sequences * ((T + C - 1) // C) if op.cu_seqlens is None else T // C + sequences)
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    # Gates are summed by products with the masks: as they are if they have 16 bits, and else in two parts.
    gate_dtype = torch.bfloat16 if precision == "bf16" else torch.float16
    if op.gk is not None and op.gk.dtype.itemsize == 2:
        gate_dtype = op.gk.dtype
    return [
        *op.new_results(),
        op.q.new_empty(0 if op.has_head_gates else C.bit_length() + 2, C, C, dtype=gate_dtype),
        op.q.new_empty(slots, C * (2 * K + C), dtype=dtype),
        op.q.new_empty(slots, K, dtype=torch.float32),
        op.q.new_empty(slots if training else 0, K, V, dtype=dtype),
    ]
