"""Launches of the PolyNorm kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .._triton_launch import Launch
from .._triton_math import INTERPRETED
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
    registers: int | None = None  # the most for each thread

    def launch(self, kernel: Any, rows: int, *scalars: Any) -> Launch:
        return Launch(kernel, -(-rows // self.rows), *scalars, num_warps=self.warps, maxnreg=self.registers)


def choose_tiling(W: int, itemsize: int, backward: bool) -> Tiling:
    """A thread holds two to six vectors of 16 bytes from each tensor, unless the row is too wide for that."""
    vector = 16 // itemsize
    vectors = -(-W // vector)
    if vectors <= 128:
        lanes = triton.next_power_of_2(-(-vectors // 2))
        return Tiling(128 // lanes, lanes, vector, -(-vectors // lanes), True, 4)
    if vectors > (4096 if backward else 8192):
        lanes = 2048 if W % vector else 4096
        return Tiling(1, lanes, vector, -(-vectors // lanes), False, 32)
    lanes = min(1024, triton.next_power_of_2(-(-vectors // (6 if vectors <= 1536 else 4))))
    # With more than 64 registers, a multiprocessor would run one program of 512 threads, and idle during its sums.
    return Tiling(1, lanes, vector, -(-vectors // lanes), True, lanes // 32, 64 if lanes == 512 else None)


def forward(x: Tensor, weight: Tensor, bias: Tensor, y: Tensor, r: Tensor, eps: float) -> None:
    x = x.resolve_neg()
    launch = _plan_forward(x.shape, x.stride(), x.itemsize, eps, x.device)
    launch(x, weight.resolve_neg().contiguous(), bias.resolve_neg(), y, r)


def backward(x: Tensor, weight: Tensor, r: Tensor, dy: Tensor, dx: Tensor, dweight: Tensor, dbias: Tensor) -> None:
    x, dy = x.resolve_neg(), dy.resolve_neg()
    launch, add_up = _plan_backward(x.shape, x.stride(), dy.stride(), x.itemsize, x.device)
    partials = r.new_empty(4 * launch.programs)
    launch(x, weight.resolve_neg().contiguous(), r, dy, dx, partials)
    add_up(partials, dweight, dbias)


@functools.lru_cache(1024)
def _plan_forward(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, eps: float, device: torch.device
) -> Launch:
    rows, W = math.prod(shape[:-1]), shape[-1]
    tiling = choose_tiling(W, itemsize, backward=False)
    return tiling.launch(poly_norm_forward, rows, _layout(shape, strides), rows, eps, W, *tiling[:5])


@functools.lru_cache(1024)
def _plan_backward(
    shape: torch.Size, x_strides: tuple[int, ...], dy_strides: tuple[int, ...], itemsize: int, device: torch.device
) -> tuple[Launch, Launch]:
    rows, W = math.prod(shape[:-1]), shape[-1]
    tiling = choose_tiling(W, itemsize, backward=True)
    layouts, overlap = (_layout(shape, x_strides), _layout(shape, dy_strides)), _can_overlap(device)
    launch = tiling.launch(poly_norm_backward, rows, *layouts, rows, W, *tiling[:5], overlap)
    return launch, Launch(poly_norm_totals, 4, launch.programs, 16384, overlap, num_warps=16, launch_pdl=overlap)


def _can_overlap(device: torch.device) -> bool:
    """From Hopper on, a kernel can start before the one ahead of it in the stream has ended."""
    return device.type == "cuda" and not INTERPRETED and torch.cuda.get_device_capability(device) >= (9, 0)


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
