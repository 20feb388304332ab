"""Other values in each round, as in real use, so that remembering a result saves no time."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...factory._bundle import is_floating, tensors_in
from .._core.runner import Instance
from .._verify.conduct import is_pair

_GOLDEN_RATIO = 0.6180339887498949  # Its multiples never repeat modulo 1, and neighbours lie far apart.


def shrinking(number: int, dtype: torch.dtype) -> float:
    """A factor just below 1, which keeps signs, zeros, and gates in their ranges. It spans 16 roundings at least."""
    return 1 - max(2**-7, 16 * torch.finfo(dtype).eps) * (0.1 + 0.9 * (number * _GOLDEN_RATIO % 1))


class FreshValues:
    """One factor scales all tensors, so runners hold equal values however they lay them out.

    Each round starts from the original values, so nothing drifts. They are written in place, where graphs and cuDNN
    expect them.
    """

    def __init__(self) -> None:
        self._pairs: dict[str, list[tuple[Tensor, Tensor]]] = {}  # by runner: a buffer, and its original values
        self._round = 0

    @torch.no_grad()
    def add(self, name: str, tensors: Iterable[Tensor]) -> None:
        earlier = [pairs for other, pairs in self._pairs.items() if other != name]
        own = self._pairs.setdefault(name, [])
        for x in tensors:
            # A family's runners start from equal values, so one copy serves them all.
            copies = (pairs[len(own)][1] for pairs in earlier if len(own) < len(pairs))
            shared = next((copy for copy in copies if _are_equal(copy, x)), None)
            own.append((x, x.clone() if shared is None else shared))

    def next_round(self) -> None:
        self._round += 1

    @torch.no_grad()
    def write(self, name: str) -> None:
        for x, original in self._pairs.get(name, ()):
            if is_floating(x):
                torch.mul(original, shrinking(self._round, x.dtype), out=x)
            else:
                axis, generator = x.shape.index(max(x.shape)), torch.Generator().manual_seed(self._round)
                order = torch.randperm(x.shape[axis], generator=generator, device="cpu").to(x.device)
                x.copy_(original.index_select(axis, order))

    @torch.no_grad()
    def restore(self, name: str) -> None:
        for x, original in self._pairs.pop(name, ()):
            x.copy_(original)

    def forget(self, name: str) -> None:
        self._pairs.pop(name, None)


def changing_in_use(instance: Instance, inference: bool) -> list[Tensor]:
    """Weights change only in training, so in inference a runner may keep what it derives from them."""
    leaves = list(filter(is_writable, instance.leaves))
    # Whole numbers may be masks, lengths or indices.
    real = [x for x in leaves if x.is_complex() or not torch.equal(x.detach(), x.detach().round())]
    parameters = set(map(id, tensors_in(list(instance.bundle.params))))
    inputs = [x for x in real if id(x) not in parameters]
    # With nothing else to change, integers are shuffled, unless they are sorted as offsets and lengths are.
    integers = (x for x in instance.tensors if not is_floating(x) and x.is_contiguous() and not _is_sorted(x))
    return (inference and inputs) or real or leaves or list(integers)


def is_writable(x: Tensor) -> bool:
    is_dense = is_floating(x) and x.layout == torch.strided and not x.is_nested and x.itemsize > 1
    return is_dense and all(stride or size < 2 for size, stride in zip(x.shape, x.stride(), strict=True))


class FreshGradients:
    """For a `backward_setup` that gives the same gradients each time, from which a linear backward is known."""

    def __init__(self) -> None:
        self._start: list[complex] = []
        self.repeats = 0

    def __call__(self, arguments: Any) -> Any:
        if not is_pair(arguments) or not isinstance(arguments[1], Tensor | list | tuple):
            return arguments
        given = [arguments[1]] if isinstance(arguments[1], Tensor) else arguments[1]
        if not all(isinstance(g, Tensor) and is_writable(g) and g.numel() for g in given):
            return arguments
        before, self._start = self._start, [g[(0,) * g.ndim].item() for g in given]
        if before != self._start:
            return arguments
        self.repeats += 1
        scaled = [g * shrinking(self.repeats, g.dtype) for g in given]
        return arguments[0], scaled[0] if isinstance(arguments[1], Tensor) else scaled


def _is_sorted(x: Tensor) -> bool:
    flat = x.flatten()
    return bool((flat[1:] >= flat[:-1]).all() or (flat[1:] <= flat[:-1]).all())


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device) and torch.equal(a, b)
