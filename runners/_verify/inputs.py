"""Puts values into a bundle's tensors, lays those tensors out in awkward ways, and fills unused memory with NaN."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from ...factory._bundle import is_floating, tensors_in
from ...factory._regimes import Tensors
from ...ops._runtime import private
from .._core.contents import module_of
from .._core.runner import Instance

Arrangement = Literal["contiguous", "strided", "transposed", "offset", "padded", "expanded", "expanded rows"]
# A fused optimiser's step leaves the tensors' version counters as they were.
Update = Literal["copy", "step", "load"]
_GUARD = 1024  # elements of NaN behind a tensor
_PADDING = 8  # elements
# PyTorch's own attention breaks CUDA for the whole process on a view that is not aligned to 16 bytes.
_OFFSETS = {"cpu": 3, "cuda": 8}  # elements
_SMALL_BLOCK = 2**20  # bytes; PyTorch's allocator serves larger requests from another pool


def assign(instance: Instance, values: Tensors, update: Update = "copy") -> None:
    """`values` are the family's tensors. A layout only selects and moves elements, so its gradient is its inverse."""
    with torch.enable_grad():
        stand_ins = [x.detach().requires_grad_(is_floating(x)) for x in instance.tensors]
        arranged = instance.runner.layout.tensors(stand_ins, instance.case)
        pairs = [(x, value) for x, value in zip(arranged, values.values(), strict=True) if is_floating(x)]
        leaves = list(filter(is_floating, stand_ins))
        pieces = torch.autograd.grad([x for x, _ in pairs], leaves, [v for _, v in pairs]) if pairs else ()
    overwrite(instance, pieces, update)


@torch.no_grad()
def overwrite(instance: Instance, pieces: Collection[Tensor], update: Update = "copy") -> None:
    for leaf, piece in zip(instance.leaves, pieces, strict=True):
        (leaf.data if update == "step" else leaf).copy_(piece)
    if update == "load" and (module := module_of(instance.bundle.forward)) is not None:
        module.load_state_dict(module.state_dict(), strict=False)  # Its hooks may drop what it has cached.


@contextmanager
def restoring(instance: Instance) -> Iterator[list[Tensor]]:
    """Gives copies of the leaves' values, and puts them back afterwards."""
    originals = [leaf.detach().clone() for leaf in instance.leaves]
    try:
        yield originals
    finally:
        overwrite(instance, originals)


def among_nans(x: Tensor, arrangement: Arrangement) -> Tensor:
    """A copy where a read past its end, or one that ignores its strides or offset, finds NaN.

    Only a constant tensor can be expanded.
    """
    x = x.detach()
    if arrangement == "transposed" and x.ndim > 1:
        return among_nans(x.transpose(0, 1), "contiguous").transpose(0, 1)
    if arrangement == "padded" and x.ndim > 0:
        return among_nans(F.pad(x, (0, _PADDING), value=torch.nan), "contiguous")[..., :-_PADDING]
    step, start = 2 if arrangement == "strided" else 1, _OFFSETS[x.device.type] if arrangement == "offset" else 0
    buffer = x.new_full((start + x.numel() * step + _GUARD,), torch.nan)
    if arrangement in ("expanded", "expanded rows") and x.numel() > 1:
        width = 1 if arrangement == "expanded" else x.shape[-1]
        return buffer[:width].copy_(x.flatten()[:width]).expand(x.shape)
    return buffer[start : start + x.numel() * step : step].view(x.shape).copy_(x)


def inputs_of(instance: Instance) -> list[Tensor]:
    """The floating arguments of forward that are not listed as parameters."""
    parameters = {id(x) for x in tensors_in(list(instance.bundle.params))}
    return [x for x in instance.leaves if id(x) not in parameters]


@contextmanager
def arranged(instance: Instance, arrangement: Arrangement, count: int | None) -> Iterator[None]:
    """For the first `count` inputs. Parameters stay, since cuDNN wants them in one buffer."""
    inputs = [] if arrangement == "contiguous" else inputs_of(instance)[:count]
    places = [x.data for x in inputs]
    try:
        for x in inputs:
            x.data = among_nans(x, arrangement)
        yield
    finally:
        for x, place in zip(inputs, places, strict=True):
            x.data = place.copy_(x.data)


@contextmanager
def freezing(leaves: Sequence[Tensor]) -> Iterator[None]:
    try:
        for leaf in leaves:
            leaf.requires_grad_(False)
        yield
    finally:
        for leaf in leaves:
            leaf.requires_grad_()


@contextmanager
def poisoning(device: torch.device) -> Iterator[None]:
    """New memory holds NaN. PyTorch's own switch for that needs its deterministic mode, which hides fast paths."""
    if device.type == "cuda" and torch.cuda.get_allocator_backend() == "native":
        with suppress(torch.OutOfMemoryError):
            _fill_cached_memory(device)
    with private.filling_new_cpu_memory():
        yield


def _fill_cached_memory(device: torch.device) -> None:
    """The allocator hands out its best-fitting free block, so asking for each one's size reaches them all."""
    stream, sizes = torch.cuda.current_stream(device), []
    for segment in torch.cuda.memory_snapshot():
        if (segment["device"], segment["stream"]) == (stream.device_index, stream.cuda_stream):
            free = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
            for size in () if any(segment["segment_pool_id"]) else free:  # A graph's pool is its own.
                is_split = segment["segment_type"] == "small" and size > _SMALL_BLOCK
                sizes += [_SMALL_BLOCK, size - _SMALL_BLOCK] if is_split else [size]
    held = [torch.empty(size, dtype=torch.uint8, device=device) for size in sorted(sizes, reverse=True)]
    for block in held:
        block.fill_(0xFF)  # NaN in every floating format
