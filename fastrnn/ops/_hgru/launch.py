"""Launches of the fused HGRU kernels: a recurrence for each direction, then the norm and gate."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .._runtime.backend import multiprocessors
from .._runtime.triton_launch import floats, on_grid
from .._scan import launch as scan
from .._scan.tiling import Tiling, segment_span
from .norm_kernels import norm_gate_backward, norm_gate_forward
from .scan_kernels import recurrence_backward, recurrence_forward


class Operands(NamedTuple):
    """The arguments of `fused_mix`, contiguous."""

    projected: Tensor
    bias: Tensor
    headroom: Tensor
    theta: Tensor | None
    theta_reverse: Tensor | None
    norm_weight: Tensor
    norm_bias: Tensor
    act: str
    causal: bool
    eps: float


@dataclass(frozen=True)
class NormTiling:
    tokens: int
    warps: int
    stages: int = 1
    programs_per_processor: int = 1


def choose_tiling(T: int, B: int, d: int, itemsize: int, processors: int, backward: bool) -> Tiling:
    """Two channels for each thread. These kernels compute as much as they load, so they want many warps."""
    share, warps = B * d // processors, B * -(-d // 64)
    if warps >= 3 * processors or T <= 32:
        return Tiling(4, 1, 64, 1, 3)
    if share < 24 and T > 512:
        return Tiling(4, 1, 128, 1, 3, segment_span(T, B * -(-d // 128), 8 * processors))
    width = 32 if share >= 48 else 16
    return Tiling(4 if backward or itemsize > 2 else 8, 256 // width, width, 4, 3)


def choose_norm_tiling(block: int, itemsize: int, backward: bool) -> NormTiling:
    """16 features for each thread, and at most 64 KB in flight."""
    tokens, warps = max(1, 2048 // block), min(16, max(4, block // 512))
    return NormTiling(tokens, warps, 3 if backward and block * itemsize <= 8192 else 1, 2 if warps == 4 else 1)


def forward(op: Operands, y: Tensor, moments: Tensor, states: list[Tensor]) -> None:
    for reverse, (h, theta) in enumerate(zip(states, (op.theta, op.theta_reverse), strict=False)):
        _run_recurrence(recurrence_forward, op, _tiling(op, backward=False), (theta, h), reverse)
    tokens, tiling, options = _norm_launch(op, backward=False)
    on_grid(norm_gate_forward, -(-tokens // tiling.tokens))(
        *_norm_inputs(op, states), y, moments, tokens, op.eps, **options
    )


def backward(op: Operands, dy: Tensor, moments: Tensor, states: list[Tensor]) -> list[Tensor]:
    """The gradient of each tensor in `op`, in order."""
    T, B, _ = op.projected.shape
    d, width = len(op.headroom), len(op.norm_weight)
    d_projected, dh = torch.empty_like(op.projected), torch.empty_like(states[0])

    tokens, norm_tiling, options = _norm_launch(op, backward=True)
    programs = min(-(-tokens // norm_tiling.tokens), norm_tiling.programs_per_processor * multiprocessors(dy.device))
    norm_sums = moments.new_empty(programs, 3, width)
    on_grid(norm_gate_backward, programs)(
        *_norm_inputs(op, states), moments, dy, dh, d_projected, norm_sums, tokens, STAGES=norm_tiling.stages, **options
    )

    # Programs write partial sums that PyTorch adds up, so results do not depend on the order in which they ran.
    tiling = _tiling(op, backward=True)
    scan_sums = moments.new_empty(len(states), tiling.segments(T) * B, width + 3 * d)
    thetas = (op.theta, op.theta_reverse)[: len(states)]
    for reverse, (h, theta) in enumerate(zip(states, thetas, strict=True)):
        tensors = (theta, h, dh, d_projected, scan_sums[reverse])
        _run_recurrence(recurrence_backward, op, tiling, tensors, 1 - reverse, ACCUMULATE=bool(reverse))

    d_gate_bias, d_norm_weight, d_norm_bias = norm_sums.sum(0)
    by_direction = scan_sums.sum(1)
    both = by_direction[0] if op.causal else by_direction.sum(0)
    return [
        d_projected,
        torch.cat((both[: width + d], d_gate_bias)).to(op.bias.dtype),
        both[width + d : -d],
        *(by_direction[i, -d:].to(theta.dtype).view_as(theta) for i, theta in enumerate(thetas) if theta is not None),
        d_norm_weight.to(op.norm_weight.dtype),
        d_norm_bias.to(op.norm_bias.dtype),
    ]


def _tiling(op: Operands, backward: bool) -> Tiling:
    T, B, _ = op.projected.shape
    return choose_tiling(T, B, len(op.headroom), op.projected.itemsize, multiprocessors(op.projected.device), backward)


def _run_recurrence(
    kernel: Any, op: Operands, tiling: Tiling, tensors: tuple[Tensor | None, ...], reverse: int, **flags: bool
) -> None:
    T, B, _ = op.projected.shape
    d, is_complex = len(op.headroom), op.theta is not None

    def run(count: int, decays: Tensor | None, ends: Tensor | None) -> None:
        on_grid(kernel, count * B * tiling.blocks(d))(
            op.projected, op.bias, op.headroom, *tensors, floats(decays), floats(ends),
            T, tiling.span or T, B, reverse,
            D=d, PARTS=1 + is_complex, ACT=op.act, SUMMARY=decays is not None, **flags, **tiling.launch_options(),
        )  # fmt: skip

    ends, segments, dtype = None, tiling.segments(T), torch.complex64 if is_complex else torch.float32
    if segments > 1:
        decays, ends = (op.projected.new_empty(segments - 1, B * d, dtype=dtype) for _ in range(2))
        run(segments - 1, decays, ends)
        ends = scan.forward(decays, ends, None, False)
    run(segments, None, ends)


def _norm_inputs(op: Operands, states: list[Tensor]) -> tuple[Tensor | None, ...]:
    return states[0], None if op.causal else states[1], op.projected, op.bias, op.norm_weight, op.norm_bias


def _norm_launch(op: Operands, backward: bool) -> tuple[int, NormTiling, dict[str, object]]:
    T, B, row = op.projected.shape
    width = len(op.norm_weight)
    block = triton.next_power_of_2(width)
    tiling = choose_norm_tiling(block, op.projected.itemsize, backward)
    options = {"W": width, "ROW": row, "ACT": op.act, "TOKENS": tiling.tokens, "BLOCK": block}
    return T * B, tiling, options | {"num_warps": tiling.warps}
