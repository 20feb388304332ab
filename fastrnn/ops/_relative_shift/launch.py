"""Launches of the shift kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from .._triton_launch import Launch
from .kernels import shift_kernel


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tiling(R: int, itemsize: int) -> Tiling:
    """Tiles of 4 KB in a few shapes, so that changing lengths do not keep compiling."""
    row_bytes = next((size for size in (64, 256, 1024) if R * itemsize <= 2 * size), 4096)
    return Tiling(4096 // row_bytes, row_bytes // itemsize, 4)


def forward(x: Tensor) -> Tensor:
    return _shifted(x, False)


def backward(dy: Tensor) -> Tensor:
    return _shifted(dy, True)


def _shifted(source: Tensor, backward: bool) -> Tensor:
    source = source.resolve_neg()
    target = torch.empty_like(source, memory_format=torch.contiguous_format)
    aligned = source.data_ptr() % 16 == 0
    _plan(source.shape, source.stride(), source.itemsize, aligned, backward, source.device)(source, target)
    return target


@functools.lru_cache(1024)
def _plan(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, aligned: bool, backward: bool, device: torch.device
) -> Launch:
    B, Q, R = shape
    rows, columns, warps = choose_tiling(R, itemsize)
    wrap = strides[1] - R * strides[2] if backward and Q > 1 else 0
    vector = 16 // itemsize if aligned and strides[2] == 1 and not wrap and R * itemsize > 128 else 1
    blocks = -(-(R if vector == 1 else R - 2 * vector) // columns)
    scalars = B * Q, Q, R, blocks, *strides, wrap or None, rows, columns, vector, backward
    return Launch(shift_kernel, -(-B * Q // rows) * blocks, *scalars, num_warps=warps)
