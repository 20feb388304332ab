"""Gated linear attention (Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training", 2023).

S_t = exp(gk_t[:, None] + gv_t[None, :]) ⊙ S_{t-1} + k_t v_tᵀ
o_t = scale·q_tᵀ S_t
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._autograd import differentiable
from .._backend import Backend, choose_backend, fallback
from .._checks import state_dtype
from . import vectorised
from .arguments import check_arguments, check_offset_values

if TYPE_CHECKING:
    from .recurrent import Operands

_MODES = ("auto", "recurrent")
# A program holds whole rows of the state in registers.
_MAX_FEATURES = 2048


def gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    mode: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Returns o [B, T, H, V] in q's dtype, and the final state if asked for.

    q, k and gk are [B, T, H, K]; v and gv are [B, T, H, V]. Gates are natural logarithms of the decay, and a missing
    one is 0. `scale` defaults to K^(-1/2). States are [N, H, K, V], or [N, H, V, K] with `state_v_first`; the final
    one has at least 32 bits. `cu_seqlens` [N + 1] packs N sequences into B = 1.
    """
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; expected one of {', '.join(_MODES)}")
    check_arguments(q, k, v, gk, gv, initial_state, cu_seqlens, state_v_first=state_v_first)
    o, state = attend(q, k, v, gk, gv, initial_state, cu_seqlens, scale, reverse, state_v_first, False)
    return o, state if output_final_state else None


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None,
    gv: Tensor | None,
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    reverse: bool,
    state_v_first: bool,
    head_first: bool,
) -> Sequence[Tensor]:
    """o and the final state, for checked arguments in either layout."""
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale must be a number, and gets no gradient; multiply q by a learned scale instead")
    scale = float(q.shape[-1] ** -0.5 if scale is None else scale)
    args = (q, k, v, gk, gv, initial, cu_seqlens, scale, bool(reverse), bool(state_v_first), head_first)
    # Traced, the PyTorch path would unroll over T and could not read cu_seqlens; the op hides it from the compiler.
    return _gla(*args) if torch.compiler.is_compiling() or _uses_kernels(q, v) else _vectorised(*args)


def backend(device: torch.device, dtype: torch.dtype, K: int, V: int) -> Backend:
    chosen = choose_backend(device, dtype)
    return fallback(f"K or V above {_MAX_FEATURES}") if chosen.kernels and max(K, V) > _MAX_FEATURES else chosen


def _uses_kernels(q: Tensor, v: Tensor) -> bool:
    return q.numel() > 0 and backend(q.device, q.dtype, q.shape[-1], v.shape[-1]).kernels


def _vectorised(*args: Any) -> list[Tensor]:
    *tokenwise, initial, cu_seqlens, scale, reverse, state_v_first, head_first = args
    q, k, v, gk, gv = (x.transpose(1, 2) if head_first and x is not None else x for x in tokenwise)
    if cu_seqlens is not None:
        check_offset_values(cu_seqlens, q.shape[1])
    o, final = vectorised.attend(q, k, v, gk, gv, initial, cu_seqlens, scale, reverse, state_v_first)
    return [o.transpose(1, 2).contiguous() if head_first else o, final]


def _operands(args: tuple[Any, ...]) -> "Operands":
    from .recurrent import Operands

    op = Operands._make(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)
    if op.cu_seqlens is not None and op.cu_seqlens.is_cpu:
        check_offset_values(op.cu_seqlens, op.sizes[1])
        return op._replace(cu_seqlens=op.cu_seqlens.to(op.q.device, non_blocking=True))
    return op


def _allocate(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> list[Tensor]:
    *_, cu_seqlens, _, _, state_v_first, head_first = args
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    cells = (v.shape[3], k.shape[3]) if state_v_first else (k.shape[3], v.shape[3])
    final = q.new_empty(sequences, q.shape[1 if head_first else 2], *cells, dtype=state_dtype(q.dtype))
    return [q.new_empty(v.shape), final]


def _forward(*args: Any) -> list[Tensor]:
    if not _uses_kernels(args[0], args[2]):
        return _vectorised(*args)
    from . import recurrent

    o, final = _allocate(*args)
    recurrent.forward(_operands(args), o, final)
    return [o, final]


def _backward(grads: list[Tensor | None], results: list[Tensor], *args: Any) -> list[Tensor]:
    do, d_final = grads
    do = args[0].new_zeros(args[2].shape) if do is None else do.contiguous()
    if not _uses_kernels(args[0], args[2]):
        return _vectorised_backward(do, d_final, args)
    from . import recurrent

    return recurrent.backward(_operands(args), do, None if d_final is None else d_final.contiguous())


def _vectorised_backward(do: Tensor, d_final: Tensor | None, args: tuple[Any, ...]) -> list[Tensor]:
    def run(leaves: dict[int, Tensor]) -> list[Tensor]:
        return _vectorised(*(leaves.get(index, arg) for index, arg in enumerate(args)))

    (_, final), pull, *_ = torch.func.vjp(run, {index: x for index, x in enumerate(args[:6]) if x is not None})
    (grads,) = pull([do, torch.zeros_like(final) if d_final is None else d_final])
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads.values()]


_gla = differentiable(
    "gla_recurrent",
    "Tensor q, Tensor k, Tensor v, Tensor? gk, Tensor? gv, Tensor? initial, Tensor? cu_seqlens, "
    "float scale, bool reverse, bool state_v_first, bool head_first",
    outputs=2,
    forward=_forward,
    backward=_backward,
    allocate=_allocate,
    keep=lambda tensors, results: tensors,
)
