"""A PackedSequence's layout, checked and put on the GPU."""

import itertools
import struct

import torch
from torch import Tensor

from .._runtime import driver
from .tiling import SOURCES

THREADS = 256
# A kernel's arguments may take 4 KB.
CAPACITY = 1000
MACROS = (("CAPACITY", CAPACITY),)


def upload_kernel(device: torch.device) -> driver.Kernel:
    return driver.kernel(SOURCES / "upload.cu", MACROS, "upload", device)


def checked(batch_sizes: Tensor, tokens: int, sequences: int) -> list[int]:
    sizes: list[int] = batch_sizes.tolist()
    if sizes[0] != sequences:
        raise RuntimeError(f"hx or sorted_indices is for {sequences} sequences; the input has {sizes[0]}")
    if sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise RuntimeError("batch_sizes must be positive, and must not rise")
    if sum(sizes) != tokens:
        raise RuntimeError(f"batch_sizes adds up to {sum(sizes)}; the packed data has {tokens} rows")
    return sizes


def layout(batch_sizes: Tensor, tokens: int, sequences: int, device: torch.device) -> Tensor:
    """Each sequence's length, longest first, and then the first token of each time."""
    sizes = checked(batch_sizes, tokens, sequences)
    values: list[int] = []
    for length in range(len(sizes), 0, -1):
        values += [length] * (sizes[length - 1] - len(values))
    values += itertools.accumulate(sizes[:-1], initial=0)
    return upload(values, device)


def upload(values: list[int], device: torch.device) -> Tensor:
    """As int32 on the current device. It never waits for the GPU, and a CUDA graph keeps the values."""
    out = torch.empty(len(values), dtype=torch.int32, device=device)
    stream = driver.current_stream(device)
    for start in range(0, len(values), CAPACITY):
        piece = values[start : start + CAPACITY]
        unused = 4 * (CAPACITY - len(piece))
        arguments = struct.pack(f"Pi{len(piece)}i{unused}x0P", out.data_ptr() + 4 * start, len(piece), *piece)
        upload_kernel(device).launch(stream, arguments, 1, THREADS)
    return out
