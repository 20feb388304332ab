"""Padded and transposed copies of matrices, several to a launch. The structures mirror those of copy.cu."""

import ctypes
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._runtime import driver
from .._runtime.nvrtc import Macros
from .tiling import SOURCES, divide_up

_THREADS, _TILE, MOST = 256, 64, 3
_COPY = struct.Struct("2P8i")


class Copy(NamedTuple):
    """Shapes are the destination's, and strides count the elements from one stored row to the next."""

    from_stride: int
    to_stride: int
    shape: tuple[int, int]
    padded: tuple[int, int]  # with zeros
    transposes: bool = False


def macros(precision: str) -> Macros:
    return ("PRECISION", precision), ("TILE", _TILE), ("COPIES", MOST)


class Copies:
    def __init__(self, copies: Sequence[Copy], precision: str, device: torch.device) -> None:
        self._kernel = driver.kernel(SOURCES / "copy.cu", macros(precision), "copy", device)
        self._fields, self._blocks = [], 0
        for copy in copies:
            self._fields.append((*copy[:2], *copy.shape, *copy.padded, copy.transposes, self._blocks))
            self._blocks += divide_up(copy.padded[0], _TILE) * divide_up(copy.padded[1], _TILE)
        self._unused = bytes((MOST - len(copies)) * _COPY.size)

    def __call__(self, stream: ctypes.c_void_p, *addresses: tuple[int, int]) -> None:
        """Takes each copy's source and destination."""
        packed = [_COPY.pack(*pair, *fields) for pair, fields in zip(addresses, self._fields, strict=True)]
        self._kernel.launch(stream, b"".join(packed) + self._unused, self._blocks, _THREADS, 4 * _TILE * (_TILE + 1))
