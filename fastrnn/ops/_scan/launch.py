"""Launches of the scan kernel on [T, N] tensors."""

import functools
import math

import torch
import triton
from torch import Tensor

from .._runtime.backend import multiprocessors
from .._runtime.memory import dense, stored
from .._runtime.triton_launch import Launch
from .chain_kernels import MISSING, chain_kernel
from .kernels import scan_kernel
from .tiling import Tiling

_MOST_CHAINED = 1 << 16  # Channels. More fill the GPU anyway, and could pass 32-bit offsets.
# Up to so many bytes of a step for each multiprocessor: a program's bytes, steps and warps, forward and backward.
# Each multiprocessor then has a few programs, or one large one, so that none is left idle or has twice the work.
_WHOLE = {
    32: ((32, 4, 4), (32, 4, 4)),
    64: ((64, 4, 8), (64, 4, 8)),
    96: ((64, 8, 2), (64, 4, 4)),
    128: ((64, 8, 2), (128, 4, 8)),
    192: ((128, 8, 2), (128, 4, 4)),
    256: ((128, 8, 2), (128, 4, 2)),
    384: ((128, 4, 2), (128, 4, 2)),
    512: ((128, 4, 1), (256, 4, 2)),
    1024: ((128, 4, 1), (256, 4, 1)),
    1280: ((256, 4, 1), (512, 4, 1)),
    math.inf: ((512, 4, 1), (512, 4, 1)),
}


def choose_tiling(T: int, channels: int, dtype: torch.dtype, processors: int, backward: bool) -> Tiling:
    """Measured on an H200."""
    share = channels * dtype.itemsize / processors
    # Programs that take all of time would have less than a 32-byte sector each, or share theirs and fetch them twice.
    is_narrow, is_ragged = share < 24, channels % min(8, 32 // dtype.itemsize) > 0
    if channels <= _MOST_CHAINED and ((is_narrow and T > 1024) or (is_ragged and T > 256)):
        return _chained(channels, dtype, is_narrow)
    width, steps, warps = next(pair for most, pair in _WHOLE.items() if share <= most)[backward]
    if 56 < share <= 64 and dtype.itemsize >= 4 and T > 16384:  # Long columns do better in fewer, longer runs.
        steps, warps = 8, 2
    stages = 3 if backward and warps > 1 and width > 32 else 4  # Backward loads three tensors, and forward two.
    return Tiling(steps, warps * 512 // width, width // dtype.itemsize, warps, stages)


def _chained(channels: int, dtype: torch.dtype, is_narrow: bool) -> Tiling:
    """Each look takes about ten registers. Wide rows need few, since their groups are long enough to hide the waits."""
    parts, grain = 1 + dtype.is_complex, _grain(channels, dtype)
    floats = min(32 if is_narrow else 64, triton.next_power_of_2(channels * parts))
    steps, runs = (16 if dtype.itemsize == 2 and not is_narrow else 32) // grain, 128 * grain // floats
    looks = min(4, 32 // runs) if is_narrow else min(64 // steps, 8 // runs)
    return Tiling(steps, runs, floats // parts, 4, max(1, looks), steps * runs)


def _grain(channels: int, dtype: torch.dtype) -> int:
    """The floats of one access."""
    return math.gcd(channels, max(1, 16 // dtype.itemsize)) * (1 + dtype.is_complex)


def forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool) -> Tensor:
    h = torch.empty_like(x, memory_format=torch.contiguous_format)
    _launch(a, x, h, initial, reverse)
    return h


def backward(a: Tensor, h: Tensor, dh: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """da and dx for a zero initial state."""
    da, dx = torch.empty_like(h), torch.empty_like(h)
    _launch(a, dh, dx, None, not reverse, forward_h=stored(h), da=da)
    return da, dx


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
    launch, size = _plan(x.shape, x.dtype, x.device, constant_a, reverse, da is not None)
    a, x, initial = dense(a[:1] if constant_a else a), dense(x), None if initial is None else dense(initial)
    links = [torch.full((size,), MISSING.value, dtype=torch.int32, device=x.device)] if size else []
    launch(a, x, h, forward_h, da, initial, *links)


@functools.lru_cache(1024)
def _plan(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, constant_a: bool, reverse: bool, backward: bool
) -> tuple[Launch, int]:
    """With the size of its `links`, or 0."""
    T, channels, parts = shape[0], math.prod(shape[1:]), 1 + dtype.is_complex
    tiling = choose_tiling(T, channels, dtype, multiprocessors(device), backward)
    segments = tiling.segments(T)
    scalars = (
        T, channels * parts, 0 if constant_a else channels * parts, int(reverse), parts, tiling.steps, tiling.runs,
        tiling.width, tiling.stages, _grain(channels, dtype), backward,
    )  # fmt: skip
    kernel = chain_kernel if tiling.span else scan_kernel
    launch = Launch(kernel, segments * tiling.blocks(channels), *scalars, num_warps=tiling.warps)
    return launch, 3 * segments * channels * parts if tiling.span else 0
