"""The choice and launch of a shift kernel."""

import functools

import torch
from torch import Tensor

from .._runtime.memory import stored
from .._runtime.private import current_gpu
from .._runtime.triton_launch import Launch
from .kernels import shift_elements, shift_rows

_BLOCK = 2048
_INDEX_LIMIT = 2**31
_SHORTEST_RUN = 256  # bytes; below this a row's two ends cost more than its vectors save


def shifted(source: Tensor, backward: bool) -> Tensor:
    if source.is_cuda and source.get_device() != current_gpu():
        with torch.cuda.device(source.device):  # Triton launches on the current device.
            return shifted(source, backward)
    source = stored(source)
    target = torch.empty_like(source, memory_format=torch.contiguous_format)
    aligned = source.data_ptr() % 16 == 0
    _plan(source.shape, source.stride(), source.itemsize, aligned, backward, source.device)(source, target)
    return target


@functools.lru_cache(1024)
def _plan(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, aligned: bool, backward: bool, device: torch.device
) -> Launch:
    _, Q, R = shape
    # A run of dy spans two of its rows.
    has_runs = strides[2] == 1 and (not backward or Q == 1 or strides[1] == R)
    if aligned and has_runs and R * itemsize >= _SHORTEST_RUN:
        return _by_rows(shape, strides, 16 // itemsize, backward)
    return _by_elements(shape, strides, backward)


def _by_rows(shape: torch.Size, strides: tuple[int, ...], vector: int, backward: bool) -> Launch:
    B, Q, R = shape
    longest = R // vector - 2  # vectors between a run's ends
    # Tiles of 2 KB in only three shapes, so that changing lengths do not keep compiling.
    vectors = 32 if longest <= 32 else 64 if longest <= 64 else 128
    rows, blocks = 128 // vectors, -(-longest // vectors)
    scalars = B * Q, Q, R, blocks, *strides[:2], rows, vectors, vector, backward
    return Launch(shift_rows, -(-B * Q // rows) * blocks, *scalars, num_warps=2)


def _by_elements(shape: torch.Size, strides: tuple[int, ...], backward: bool) -> Launch:
    B, Q, R = shape
    count, size, period = B * Q * R, Q * R, R if backward else R + 1
    small = count + Q + _BLOCK < _INDEX_LIMIT
    by_size, by_period = (reciprocal(divisor) if small else (None, None) for divisor in (size, period))
    scalars = count, Q, size, *by_size, period, *by_period, None if strides == (size, R, 1) else strides
    return Launch(shift_elements, -(-count // _BLOCK), *scalars, _BLOCK, backward, num_warps=4)


def reciprocal(divisor: int) -> tuple[int, int]:
    """A multiplier of 32 bits and a shift, such that n // divisor == n·multiplier >> shift for every n below 2³¹."""
    shift = 31 + (divisor - 1).bit_length()
    return -(-(1 << shift) // divisor), shift
