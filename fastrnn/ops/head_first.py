"""Gated linear attention on [B, H, T, ·] tensors. See `fastrnn.ops.gla` for the arguments."""

from torch import Tensor

from ._gla import attend as _attend
from ._gla.arguments import check_arguments as _check_arguments
from ._gla.reference import gla_reference as _gla_reference
from ._runtime.snapshot import outlasting as _outlasting

__all__ = ["fused_chunk_gla", "fused_recurrent_gla", "naive_recurrent_gla"]


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Returns (o, final state or None), or (o, o_reverse) with `causal=False`.

    `scale=-1` also means the default. `initial_state` starts the forward direction only.
    """
    return _fused("recurrent", q, k, v, gk, gv, scale, initial_state, output_final_state, causal)


def fused_chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """As `fused_recurrent_gla`, in chunks on tensor cores. With `gv`, or K or V above 256, it runs that function."""
    return _fused("chunk", q, k, v, gk, gv, scale, initial_state, output_final_state, causal)


def naive_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    causal: bool = True,
) -> tuple[Tensor, Tensor]:
    """The step-by-step reference. Returns (o, final state) whatever `output_final_state` says, or (o, o_reverse)."""
    _check_arguments(q, k, v, gk, None, initial_state, head_first=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    gate = None if gk is None else gk.transpose(1, 2)
    o, state = _gla_reference(q, k, v, gate, initial_state=initial_state)
    second = state if causal else _gla_reference(q, k, v, gate, reverse=True)[0].transpose(1, 2)
    return o.transpose(1, 2), second


def _fused(
    mode: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None,
    gv: Tensor | None,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: bool,
    causal: bool,
) -> tuple[Tensor, Tensor | None]:
    _check_arguments(q, k, v, gk, gv, initial_state, head_first=True)
    scale = None if scale == -1 else scale
    o, state = _attend(
        q, k, v, gk, gv, initial_state, None, scale, reverse=False, state_v_first=False, head_first=True, mode=mode
    )
    if causal:
        return o, _outlasting(state) if output_final_state else None
    o_reverse, _ = _attend(
        q, k, v, gk, gv, None, None, scale, reverse=True, state_v_first=False, head_first=True, mode=mode
    )
    return o, o_reverse
