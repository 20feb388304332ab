"""Launches of the PolyNorm kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .._runtime.triton_launch import Launch
from .kernels import poly_norm_backward, poly_norm_forward, poly_norm_totals

# The leading axes from the innermost out: their sizes but the last, and their strides. Then the stride of a column.
Layout = tuple[tuple[int, ...], tuple[int, ...], int]


class Tiling(NamedTuple):
    rows: int
    lanes: int
    vector: int
    chunks: int
    hold: bool
    warps: int
    registers: int | None  # the most for each thread

    def launch(self, kernel: Any, rows: int, W: int, *scalars: Any) -> Launch:
        tile = W, self.rows, self.lanes, self.vector, self.chunks, self.hold
        return Launch(kernel, -(-rows // self.rows), *scalars, *tile, num_warps=self.warps, maxnreg=self.registers)


def choose_tiling(W: int, itemsize: int, backward: bool) -> Tiling:
    """Each thread holds a few vectors of 16 bytes, unless a row is too wide for a multiprocessor's registers."""
    full = 16 // itemsize
    vectors, misaligned = -(-W // full), W % full > 0
    rows, hold, registers = 1, vectors <= (4096 if backward else 8192), None
    if vectors <= 128:
        lanes = triton.next_power_of_2(-(-vectors // 3))
        rows = 128 // lanes
    elif hold:
        # Backward holds two tensors, and misaligned rows take more registers.
        most = 6 if not backward else 3 if misaligned else 5
        lanes = min(1024, triton.next_power_of_2(-(-vectors // most)))
        # The cap lets more programs share a multiprocessor, so that some load while others sum.
        registers = 64 if backward and lanes >= 256 else None
    else:
        lanes = 2048 if misaligned else 4096
    # Rows of an even width are still aligned for shorter vectors, of which a thread then takes several.
    vector = full if W % 2 else math.gcd(W, full)
    warps = min(32, rows * lanes // 32)
    return Tiling(rows, lanes * full // vector, vector, -(-vectors // lanes), hold, warps, registers)


def forward(x: Tensor, weight: Tensor, bias: Tensor, y: Tensor, r: Tensor, eps: float) -> None:
    launch = _plan_forward(x.shape, x.stride(), x.itemsize, eps, x.device)
    launch(x, weight.contiguous(), bias, y, r)


def backward(x: Tensor, weight: Tensor, r: Tensor, dy: Tensor, dx: Tensor, dweight: Tensor, dbias: Tensor) -> None:
    launch, add_up = _plan_backward(x.shape, x.stride(), dy.stride(), x.itemsize, x.device)
    partials = r.new_empty(4 * launch.programs)
    launch(x, weight.contiguous(), r, dy, dx, partials)
    add_up(partials, dweight, dbias)


@functools.lru_cache(1024)
def _plan_forward(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, eps: float, device: torch.device
) -> Launch:
    rows, W = math.prod(shape[:-1]), shape[-1]
    tiling = choose_tiling(W, itemsize, backward=False)
    return tiling.launch(poly_norm_forward, rows, W, _layout(shape, strides), rows, eps)


@functools.lru_cache(1024)
def _plan_backward(
    shape: torch.Size, x_strides: tuple[int, ...], dy_strides: tuple[int, ...], itemsize: int, device: torch.device
) -> tuple[Launch, Launch]:
    rows, W = math.prod(shape[:-1]), shape[-1]
    tiling = choose_tiling(W, itemsize, backward=True)
    layouts = _layout(shape, x_strides), _layout(shape, dy_strides)
    launch = tiling.launch(poly_norm_backward, rows, W, *layouts, rows)
    return launch, Launch(poly_norm_totals, 4, launch.programs, 16384, num_warps=16)


def _layout(shape: torch.Size, strides: tuple[int, ...]) -> Layout | None:
    """None if contiguous. Axes that step evenly into each other are merged, since each one costs a division."""
    W, column_stride = shape[-1], strides[-1] if shape[-1] > 1 else 1
    sizes: list[int] = []
    steps: list[int] = []
    for size, stride in zip(shape[-2::-1], strides[-2::-1], strict=True):
        if sizes and stride == sizes[-1] * steps[-1]:
            sizes[-1] *= size
        elif size > 1:
            sizes.append(size)
            steps.append(stride)
    if column_stride == 1 and steps in ([], [W]):
        return None
    return tuple(sizes[:-1]), tuple(steps or [0]), column_stride
