"""Gradients as a training loop takes them."""

from collections.abc import Iterable, Sequence
from functools import partial
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

_MANY_NODES = 20_000


def outside_leaf(outputs: Iterable[Tensor], leaves: Iterable[Tensor]) -> Tensor | None:
    """A tensor that backward would reach, and that is not among `leaves`."""
    listed = set(map(id, leaves))
    waiting = [y.grad_fn for y in outputs if y.grad_fn]
    seen = set(waiting)
    found = None
    while waiting:
        node: Any = waiting.pop()
        if found is None and isinstance(leaf := getattr(node, "variable", None), Tensor) and id(leaf) not in listed:
            found = leaf
        waiting += (following := {other for other, _ in node.next_functions if other is not None} - seen)
        seen |= following
    if len(seen) > _MANY_NODES:
        _free_in_order(seen)
    return found


def _free_in_order(nodes: set[Any]) -> None:
    """PyTorch 2.13 frees nodes that Python has seen by recursion, so the graph of a long loop overflows the stack.

    The last node holds the others in a list, which lets go of them from its end, each before its inputs.
    """
    inputs = {node: [other for other, _ in node.next_functions if other in nodes] for node in nodes}
    *others, last = TopologicalSorter(inputs).static_order()
    last.metadata["fastrnn"] = others


class Backward:
    """A plain backward of one function, which a reentrant checkpoint needs, unless that would reach others' tensors."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self._leaves = leaves
        self._reaches_outside: bool | None = None

    def __call__(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], retain: bool = False, also: Sequence[Tensor] = ()
    ) -> None:
        """Adds to `.grad`. `also` are further leaves of this call."""
        leaves = [x for x in [*self._leaves, *also] if x.requires_grad]
        if self._reaches_outside is None:
            self._reaches_outside = outside_leaf(outputs, leaves) is not None
        torch.autograd.backward(outputs, cotangents, retain, inputs=leaves if self._reaches_outside else None)

    def gradients(
        self, outputs: Sequence[Tensor], cotangents: Sequence[Tensor], retain: bool = False, also: Sequence[Tensor] = ()
    ) -> list[Tensor | None]:
        """Of each leaf, as backward hands it over: `.grad` is a copy, which would hide a shared workspace."""
        found: list[Tensor | None] = [None] * len(self._leaves)

        def keep(place: int, gradient: Tensor | None) -> None:
            if gradient is not None:
                found[place] = gradient if (earlier := found[place]) is None else earlier + gradient

        hooks = [x.register_hook(partial(keep, place)) for place, x in enumerate(self._leaves) if x.requires_grad]
        before = [x.grad for x in self._leaves]
        try:
            for x in self._leaves:
                x.grad = None
            self(outputs, cotangents, retain, also)
        finally:
            for hook in hooks:
                hook.remove()
            for x, gradient in zip(self._leaves, before, strict=True):
                x.grad = gradient
        return found
