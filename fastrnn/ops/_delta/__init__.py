"""The gated delta rule (Yang, Kautz and Hatamizadeh, "Gated Delta Networks", 2024; "Kimi Linear", 2025).

S' = exp(g_t)[:, None] ⊙ S_{t-1}
S_t = S' + k_t·(beta_t·(v_t - k_tᵀ S'))ᵀ
o_t = scale·q_tᵀ S_t
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._gla.arguments import check_mode, check_scale
from .._gla.choice import chunk_precision, current_settings, describe_path, fits_kernels, why_recurrent
from .._gla.offsets import copy_offsets
from .._gla.operands import incoming
from .._gla.sequences import attend_sequences
from .._runtime.autograd import differentiable
from .._runtime.backend import Backend
from .._runtime.composite import pull_back, why_composite
from .._runtime.memory import dense
from .._runtime.snapshot import outlasting
from . import vectorised
from .arguments import check_arguments
from .operands import Operands


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize_qk: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    mode: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Returns o [B, T, H, V] in q's dtype, and the final state if asked for.

    v is [B, T, H, V]. q and k are [B, T, H / n, K], and value head j uses their head j // n. g, the natural logarithm
    of the decay, is [B, T, H] or [B, T, H, K], and 0 if missing. beta is [B, T, H], in 0..2, and 1 if missing.
    The rule is stable only for keys of norm at most 1; `normalize_qk` divides q and k by sqrt(Σx² + 1e-6).

    `scale`, the states, `cu_seqlens` and `mode` are as for `gla`.
    """
    check_mode(mode)
    check_arguments(q, k, v, g, beta, initial_state, cu_seqlens, state_v_first)
    g, beta = (x[..., None] if x is not None and x.ndim == 3 else x for x in (g, beta))
    tensors, constants = (q, k, v, g, beta, initial_state), (check_scale(scale, q), bool(normalize_qk))
    path = "pytorch" if why_composite() else _choose_path(q, k, v, cu_seqlens, mode)
    if cu_seqlens is not None and cu_seqlens.is_cpu and not why_composite():
        cu_seqlens = copy_offsets(cu_seqlens, q.shape[1], cu_seqlens.device if path == "pytorch" else q.device)
    training = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
    # Traced, the PyTorch path would unroll over T and could not read cu_seqlens; the op hides it from the compiler.
    run = _composite if path == "pytorch" and not torch.compiler.is_compiling() else _operation
    o, state = run(*tensors, cu_seqlens, *constants, bool(state_v_first), path, training)
    return o, outlasting(state) if output_final_state else None


def backend(q: Tensor, k: Tensor, v: Tensor, mode: str = "auto") -> Backend:
    """What `delta_rule` runs for these unpacked tensors, and why if it is not what `mode` names."""
    return describe_path(q, k, v, mode)


def _choose_path(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None, mode: str) -> str:
    kernels, tf32 = current_settings(q)
    if not kernels or not fits_kernels(q, v):
        return "pytorch"
    sizes = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1, v.shape[1], v.shape[2]
    return "recurrent" if why_recurrent(q, k, v, sizes, mode, tf32) else chunk_precision(q, k, v, tf32)


def _composite(*args: Any) -> list[Tensor]:
    op = Operands(*args)
    attention = partial(vectorised.attend, normalize=op.normalize)
    return attend_sequences(attention, args[:5], op.initial, op.cu_seqlens, op.scale, op.state_v_first)


def _operands(args: Sequence[Any]) -> Operands:
    return Operands._make(dense(arg) if isinstance(arg, Tensor) else arg for arg in args)


def _forward(*args: Any) -> list[Tensor]:
    if Operands(*args).path == "pytorch":
        return _composite(*args)
    from . import chunk, recurrent

    op = _operands(args)
    results = op.new_results()
    (chunk.forward if op.is_chunked else recurrent.forward)(op, *results)
    return results


def _backward(grads: list[Tensor | None], saved: list[Tensor], *args: Any) -> list[Tensor]:
    if Operands(*args).path == "pytorch":
        return pull_back(_composite, grads, args)
    from . import chunk, recurrent

    op = _operands(args)
    do, d_final = incoming(grads, op.q, op.v)
    if op.is_chunked and not op.training:  # A graph that was traced without gradients has kept no states.
        saved = _forward(*op._replace(training=True))[2:]
    found = chunk.backward(op, saved, do, d_final) if op.is_chunked else recurrent.backward(op, do, d_final)
    return [grad for grad in found if grad is not None]


_operation = differentiable(
    "delta_rule",
    "Tensor q, Tensor k, Tensor v, Tensor? g, Tensor? beta, Tensor? initial, Tensor? cu_seqlens, "
    "float scale, bool normalize, bool state_v_first, str path, bool training",
    outputs=2,
    forward=_forward,
    backward=_backward,
    allocate=lambda *args: Operands(*args).new_results(),
    keep=lambda tensors, results: [*tensors, *results[2:]],
    composite=_composite,
    replays=True,
)
