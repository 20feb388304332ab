"""Gated linear attention (Yang et al., "Gated Linear Attention Transformers with Hardware-Efficient Training", 2023).

S_t = exp(gk_t[:, None] + gv_t[None, :]) ⊙ S_{t-1} + k_t v_tᵀ
o_t = scale·q_tᵀ S_t
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._runtime.autograd import differentiable
from .._runtime.backend import Backend, choose_backend
from .._runtime.checks import REAL, check_tensors
from .._runtime.composite import pull_back, why_composite
from .._runtime.memory import dense
from .._runtime.snapshot import outlasting
from . import chunk_buffers, vectorised
from .arguments import check_arguments, check_mode, check_scale
from .choice import chunk_precision, current_settings, describe_path, fits_kernels, why_recurrent
from .offsets import copy_offsets
from .operands import Operands, incoming
from .sequences import attend_sequences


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

    q, k and gk are [B, T, H, K]; v and gv are [B, T, H, V]. gk may instead be [B, T, H] or [B, T, H, 1], for
    each head. Gates are natural logarithms of the decay, and a missing one is 0.
    `scale` defaults to K^(-1/2). States are [N, H, K, V], or [N, H, V, K] with `state_v_first`; the final
    one has at least 32 bits. `cu_seqlens` [N + 1] packs N sequences into B = 1; on the CPU, it is read
    before the call returns.

    `mode="chunk"` runs on tensor cores, and "recurrent" token by token in fp32. "auto" takes the former, except for a
    few tokens and for fp32 while matrix products may not use TF32. `gv`, or K or V above 256, is always recurrent.
    """
    check_mode(mode)
    if isinstance(gk, Tensor) and gk.ndim == 3:
        check_tensors(REAL, q=q, gk=gk)
        gk = gk[..., None] if gk.shape == q.shape[:3] else gk
    check_arguments(q, k, v, gk, gv, initial_state, cu_seqlens, state_v_first=state_v_first)
    o, state = attend(q, k, v, gk, gv, initial_state, cu_seqlens, scale, reverse, state_v_first, False, mode)
    return o, outlasting(state) if output_final_state else None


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
    mode: str,
) -> Sequence[Tensor]:
    """o and the final state, for checked arguments in either layout."""
    scale = check_scale(scale, q)
    if why_composite():
        return _vectorised(q, k, v, gk, gv, initial, cu_seqlens, scale, reverse, state_v_first, head_first)
    kernels, tf32 = current_settings(q)
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        reader = q.device if kernels and fits_kernels(q, v) else cu_seqlens.device
        cu_seqlens = copy_offsets(cu_seqlens, q.shape[2 if head_first else 1], reader)
    args = (q, k, v, gk, gv, initial, cu_seqlens, scale, bool(reverse), bool(state_v_first), head_first)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in args[:6])
    if kernels and q.numel() > 0 and not why_recurrent(q, k, v, Operands(*args).sizes, mode, tf32, gv):
        return _chunked(*args, chunk_precision(q, k, v, tf32), training)
    # Traced, the PyTorch path would unroll over T and could not read cu_seqlens; the op hides it from the compiler.
    return _recurrent(*args) if torch.compiler.is_compiling() or _uses_kernels(q, v) else _vectorised(*args)


def backend(q: Tensor, k: Tensor, v: Tensor, gv: Tensor | None = None, mode: str = "auto") -> Backend:
    """What `gla` runs for these unpacked tensors, and why if it is not what `mode` names."""
    return describe_path(q, k, v, mode, gv)


def _uses_kernels(q: Tensor, v: Tensor) -> bool:
    return fits_kernels(q, v) and choose_backend(q.device, q.dtype).kernels


def _vectorised(*args: Any) -> list[Tensor]:
    *tokenwise, initial, cu_seqlens, scale, reverse, state_v_first, head_first = args
    inputs = [x.transpose(1, 2) if head_first and x is not None else x for x in tokenwise]
    attention = partial(vectorised.attend, reverse=reverse)
    o, final = attend_sequences(attention, inputs, initial, cu_seqlens, scale, state_v_first)
    return [o.transpose(1, 2).contiguous() if head_first else o, final]


def _operands(args: Sequence[Any]) -> Operands:
    op = Operands._make(dense(arg) if isinstance(arg, Tensor) else arg for arg in args)
    if op.cu_seqlens is not None and op.cu_seqlens.is_cpu and op.q.is_cuda:  # As in a program that 1.0 exported.
        return op._replace(cu_seqlens=copy_offsets(op.cu_seqlens, op.sizes[1], op.q.device))
    return op


def _forward(*args: Any) -> list[Tensor]:
    if not _uses_kernels(args[0], args[2]):
        return _vectorised(*args)
    from . import recurrent

    op = _operands(args)
    results = op.new_results()
    recurrent.forward(op, *results)
    return results


def _backward(grads: list[Tensor | None], results: list[Tensor], *args: Any) -> list[Tensor]:
    if not _uses_kernels(args[0], args[2]):
        return pull_back(_vectorised, grads, args)
    from . import recurrent

    return recurrent.backward(_operands(args), *incoming(grads, args[0], args[2]))


def _chunked_forward(*args: Any) -> list[Tensor]:
    from . import chunk

    results = chunk_buffers.allocate(*args)
    chunk.forward(_operands(args[:-2]), args[-2], results)
    return results


def _chunked_backward(grads: list[Tensor | None], saved: list[Tensor], *args: Any) -> list[Tensor]:
    from . import chunk

    *operands, precision, training = args
    if not training:  # A graph that was traced without gradients has kept no states.
        saved = _chunked_forward(*operands, precision, True)[2:]
    return chunk.backward(_operands(operands), precision, saved, *incoming(grads, args[0], args[2]))


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? gk, Tensor? gv, Tensor? initial, Tensor? cu_seqlens, "
    "float scale, bool reverse, bool state_v_first, bool head_first"
)
_recurrent = differentiable(
    "gla_recurrent",
    _ARGUMENTS,
    outputs=2,
    forward=_forward,
    backward=_backward,
    allocate=lambda *args: Operands(*args).new_results(),
    keep=lambda tensors, results: tensors,
    composite=_vectorised,
    replays=True,
)
_chunked = differentiable(
    "gla_in_chunks",
    f"{_ARGUMENTS}, str precision, bool training",
    outputs=2,
    forward=_chunked_forward,
    backward=_chunked_backward,
    allocate=chunk_buffers.allocate,
    keep=lambda tensors, results: [*tensors, *results[2:]],
    composite=lambda *args: _vectorised(*args[:-2]),
    replays=True,
)
