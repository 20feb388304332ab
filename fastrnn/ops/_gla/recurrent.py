"""Launches of the recurrent GLA kernels. Tensors are all [B, T, H, ·] or all [B, H, T, ·]."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._runtime.backend import multiprocessors
from .._runtime.triton_launch import on_grid
from .operands import Operands
from .recurrent_kernels import sweep, sweep_back

# Checkpoints lie a multiple of this many steps apart, which every Tiling.steps divides.
_GRAIN = 16


@dataclass(frozen=True)
class Tiling:
    rows: int
    warps: int
    steps: int


def choose_tiling(cols: int, cells: int, processors: int, recomputes: bool) -> Tiling:
    """`cells` counts all states. Few of them are spread thin, with long unrolling to hide the latency of loads."""
    crowded = cells >= 8192 * processors
    rows = max(2, 256 // cols) * (4 if crowded and not recomputes else 1)
    return Tiling(rows, min(16, max(1, cols // 128)), 4 if crowded or cols > 1024 else 8)


def choose_decoding_tiling(cols: int) -> Tiling:
    """One step is bound by reading and writing the state, so a program takes enough rows for wide accesses."""
    return Tiling(max(2, min(16, 8192 // cols)), min(8, max(1, cols // 64)), 1)


def choose_span(tokens: int, sequences: int, cells: int) -> int:
    """This spacing about balances the checkpoints against the scratch states, so both grow as sqrt(T)."""
    grains = math.isqrt(tokens // sequences // 64)
    return _GRAIN * max(1, min(grains, 2**31 // (_GRAIN * cells)))  # Offsets within a head's scratch have 32 bits.


def forward(op: Operands, o: Tensor, final: Tensor) -> None:
    if op.cu_seqlens is not None:
        o.zero_()  # Unchecked offsets may leave tokens out.
    sequences, T, _ = op.sizes
    tiling = choose_decoding_tiling(_padded(op.k.shape[3])) if op.q.shape[0] * T <= sequences else None
    _launch(sweep, op, (op.q, o, op.initial, final, None), key_rows=False, tiling=tiling)


def backward(op: Operands, do: Tensor, d_final: Tensor | None) -> list[Tensor]:
    """The gradient of each floating tensor in `op`, in order."""
    allocate = torch.empty_like if op.cu_seqlens is None else torch.zeros_like
    dq, dk, dv, dgk, dgv, d_initial = grads = [None if x is None else allocate(x) for x in op[:6]]
    sequences, T, H = op.sizes
    tokens, cells = len(op.q) * T, op.k.shape[-1] * op.v.shape[-1]
    span = choose_span(tokens, sequences, cells)
    checkpoints = None
    if op.gk is not None or op.gv is not None:
        checkpoints = do.new_empty(tokens // span + sequences, H, cells, dtype=torch.float32)

    def sweep_side(key_rows: bool, queries: tuple[Tensor, Tensor], *grads: Tensor | None) -> None:
        d_value, d_gate, d_initial = grads
        scratch, tiling = None, _tiling(op, key_rows, recomputes=d_gate is not None)
        if d_gate is not None:
            scratch = do.new_empty(sequences * H, span // tiling.steps, cells, dtype=torch.float32)
        tensors = (*queries, d_value, d_gate, d_final, d_initial, None if d_gate is None else checkpoints, scratch)
        _launch(sweep_back, op, tensors, key_rows, span, tiling)

    _launch(sweep, op, (do, dq, op.initial, None, None if dgk is None else checkpoints), True, span)
    if dgk is not None and op.has_head_gates:
        blocks = -(-op.k.shape[3] // _tiling(op, True, recomputes=True).rows)
        terms = (do.new_empty if op.cu_seqlens is None else do.new_zeros)((*dgk.shape[:3], blocks), dtype=torch.float32)
        sweep_side(True, (op.q, do), dk, terms, d_initial)
        dgk.copy_(terms.sum(3, keepdim=True))
    else:
        sweep_side(True, (op.q, do), dk, dgk, d_initial)
    if dgv is not None:
        # This pass is for its checkpoints, laid out by value rows; its output lands in dv and is overwritten.
        _launch(sweep, op, (op.q, dv, op.initial, None, checkpoints), False, span)
    sweep_side(False, (do, op.q), dv, dgv, None)
    return [grad for grad in grads if grad is not None]


def _padded(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _tiling(op: Operands, key_rows: bool, recomputes: bool) -> Tiling:
    sequences, _, H = op.sizes
    cols, cells = (op.v if key_rows else op.k).shape[-1], sequences * H * op.k.shape[-1] * op.v.shape[-1]
    return choose_tiling(_padded(cols), cells, multiprocessors(op.q.device), recomputes)


def _launch(
    kernel: Any,
    op: Operands,
    tensors: tuple[Tensor | None, ...],
    key_rows: bool,
    span: int = _GRAIN,
    tiling: Tiling | None = None,
) -> None:
    sequences, T, H = op.sizes
    gk, by_head = (None, op.gk) if op.has_head_gates else (op.gk, None)
    recurrence = (op.k, op.v, gk, op.gv, by_head) if key_rows else (op.v, op.k, op.gv, gk, by_head)
    R, C = recurrence[0].shape[-1], recurrence[1].shape[-1]
    tiling = tiling or _tiling(op, key_rows, recomputes=False)
    on_grid(kernel, sequences * H * -(-R // tiling.rows))(
        *recurrence, *tensors, op.cu_seqlens, op.scale, T, H, span, int(op.head_first), int(op.reverse),
        R=R, C=C, ROW_MAJOR=key_rows != op.state_v_first, ROWS=tiling.rows, COLS=_padded(C),
        STEPS=tiling.steps, num_warps=tiling.warps,
    )  # fmt: skip
