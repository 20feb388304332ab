"""Launches of the scan kernel on [T, N] tensors."""

import functools
import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from .._runtime.backend import multiprocessors
from .._runtime.checks import state_dtype
from .._runtime.memory import dense, stored
from .._runtime.triton_launch import Launch
from .kernels import scan_kernel
from .tiling import Tiling, segment_span


def choose_tiling(T: int, channels: int, itemsize: int, processors: int, backward: bool) -> Tiling:
    """About one program for each multiprocessor, as wide as that allows, with 16 bytes for each thread."""
    share = channels * itemsize // processors  # bytes of one step
    stages = 3 if backward else 4  # about 48 KB in flight: backward loads three tensors, and forward two
    if share >= 1024:
        return Tiling(4, 1, 512 // itemsize, 1, 4)
    if share < 24 and T > 2048:  # Below one 32-byte sector for each, reading the inputs twice is faster.
        span = segment_span(T, -(-channels * itemsize // 512), 8 * processors)
        return Tiling(4, 1, 512 // itemsize, 1, 4, span)
    width = min(512, max(32, triton.next_power_of_2(share)))
    # Narrow rows reach memory in scattered pieces; fewer threads with longer runs then do better.
    steps, warps = (8, 2) if width == 64 and itemsize == 8 else (4, 4)
    return Tiling(steps, warps * 512 // width, width // itemsize, warps, 4 if width == 32 else stages)


def forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool) -> Tensor:
    h = x.new_empty(x.shape)
    _launch(a, x, h, initial, reverse)
    return h


def backward(a: Tensor, h: Tensor, dh: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """da and dx for a zero initial state."""
    da, dx = torch.empty_like(h), torch.empty_like(h)
    _launch(a, dh, dx, None, not reverse, forward_h=stored(h), da=da)
    return da, dx


def run_segments(
    run: Callable[[int, Tensor | None, Tensor | None], None],
    segments: int,
    channels: int,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    """Drives `run(count, decays, ends)`, which summarises `count` segments if given `decays`, else fills them."""
    ends = None
    if segments > 1:
        decays, ends = (torch.empty(segments - 1, channels, dtype=dtype, device=device) for _ in range(2))
        run(segments - 1, decays, ends)
        ends = forward(decays, ends, None, False)
    run(segments, None, ends)


def _launch(
    a: Tensor,
    x: Tensor,
    h: Tensor,
    initial: Tensor | None,
    reverse: bool,
    forward_h: Tensor | None = None,
    da: Tensor | None = None,
) -> None:
    constant_a = a.stride(0) == 0
    segments, channels, fill, summarise = _plan(x.shape, x.dtype, x.device, constant_a, reverse, da is not None)
    a, x, initial = dense(a[:1] if constant_a else a), dense(x), None if initial is None else dense(initial)

    def run(count: int, decays: Tensor | None, ends: Tensor | None) -> None:
        (fill if decays is None else summarise)(a, x, h, forward_h, da, initial, decays, ends)

    run_segments(run, segments, channels, state_dtype(x.dtype), x.device)


@functools.lru_cache(1024)
def _plan(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, constant_a: bool, reverse: bool, backward: bool
) -> tuple[int, int, Launch, Launch]:
    """Segments and channels, the launch that fills the segments, and the one that summarises them."""
    T, channels, parts = shape[0], math.prod(shape[1:]), 2 if dtype.is_complex else 1
    tiling = choose_tiling(T, channels, dtype.itemsize, multiprocessors(device), backward)
    segments, blocks = tiling.segments(T), tiling.blocks(channels)
    grain = math.gcd(channels, max(1, 16 // dtype.itemsize)) * parts
    scalars = (
        T, tiling.span or T, channels * parts, 0 if constant_a else channels * parts, int(reverse),
        parts, tiling.steps, tiling.runs, tiling.width, tiling.stages, grain, backward,
    )  # fmt: skip
    fill = Launch(scan_kernel, segments * blocks, *scalars, False, num_warps=tiling.warps)
    summarise = Launch(scan_kernel, (segments - 1) * blocks, *scalars, True, num_warps=tiling.warps)
    return segments, channels, fill, summarise
