"""Launches of the PolyNorm kernels."""

import functools
import math
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from .._triton_launch import Launch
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


def choose_tiling(W: int, itemsize: int) -> Tiling:
    widest = 16 // itemsize
    vector, vectors = math.gcd(W, widest), -(-W // widest)
    if vectors > 4096:
        return Tiling(1, 2048 * widest // vector, vector, -(-vectors // 2048), False, 32)
    lanes = triton.next_power_of_2(vectors) if vectors <= 32 else max(32, triton.next_power_of_2(vectors) // 4)
    threads = max(lanes, 128)
    return Tiling(threads // lanes, lanes * widest // vector, vector, -(-vectors // lanes), True, threads // 32)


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
    tiling = choose_tiling(W, itemsize)
    scalars = _layout(shape, strides), rows, eps, W, *tiling[:-1]
    return Launch(poly_norm_forward, -(-rows // tiling.rows), *scalars, num_warps=tiling.warps)


@functools.lru_cache(1024)
def _plan_backward(
    shape: torch.Size, x_strides: tuple[int, ...], dy_strides: tuple[int, ...], itemsize: int, device: torch.device
) -> tuple[Launch, Launch]:
    rows, W = math.prod(shape[:-1]), shape[-1]
    tiling = choose_tiling(W, itemsize)
    programs = -(-rows // tiling.rows)
    scalars = _layout(shape, x_strides), _layout(shape, dy_strides), rows, W, *tiling[:-1]
    return (
        Launch(poly_norm_backward, programs, *scalars, num_warps=tiling.warps),
        Launch(poly_norm_totals, 4, programs, 16384, num_warps=16),
    )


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
