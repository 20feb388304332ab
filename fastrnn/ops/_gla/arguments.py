"""Checks of GLA's arguments."""

import torch
from torch import Tensor

from .._runtime.checks import REAL, check_shape, check_tensors, given

_MODES = ("auto", "chunk", "recurrent")


def check_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None,
    gv: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None = None,
    *,
    state_v_first: bool = False,
    head_first: bool = False,
) -> None:
    check_tensors(REAL, q=q, k=k, v=v, **given(gk=gk, gv=gv, initial_state=initial_state))
    axes = "B, H, T" if head_first else "B, T, H"
    check_keys(q, k, v, axes)
    H, V = q.shape[1 if head_first else 2], v.shape[3]
    check_shape("v", v, (*q.shape[:3], V), f"the {axes} of q")
    if gk is not None and gk.shape != (*q.shape[:3], 1):
        check_shape("gk", gk, q.shape, "the shape of k, or 1 for K")
    check_shape("gv", gv, v.shape, "the shape of v")
    check_state(initial_state, cu_seqlens, q, H, V, state_v_first)


def check_mode(mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(_MODES)}")


def check_scale(scale: float | None, q: Tensor) -> float:
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale must be a number, and gets no gradient; multiply q by a learned scale instead")
    try:
        return float(q.shape[-1] ** -0.5 if scale is None else scale)
    except (TypeError, ValueError) as error:
        raise type(error)(f"scale must be a real number: {error}") from None


def check_keys(q: Tensor, k: Tensor, v: Tensor, axes: str) -> None:
    for name, tensor, features in ("q", q, "K"), ("v", v, "V"):
        if tensor.ndim != 4 or tensor.shape[-1] == 0:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{axes}, {features}], {features} > 0")
    check_shape("k", k, q.shape, "the shape of q")


def check_state(
    initial_state: Tensor | None, cu_seqlens: Tensor | None, q: Tensor, H: int, V: int, state_v_first: bool
) -> None:
    B, K = q.shape[0], q.shape[3]
    if cu_seqlens is not None:
        _check_offsets(cu_seqlens, q)
        B = cu_seqlens.shape[0] - 1
    shape, meaning = ((B, H, V, K), "V, K") if state_v_first else ((B, H, K, V), "K, V")
    check_shape("initial_state", initial_state, shape, f"sequences, heads, {meaning}")


def check_offset_values(cu_seqlens: Tensor, T: int) -> None:
    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets[-1] != T:
        raise ValueError(f"cu_seqlens runs from {offsets[0]} to {offsets[-1]}; expected 0 to T = {T}")
    for index in range(1, len(offsets)):
        if offsets[index] < offsets[index - 1]:
            raise ValueError(
                f"cu_seqlens falls from {offsets[index - 1]} to {offsets[index]} at index {index}; "
                "expected rising offsets"
            )


def _check_offsets(cu_seqlens: Tensor, q: Tensor) -> None:
    check_tensors((torch.int32, torch.int64), cu_seqlens=cu_seqlens)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens has shape {list(cu_seqlens.shape)}; expected [N + 1] for N >= 1 sequences")
    if q.shape[0] != 1:
        raise ValueError(f"q has batch size {q.shape[0]}; expected 1, as cu_seqlens packs sequences along T")
    if cu_seqlens.device not in (q.device, torch.device("cpu")):
        raise ValueError(f"cu_seqlens is on device {cu_seqlens.device}; expected {q.device} or cpu")
