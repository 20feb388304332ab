"""The choice and launch of a shift kernel."""

import functools

import torch
from torch import Tensor

from .._triton_launch import Launch
from .kernels import shift_elements, shift_rows

_BLOCK = 1024
_SHORTEST_RUN = 384  # bytes; below this a row's two ends cost more than its vectors save


def shifted(source: Tensor, backward: bool) -> Tensor:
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
    # A run of dy spans two of its rows.
    has_runs = strides[2] == 1 and (not backward or Q == 1 or strides[1] == R)
    if not (aligned and has_runs and R * itemsize >= _SHORTEST_RUN):
        layout = None if strides == (Q * R, R, 1) else strides
        return Launch(shift_elements, -(-B * Q * R // _BLOCK), B * Q * R, Q, R, layout, _BLOCK, backward, num_warps=4)
    vector = 16 // itemsize
    longest = R // vector - 2  # vectors between a run's ends
    # Tiles of 4 KB in only three shapes, so that changing lengths do not keep compiling.
    vectors = 32 if longest <= 32 else 64 if longest <= 192 else 256
    rows, blocks = 256 // vectors, -(-longest // vectors)
    scalars = B * Q, Q, R, blocks, *strides[:2], rows, vectors, vector, backward
    return Launch(shift_rows, -(-B * Q // rows) * blocks, *scalars, num_warps=4)
