"""Launches of the chunked GLA kernels. Tensors are all [B, T, H, ·] or all [B, H, T, ·]."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.backend import is_hopper, multiprocessors
from .._runtime.triton_launch import on_grid
from .chunk_gradient_kernels import chunk_gradients
from .chunk_kernels import carry, clear_ends, prepare
from .chunk_tiles import fill_masks
from .chunk_tiling import choose_tiling, count_segments, pad
from .head_kernels import gradients_by_head, prepare_by_head
from .operands import Operands


def forward(op: Operands, precision: str, results: list[Tensor]) -> None:
    o, final, masks, prepared, decays, states = results
    call = _Call(op, precision)
    clear_outside(*call.layout[:4], o)
    call.prepare(masks, prepared, decays)
    call.carry(prepared, decays, op.v, o, states if states.numel() else None, op.initial, final, backward=False)


def backward(op: Operands, precision: str, saved: list[Tensor], do: Tensor, d_final: Tensor | None) -> list[Tensor]:
    """The gradient of each floating tensor in `op`, in order."""
    masks, prepared, decays, states = saved
    call = _Call(op, precision)
    dq, dk, dv, dg, _, d_initial = grads = [None if x is None else torch.empty_like(x) for x in op[:6]]
    d_states = torch.empty_like(states)
    clear_outside(*call.layout[:4], dq, dk, dv, dg)
    call.carry(prepared, decays, do, dv, d_states, d_final, d_initial, backward=True)
    call.gradients(do, masks, prepared, decays, states, d_states, dq, dk, dg)
    return [grad for grad in grads if grad is not None]


def rising(cu_seqlens: Tensor | None, T: int) -> Tensor | None:
    """Nobody has checked offsets on the GPU. Made to rise within [0, T], they give each chunk a slot of its own."""
    return None if cu_seqlens is None else cu_seqlens.clamp(0, T).cummax(0).values


def clear_outside(offsets: Tensor | None, N: int, T: int, H: int, *results: Tensor | None) -> None:
    """Zeroes the tokens that belong to no packed sequence."""
    if offsets is not None:
        tensors = tuple(x for x in results if x is not None)
        widths = tuple(x.shape[3] for x in tensors)
        on_grid(clear_ends, 4 * multiprocessors(tensors[0].device))(tensors, offsets, N, T, H, widths, 1024)


class _Call:
    """What the launches of one pass have in common."""

    def __init__(self, op: Operands, precision: str) -> None:
        self.op, self.precision = op, precision
        self.K, self.V = op.k.shape[3], op.v.shape[3]
        self.padded = pad(self.K, self.V, precision)
        self.tiling = choose_tiling(self.padded, precision, is_hopper(op.q.device))
        self.N, T, self.H = op.sizes
        self.tokens = op.q.shape[0] * T
        self.layout = rising(op.cu_seqlens, T), self.N, T, self.H, int(op.head_first), int(op.reverse)

    def prepare(self, masks: Tensor, prepared: Tensor, decays: Tensor) -> None:
        op, (C, KP, _), (BK, warps, stages) = self.op, self.padded, self.tiling.prepare
        if not op.has_head_gates:
            on_grid(fill_masks, masks.shape[0])(masks, C)
        kernel, own = (prepare_by_head, ()) if op.has_head_gates else (prepare, (masks,))
        on_grid(kernel, decays.shape[0])(
            op.q, op.k, op.gk, *own, prepared, decays, op.scale, *self.layout, self.K, KP, BK, C, self.precision,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip

    def carry(self, prepared: Tensor, decays: Tensor, *tensors: Tensor | None, backward: bool) -> None:
        (C, KP, VP), (BV, warps, stages) = self.padded, self.tiling.carry
        programs = self.N * self.H * (VP // BV)
        segments = count_segments(programs, self.tokens // (self.N * C), multiprocessors(decays.device))
        # With one segment nothing is summarised, and any fp32 tensor stands in.
        summaries = decays if segments == 1 else decays.new_empty(self.N * self.H * segments, VP + 1, KP)
        for summarise in (0,) if segments == 1 else (1, 0):
            on_grid(carry, programs * segments)(
                prepared, decays, *tensors, summaries, segments, summarise, *self.layout,
                self.K, self.V, KP, VP, BV, C, self.precision, self.op.state_v_first, backward, stages,
                num_warps=warps, num_stages=stages,
            )  # fmt: skip

    def gradients(self, do: Tensor, masks: Tensor, prepared: Tensor, decays: Tensor, *tensors: Any) -> None:
        op, (C, KP, VP), (BK, warps, stages) = self.op, self.padded, self.tiling.gradients
        if op.has_head_gates:
            launch, own = on_grid(gradients_by_head, len(decays)), [prepared]
        else:
            launch, own = on_grid(chunk_gradients, len(decays) * -(-self.K // BK)), [masks, decays]
        launch(
            op.q, op.k, op.v, op.gk, do, *own, *tensors, op.scale, *self.layout,
            self.K, self.V, KP, VP, BK, self.tiling.gradient_columns, C, self.precision,
            num_warps=warps, num_stages=stages,
        )  # fmt: skip
