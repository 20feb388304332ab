"""Turns the graph of a loop into a core. Each result is traced back, for every unit of every sequence at once."""

import collections
import functools
import operator
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Graph, Node

from ...ops._rnn.generated import core
from ...ops._rnn.generated.core import Array, Carry, Core, Place, Product, Store, Value
from ..passes import graphs
from ..passes.graphs import spec
from ..refusal import Refusal
from . import rules, sums
from .elements import PRODUCTS, Elements, is_move
from .units import IRREGULAR, MIXES, Units

MOST_SLOTS = 48  # Values of one tensor that one unit may have


class Index(NamedTuple):
    """An element for each unit, or for each head: those of the first sequence, and the way to the next one's."""

    offsets: np.ndarray
    stride: int
    units: int

    def key(self) -> tuple[bytes, int]:
        return self.offsets.tobytes(), self.stride


class Binding(NamedTuple):
    """An array is this node's value, which is [outer, sequences, inner], with the first two axes swapped."""

    node: Node
    outer: int


class Translation:
    """The graph takes the carries first, and returns their next values, what each step stores, and what is summed."""

    def __init__(
        self,
        graph: Graph,
        counts: tuple[int, int],
        varying: Collection[Node],
        sizes: Sequence[int],
        batch: int,
        is_inner: bool,
    ) -> None:
        """`counts` are of the carries, and of what each step stores."""
        outputs: list[Node] = graph.output_node().args[0]  # type: ignore[assignment]
        carries = list(filter(graphs.is_tensor, graph.find_nodes(op="placeholder")))[: counts[0]]
        self._following, self._varying, self._batch = dict(zip(carries, outputs, strict=False)), varying, batch
        self._elements = Elements(sizes, varying)
        self._units = Units(graph, carries, self._elements, batch, is_inner)
        self._heads = self._units.heads
        self._values: dict[Node, dict[object, Any]] = collections.defaultdict(dict)
        self._arrays: dict[tuple[Node, int], Array] = {}
        self._products: dict[object, Product] = {}
        self._slots: list[tuple[Node, Index, Value]] = []
        self.bindings: dict[Array, Binding] = {}
        self.weights: dict[Product, Node] = {}  # The node of each product, in which to find its weight

        whens = ["last"] * counts[0] + ["step"] * counts[1] + ["total"] * (len(outputs) - sum(counts))
        results = zip([*carries, *outputs[counts[0] :]], whens, strict=True)
        stores = [store for node, when in results for store in self._stores(node, when)]
        # Each next value may need further slots, which join the list.
        pairs = [
            Carry(value, self._load(node, index), self._value(self._following[node], index))
            for node, index, value in self._slots
        ]
        self.core = Core(self._heads, pairs, stores)

    def _stores(self, node: Node, when: Any) -> Iterable[Store]:
        stride = self._units.strides[node]
        dtype = torch.float32 if when == "total" else spec(node).dtype
        array = self._array(node, stride, dtype, when == "step")
        for offsets in self._units.slots(node, self._units.of_sequence(node)):
            index = self._index(offsets, stride)
            yield Store(array, self._place_in_row(index), self._value(node, index), index.units, when)

    def _value(self, node: Node, index: Index) -> Any:
        """For a node that is a tuple, a list."""
        known = self._values[node]
        if index.key() not in known:
            if len(known) == MOST_SLOTS:
                raise Refusal(f"each unit needs more than {MOST_SLOTS} elements of {node.name}")
            try:
                known[index.key()] = value = self._compute(node, index)
            except Refusal as refusal:
                raise refusal if refusal.source else Refusal(str(refusal), node.meta.get("frames", ())) from None
            name = node.meta.get("name", node.name)
            if isinstance(value, Value) and (not value.name or (value.op != "carry" and _is_cells_own(name))):
                value.name = name
        return known[index.key()]

    def _compute(self, node: Node, index: Index) -> Any:
        if node in self._following:
            if len(np.unique(index.offsets)) < len(index.offsets) and index.units:
                raise Refusal(IRREGULAR)
            self._slots.append((node, index, core.carried(node.name, spec(node).dtype, index.units)))
            return self._slots[-1][2]
        if node.op == "placeholder":
            return self._load(node, index)
        if graphs.name(node) in rules.REDUCTIONS:
            results = self._reduction(node, index)
            return results if graphs.is_tuple(node) else results[0].to(spec(node).dtype)
        dtype = spec(node).dtype
        if (number := rules.filling(node)) is not None:
            return core.literal(number, dtype).to(dtype)
        if node.target is operator.getitem:
            return self._value(node.all_input_nodes[0], index)[node.args[1]].to(dtype)
        if node.target in PRODUCTS:
            return self._product(node, index).to(dtype)
        every = self._every(index)
        if not is_move(node):
            return rules.elementwise(node, lambda x: self._at(x, self._elements.broadcast(node, x, every)))
        (source, _, at), *others = self._elements.moved(node, every)
        if others:
            raise Refusal(IRREGULAR)
        return self._at(source, at.reshape(every.shape)).to(dtype) if source else core.literal(0, dtype)

    def _at(self, node: Node, every: np.ndarray) -> Any:
        return self._value(node, self._index(every[0], _stride_of(every)))

    def _every(self, index: Index) -> np.ndarray:
        """As [sequences, units], unless all sequences have the same."""
        return np.add.outer(np.arange(self._batch if index.stride else 1) * index.stride, index.offsets)

    def _index(self, offsets: np.ndarray, stride: int) -> Index:
        by_head = offsets.reshape(self._heads, -1)
        if (by_head == by_head[:, :1]).all():
            return Index(by_head[:, 0].copy(), stride, 0)
        return Index(offsets, stride, by_head.shape[1])

    def _load(self, node: Node, index: Index) -> Value:
        stride, count = index.stride, self._elements.count(node)
        if stride < 0 or (stride and (count % (stride * self._batch) or (index.offsets // stride % self._batch).any())):
            raise Refusal(MIXES)
        if (node, stride) not in self._arrays:
            by_step = node in self._varying and node not in self._following
            self._arrays[node, stride] = self._array(node, stride, spec(node).dtype, by_step)
        return self._arrays[node, stride].load(self._place_in_row(index), index.units)

    def _array(self, node: Node, stride: int, dtype: torch.dtype, by_step: bool) -> Array:
        width = self._elements.count(node) // (self._batch if stride else 1)
        array = Array(node.name, dtype, width, by_step, bool(stride))
        self.bindings[array] = Binding(node, width // stride if stride else 1)
        return array

    def _place_in_row(self, index: Index) -> Place:
        offsets, stride, _ = index
        return _place(offsets // (stride * self._batch) * stride + offsets % stride if stride else offsets)

    def _terms(self, operand: Node, starts: np.ndarray, pattern: np.ndarray) -> tuple[list[tuple[Index, Any]], bool]:
        """The slots of the elements that meet, each with its places in the pattern; and whether all heads meet."""
        stride, by_head = _stride_of(starts), starts[0].reshape(self._heads, -1)
        rows = by_head[:, 0]
        is_wide = self._heads > 1 and len(np.unique(rows)) == 1
        if (by_head != rows[:, None]).any() or not (is_wide or len(np.unique(rows)) == self._heads):
            raise Refusal(IRREGULAR)
        terms, seen = [], []
        for offsets in self._units.slots(operand, np.add.outer(np.unique(rows), pattern).ravel()):
            index = self._index(offsets, stride)
            distances = index.offsets.reshape(self._heads, -1) - rows[:, None]
            terms.append((index, np.searchsorted(pattern, distances.ravel())))
            if is_wide and not index.units and len(np.unique(distances)) > 1:
                raise Refusal(IRREGULAR)
            seen.append((distances.reshape(1, -1) if index.units else distances[:1]) if is_wide else distances)
        found = np.sort(np.concatenate(seen, 1))
        if found.shape[1] != len(pattern) or (found != pattern).any():
            raise Refusal(IRREGULAR)
        return terms, is_wide

    def _reduction(self, node: Node, index: Index) -> Sequence[Value]:
        operand, starts, pattern, *_ = self._elements.meeting(node, self._every(index))
        if index.units or node in self._units.within_units:
            terms = [(self._at(operand, starts + offset), 0) for offset in pattern]
            is_wide = False
        else:
            slots, is_wide = self._terms(operand, starts, pattern)
            terms = [(self._value(operand, slot), slot.units) for slot, _ in slots]
        values, units = zip(*terms, strict=True)
        reduce = functools.partial(sums.reduce, units=units, count=len(pattern), is_wide=is_wide)
        return rules.reduction(node, values, len(pattern), reduce)

    def _product(self, node: Node, index: Index) -> Value:
        operand, starts, pattern, matrices, columns = self._elements.meeting(node, self._every(index))
        by_head = matrices[0].reshape(self._heads, -1)
        if _stride_of(matrices) or _stride_of(columns):
            raise Refusal("a product in the loop has another matrix for each sequence")
        if (by_head != by_head[:, :1]).any():
            raise Refusal(IRREGULAR)
        slots, is_wide = self._terms(operand, starts, pattern)
        results, units = [], []
        for count in dict.fromkeys(slot.units for slot, _ in slots):
            own = [(self._value(operand, slot), rows) for slot, rows in slots if slot.units == count]
            if count and index.units:
                key = node, starts[0, :: index.units].tobytes(), _stride_of(starts), count, index.units
                if key not in self._products:
                    operands, rows = [value for value, _ in own], [_place(rows) for _, rows in own]
                    product = Product("weight", operands, count, rows, index.units, _place(by_head[:, 0]), is_wide)
                    self._products[key], self.weights[product] = product, node
                results.append(self._products[key].result(_place(columns[0])))
                units.append(0)
                continue
            # With one row or one column, it is elementwise work and a sum.
            for value, rows in own:
                spread = [
                    x.repeat(max(len(rows), len(index.offsets)) // len(x)) for x in (matrices[0], rows, columns[0])
                ]
                results.append(value.to(torch.float32) * self._weight(node, *spread))
                units.append(count)
        return sums.reduce("sum", results, units, len(pattern), is_wide)[0]

    def _weight(self, product: Node, matrices: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> Value:
        side = self._elements.weight_side(product)
        weight: Any = product.args[side]
        (height, width), (i, j) = self._elements.shape(weight)[-2:], (rows, columns) if side else (columns, rows)
        value: Value = self._value(weight, self._index((matrices * height + i) * width + j, 0))
        return value.to(torch.float32)


def _is_cells_own(name: str) -> bool:
    """The tracers name other values after their operations."""
    stem = re.sub(r"(_(\d+|tensor|default|int))+$", "", name)
    return not any(hasattr(space, stem) for space in (graphs.aten, operator, torch.nn.functional))


def _stride_of(every: np.ndarray) -> int:
    stride = int(every[1, 0] - every[0, 0]) if len(every) > 1 else 0
    if (np.diff(every, axis=0) != stride).any():
        raise Refusal(MIXES)
    return stride


def _place(offsets: np.ndarray) -> Place:
    if (place := Place.of(offsets)) is None:
        raise Refusal(IRREGULAR)
    return place
