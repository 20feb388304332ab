"""Launches of the scan kernel on [T, N] tensors."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from .._backend import multiprocessors
from .._checks import state_dtype
from .._memory import dense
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
    _launch(a, dh, dx, None, not reverse, forward_h=h, da=da)
    return da, dx


def floats(tensor: Tensor | None) -> Tensor | None:
    """Contiguous memory that a kernel can read: complex numbers as interleaved pairs."""
    if tensor is None:
        return None
    tensor = dense(tensor.resolve_conj())
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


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
    T, channels = len(x), x.numel() // len(x)
    parts = 2 if x.is_complex() else 1
    tiling = choose_tiling(T, channels, x.itemsize, multiprocessors(x.device), backward=da is not None)
    constant_a = a.stride(0) == 0
    tensors = [floats(t) for t in (a[:1] if constant_a else a, x, h, forward_h, da, initial)]
    sizes = (T, tiling.span or T, channels * parts, 0 if constant_a else channels * parts, int(reverse))

    def run(count: int, decays: Tensor | None, ends: Tensor | None) -> None:
        scan_kernel[(count * tiling.blocks(channels),)](
            *tensors, floats(decays), floats(ends), *sizes,
            PARTS=parts, BACKWARD=da is not None, SUMMARY=decays is not None, **tiling.launch_options(),
        )  # fmt: skip

    run_segments(run, tiling.segments(T), channels, state_dtype(x.dtype), x.device)
