"""Which kernels take a call, and in what precision."""

import torch
from torch import Tensor

from .chunk_tiling import MAX_FEATURES
from .operands import Operands

# Below this mean length most of a chunk is padding, and the recurrent kernel is faster.
_SHORTEST_CHUNKED = 16


def why_recurrent(op: Operands, mode: str, tf32: bool) -> str | None:
    """None if the chunked kernels run."""
    sequences, T, H = op.sizes
    features = max(op.k.shape[3], op.v.shape[3])
    if mode == "recurrent":
        return "asked for"
    if op.gv is not None:
        return "gv"
    if features > MAX_FEATURES:
        return f"K or V above {MAX_FEATURES}"
    if H * features >= 2**25:
        return "too many heads"  # Offsets within a chunk have 32 bits.
    if mode == "auto" and chunk_precision(op.q, op.k, op.v, tf32) == "tf32x3":
        return "exact fp32"
    if mode == "auto" and op.q.shape[0] * T < _SHORTEST_CHUNKED * sequences:
        return "few tokens"
    return None


def chunk_precision(q: Tensor, k: Tensor, v: Tensor, tf32: bool) -> str:
    """The operands of the chunked products. fp16 lacks the range for decays and states; tf32 has its digits."""
    if q.dtype == k.dtype == v.dtype == torch.bfloat16:
        return "bf16"
    return "tf32" if tf32 or q.dtype != torch.float32 else "tf32x3"
