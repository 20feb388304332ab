"""Which elements of its inputs an element of a result is made from. Elements are counted as if all were contiguous."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from ..passes import graphs
from ..passes.graphs import aten, name, spec
from . import rules

PRODUCTS = aten.mm.default, aten.bmm.default
_IN_ORDER = "reshape", "clone", "squeeze", "unsqueeze"
_MOVES: tuple[str, ...] = (
    *_IN_ORDER,
    "cat",
    "stack",
    "slice",
    "select",
    "slice_backward",
    "select_backward",
    "repeat",
    "flip",
)
_MOVES += "t", "transpose", "permute", "expand", "slice_scatter", "select_scatter", "constant_pad_nd"


def is_move(node: Node) -> bool:
    """It puts elements of its inputs, or zeros, in other places."""
    is_padded_otherwise = name(node) == "constant_pad_nd" and rules.options(node)["value"] != 0
    return name(node) in _MOVES and graphs.is_tensor(node) and not is_padded_otherwise


class Meeting(NamedTuple):
    """Each element of a stage's result comes from its operand's elements at `starts` plus each of `pattern`."""

    operand: Node
    starts: np.ndarray
    pattern: np.ndarray
    # Of a product, with its weight as the right factor
    matrices: Any = None
    columns: Any = None


class Elements:
    def __init__(self, sizes: Sequence[int], varying: Collection[Node]) -> None:
        self._sizes, self._varying = sizes, varying

    def shape(self, node: Node) -> list[int]:
        return spec(node).sized(self._sizes)

    def count(self, node: Node) -> int:
        return math.prod(self.shape(node))

    def broadcast(self, node: Node, source: Node, at: np.ndarray) -> np.ndarray:
        shape, own = self.shape(node), self.shape(source)
        if math.prod(shape) == math.prod(own):
            return at
        own = [1] * (len(shape) - len(own)) + own
        return _strided(at, shape, [stride * (size > 1) for size, stride in zip(own, _strides(own), strict=True)])

    def moved(self, node: Node, at: np.ndarray) -> list[tuple[Node | None, np.ndarray, np.ndarray]]:
        """For each source, or None for zeros: which of `at` come from it, and from where."""
        sources = [source for source in node.all_input_nodes if graphs.is_tensor(source)]
        if name(node) in _IN_ORDER:
            return [(sources[0], np.ones(at.shape, bool), at)]
        # The operation itself moves the numbers of its inputs' elements, from 1 on.
        ends = np.cumsum([1, *map(self.count, sources)]).tolist()
        bounds = dict(zip([None, *sources], zip([0, *ends], ends, strict=False), strict=True))

        def numbered(source: Node) -> Any:
            if source not in bounds:
                return self.size(source)
            return torch.arange(*bounds[source], dtype=torch.int32, device="cpu").view(self.shape(source))

        target: Any = node.target
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), numbered)
        found = target(*args, **kwargs).take(torch.from_numpy(at)).long().numpy()
        masks = {source: (start <= found) & (found < stop) for source, (start, stop) in bounds.items()}
        return [(source, mask, found[mask] - bounds[source][0]) for source, mask in masks.items() if mask.any()]

    def size(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._sizes[graphs.size_nodes(node.graph).index(node)]
        target: Any = node.target
        return target(*torch.fx.map_arg(node.args, self.size))

    def weight_side(self, product: Node) -> int:
        return int(product.args[1] not in self._varying)

    def meeting(self, node: Node, at: np.ndarray) -> Meeting:
        if node.target in PRODUCTS:
            side = self.weight_side(node)
            operand: Any = node.args[1 - side]
            (height, width), length = self.shape(node)[-2:], self.shape(operand)[-2 + side]
            matrices, i, j = at // (height * width), at // width % height, at % width
            if side:
                return Meeting(operand, at // width * length, np.arange(length), matrices, j)
            return Meeting(operand, matrices * length * width + j, np.arange(length) * width, matrices, i)
        operand = node.all_input_nodes[0]
        shape = self.shape(operand)
        reduced = {axis % max(1, len(shape)) for axis in rules.options(node).get("dim") or range(len(shape))}
        outer, inner = ([n if (i in reduced) == flag else 1 for i, n in enumerate(shape)] for flag in (False, True))
        strides = _strides(shape)
        return Meeting(operand, _strided(at, outer, strides), _strided(np.arange(math.prod(inner)), inner, strides))


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _strided(at: np.ndarray, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    found = np.zeros_like(at)
    for size, own, stride in zip(shape, _strides(shape), strides, strict=True):
        if size > 1 and stride:
            found += at // own % size * stride
    return found
