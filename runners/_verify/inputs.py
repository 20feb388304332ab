"""Puts values into a bundle's tensors, and lays those tensors out in awkward ways."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from ...factory._bundle import is_floating, tensors_in
from ...factory._family import Tensors
from .._core.runner import Instance

Arrangement = Literal["contiguous", "strided", "transposed"]
_GUARD = 1024  # elements of NaN behind a tensor


def assign(instance: Instance, values: Tensors) -> None:
    """`values` are the family's tensors. A layout only selects and moves elements, so its gradient is its inverse."""
    with torch.enable_grad():
        arranged = instance.runner.layout.tensors(instance.tensors, instance.case)
        pairs = [(x, value) for x, value in zip(arranged, values.values(), strict=True) if is_floating(x)]
        pieces = torch.autograd.grad([x for x, _ in pairs], instance.leaves, [v for _, v in pairs]) if pairs else ()
    overwrite(instance, pieces)


@torch.no_grad()
def overwrite(instance: Instance, pieces: Collection[Tensor]) -> None:
    for leaf, piece in zip(instance.leaves, pieces, strict=True):
        leaf.copy_(piece)


def among_nans(x: Tensor, arrangement: Arrangement) -> Tensor:
    """A copy where a read past its end, or one that ignores its strides, finds NaN."""
    if arrangement == "transposed" and x.ndim > 1:
        return among_nans(x.transpose(0, 1), "contiguous").transpose(0, 1)
    step = 2 if arrangement == "strided" else 1
    buffer = x.new_full((x.numel() * step + _GUARD,), torch.nan)
    return buffer[: x.numel() * step : step].view(x.shape).copy_(x.detach())


def move_inputs(instance: Instance, arrangement: Arrangement, count: int | None) -> None:
    """Parameters stay, since cuDNN wants them in one buffer."""
    parameters = {id(x) for x in tensors_in(list(instance.bundle.params))}
    inputs = [x for x in tensors_in(instance.bundle.inputs) if id(x) not in parameters and is_floating(x)]
    for x in inputs[:count]:
        x.data = among_nans(x, arrangement)


@contextmanager
def restoring(instance: Instance) -> Iterator[list[Tensor]]:
    """Gives copies of the leaves' values, and puts them back afterwards."""
    originals = [leaf.detach().clone() for leaf in instance.leaves]
    try:
        yield originals
    finally:
        overwrite(instance, originals)
