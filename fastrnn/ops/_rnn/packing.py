"""A PackedSequence's layout, checked and put on the GPU."""

import ctypes
import itertools

import torch
from torch import Tensor

from .. import _driver
from .tiling import SOURCES

THREADS = 256
# A kernel's arguments may take 4 KB.
CAPACITY = 1000
MACROS = (("CAPACITY", CAPACITY),)


class _Upload(ctypes.Structure):
    _fields_ = (("out", ctypes.c_void_p), ("count", ctypes.c_int), ("values", ctypes.c_int * CAPACITY))


def upload_kernel(device: torch.device) -> _driver.Kernel:
    return _driver.kernel(SOURCES / "upload.cu", MACROS, "upload", device)


def layout(batch_sizes: Tensor, tokens: int, sequences: int, device: torch.device) -> Tensor:
    """Each sequence's length, longest first, and then the first token of each time."""
    sizes: list[int] = batch_sizes.tolist()
    if sizes[0] != sequences:
        raise RuntimeError(f"hx or sorted_indices is for {sequences} sequences; the input has {sizes[0]}")
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise RuntimeError("batch_sizes must be positive, and must not rise")
    if sum(sizes) != tokens:
        raise RuntimeError(f"batch_sizes adds up to {sum(sizes)}; the packed data has {tokens} rows")
    if tokens >= 2**31:
        raise RuntimeError(f"packed data must have fewer than 2^31 rows, got {tokens}")

    values: list[int] = []
    for length in range(len(sizes), 0, -1):
        values += [length] * (sizes[length - 1] - len(values))
    values += itertools.accumulate(sizes[:-1], initial=0)

    out = torch.empty(len(values), dtype=torch.int32, device=device)
    for start in range(0, len(values), CAPACITY):
        piece = values[start : start + CAPACITY]
        arguments = _Upload(out.data_ptr() + 4 * start, len(piece))
        arguments.values[: len(piece)] = piece
        upload_kernel(device).launch(arguments, 1, THREADS)
    return out
