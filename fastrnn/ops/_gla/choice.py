"""Which kernels of linear attention take a call, and in what precision."""

import torch
from torch import Tensor

from .._runtime.backend import Backend, choose_backend, fallback
from .._runtime.composite import why_composite
from .._runtime.tf32 import allows_tf32
from .chunk_tiling import MAX_FEATURES

# A recurrent program holds whole rows of the state in registers.
_WIDEST = 2048
# Below this mean length most of a chunk is padding, and the recurrent kernel is faster.
_SHORTEST_CHUNKED = 16


def settings(device: torch.device, dtype: torch.dtype) -> tuple[bool, bool]:
    """Whether there are kernels for such tensors, and whether matrix products may use TF32."""
    return choose_backend(device, dtype).kernels, allows_tf32("matmul")


def current_settings(q: Tensor) -> tuple[bool, bool]:
    if torch.compiler.is_compiling():
        from .traced import constant_settings

        return constant_settings(q.device, q.dtype)
    return settings(q.device, q.dtype)


def fits_kernels(q: Tensor, v: Tensor) -> bool:
    return q.numel() > 0 and q.shape[3] <= _WIDEST and v.shape[3] <= _WIDEST


def why_recurrent(
    q: Tensor, k: Tensor, v: Tensor, sizes: tuple[int, int, int], mode: str, tf32: bool, gv: Tensor | None = None
) -> str | None:
    """None if the chunked kernels run. `sizes` are the sequences, T and heads."""
    sequences, T, H = sizes
    features = max(k.shape[3], v.shape[3])
    if mode == "recurrent":
        return "asked for"
    if gv is not None:
        return "gv"
    if features > MAX_FEATURES:
        return f"K or V above {MAX_FEATURES}"
    if H * features >= 2**25:
        return "too many heads"  # Offsets within a chunk have 32 bits.
    if mode == "auto" and chunk_precision(q, k, v, tf32) == "tf32x3":
        return "exact fp32"
    if mode == "auto" and q.shape[0] * T < _SHORTEST_CHUNKED * sequences:
        return "few tokens"
    return None


def chunk_precision(q: Tensor, k: Tensor, v: Tensor, tf32: bool) -> str:
    """The operands of the chunked products. fp16 lacks the range for decays and states; tf32 has its digits."""
    if q.dtype == k.dtype == v.dtype == torch.bfloat16:
        return "bf16"
    return "tf32" if tf32 or q.dtype != torch.float32 else "tf32x3"


def describe_path(q: Tensor, k: Tensor, v: Tensor, mode: str = "auto", gv: Tensor | None = None) -> Backend:
    """What runs for these unpacked tensors, and why if it is not what `mode` names."""
    chosen = fallback(tool) if (tool := why_composite()) else choose_backend(q.device, q.dtype)
    if not chosen.kernels:
        return chosen
    if max(q.shape[3], v.shape[3]) > _WIDEST:
        return fallback(f"K or V above {_WIDEST}")
    tf32 = allows_tf32("matmul")
    reason = why_recurrent(q, k, v, (v.shape[0], v.shape[1], v.shape[2]), mode, tf32, gv)
    if reason is None:
        path = f"chunk, {chunk_precision(q, k, v, tf32)}"
    else:
        path = "recurrent" if mode == "recurrent" else f"recurrent: {reason}"
    return Backend(True, f"{chosen.label} ({path})")
