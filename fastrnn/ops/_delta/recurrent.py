"""Launches of the delta rule's recurrent kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from .._gla.recurrent import Tiling, choose_decoding_tiling, choose_span, choose_tiling
from .._runtime.backend import multiprocessors
from .._runtime.triton_launch import on_grid
from . import keys
from .operands import Operands
from .recurrent_kernels import sweep, sweep_back, sweep_keys


def forward(op: Operands, o: Tensor, final: Tensor) -> None:
    if op.cu_seqlens is not None:
        o.zero_()  # Unchecked offsets may leave tokens out.
    sequences, T, _ = op.sizes
    is_decoding = len(op.q) * T <= sequences
    tiling = choose_decoding_tiling(next_power_of_2(op.k.shape[3])) if is_decoding else _tiling(op, key_rows=False)
    _launch(sweep, op, (op.v, o, None, op.initial, final, None), tiling)


def backward(op: Operands, do: Tensor, d_final: Tensor | None) -> list[Tensor | None]:
    """The gradient of each of the six floating arguments, or None where it is missing."""
    (sequences, T, H), K, V = op.sizes, op.k.shape[3], op.v.shape[3]
    by_values, by_keys, tokens = _tiling(op, key_rows=False), _tiling(op, key_rows=True), len(op.q) * T
    span = choose_span(tokens, sequences, K * V)

    def new(*shape: int) -> Tensor:
        return do.new_empty(shape, dtype=torch.float32)

    def new_terms(x: Tensor | None) -> Tensor | None:
        return None if x is None else new(*x.shape[:3], -(-K // by_keys.rows))

    dq, dk = keys.new_terms(op)
    dv, residuals, d_beta = new(*do.shape), new(*do.shape), new_terms(op.beta)
    dg = torch.empty_like(op.g) if op.g is not None and op.has_channel_gates else new_terms(op.g)
    d_initial = None if op.initial is None else torch.empty_like(op.initial)
    if op.cu_seqlens is not None:
        for grad in dq, dk, dv, dg, d_beta:
            if grad is not None:
                grad.zero_()
    checkpoints, scratch = new(tokens // span + sequences, H, K, V), new(sequences * H, span // by_keys.steps, K, V)
    _launch(sweep, op, (op.v, None, residuals, op.initial, None, checkpoints), by_values, span)
    _launch(sweep_back, op, (do, dv, d_final, d_initial), by_values)
    _launch(sweep_keys, op, (do, dv, residuals, dq, dk, dg, d_beta, d_final, checkpoints, scratch), by_keys, span)
    dg = dg if op.has_channel_gates else _sum(dg, op.g)
    return [
        keys.gather(op, op.q, dq),
        keys.gather(op, op.k, dk),
        dv.to(op.v.dtype),
        dg,
        _sum(d_beta, op.beta),
        d_initial,
    ]


def _sum(terms: Tensor | None, like: Tensor | None) -> Tensor | None:
    return None if terms is None or like is None else terms.sum(3, keepdim=True).to(like.dtype)


def _tiling(op: Operands, key_rows: bool) -> Tiling:
    (sequences, _, H), K, V = op.sizes, op.k.shape[3], op.v.shape[3]
    cols, processors = next_power_of_2(V if key_rows else K), multiprocessors(op.q.device)
    return choose_tiling(cols, sequences * H * K * V, processors, recomputes=key_rows)


def _launch(kernel: Any, op: Operands, tensors: tuple[Tensor | None, ...], tiling: Tiling, span: int = 0) -> None:
    (sequences, T, H), K, V = op.sizes, op.k.shape[3], op.v.shape[3]
    rows, cols = (K, V) if kernel is sweep_keys else (V, K)
    on_grid(kernel, sequences * H * -(-rows // tiling.rows))(
        op.q, op.k, op.g, op.beta, *tensors, op.cu_seqlens, op.scale, T, H, span,
        K=K, V=V, KEYS=(K, next_power_of_2(K), op.group, op.normalize), BY_CHANNEL=op.has_channel_gates,
        V_FIRST=op.state_v_first, ROWS=tiling.rows, COLS=next_power_of_2(cols), STEPS=tiling.steps,
        num_warps=tiling.warps,
    )  # fmt: skip
