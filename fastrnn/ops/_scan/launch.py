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

_GROUP = 32  # Tiles of a chain
_MOST_CHAINED = 1 << 16  # Channels. More fill the GPU anyway, and could pass 32-bit offsets.


def choose_tiling(T: int, channels: int, dtype: torch.dtype, processors: int, backward: bool) -> Tiling:
    """Measured on an H200."""
    whole, row = _whole(channels, dtype.itemsize, processors, backward), channels * dtype.itemsize
    if 1024 * (1 + dtype.is_complex) >= T or channels > _MOST_CHAINED:
        return whole
    # Programs that take all of time would have less than a 32-byte sector each, or share theirs, or need a second wave.
    is_uneven = not dtype.is_complex and processors < whole.blocks(channels) < 1.3 * processors
    return _chained(channels, dtype) if row < 24 * processors or row % 32 or is_uneven else whole


def _whole(channels: int, itemsize: int, processors: int, backward: bool) -> Tiling:
    """About one program for each multiprocessor, as wide as that allows, with 16 bytes for each thread."""
    share = channels * itemsize // processors  # bytes of one step
    stages = 3 if backward else 4  # about 48 KB in flight: backward loads three tensors, and forward two
    if share >= 1024:
        return Tiling(4, 1, 512 // itemsize, 1, 4)
    width = min(512, max(32, triton.next_power_of_2(share)))
    # Narrow rows reach memory in scattered pieces; fewer threads with longer runs then do better.
    steps, warps = (8, 2) if width == 64 and itemsize == 8 else (4, 4)
    return Tiling(steps, warps * 512 // width, width // itemsize, warps, 4 if width == 32 else stages)


def _chained(channels: int, dtype: torch.dtype) -> Tiling:
    parts, grain, is_wide = 1 + dtype.is_complex, _grain(channels, dtype), channels * dtype.itemsize > 12288
    floats = min(64 if is_wide else 32, triton.next_power_of_2(channels * parts))
    steps, runs = (16 if is_wide or dtype.is_complex else 32) // grain, 128 * grain // floats
    return Tiling(steps, runs, floats // parts, 4, 1, steps * runs)


def _grain(channels: int, dtype: torch.dtype) -> int:
    """The floats of one access."""
    return math.gcd(channels, max(1, 16 // dtype.itemsize)) * (1 + dtype.is_complex)


def forward(a: Tensor, x: Tensor, initial: Tensor | None, reverse: bool) -> Tensor:
    h = x.new_empty(x.shape)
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
    segments, looks = tiling.segments(T), max(1, min(_GROUP // tiling.runs, tiling.steps // 2))
    scalars = (
        T, channels * parts, 0 if constant_a else channels * parts, int(reverse), parts, tiling.steps, tiling.runs,
        tiling.width, looks if tiling.span else tiling.stages, _grain(channels, dtype), backward,
    )  # fmt: skip
    kernel = chain_kernel if tiling.span else scan_kernel
    launch = Launch(kernel, segments * tiling.blocks(channels), *scalars, num_warps=tiling.warps)
    return launch, 3 * segments * channels * parts if tiling.span else 0
