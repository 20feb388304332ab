"""Finds a core's units and heads by following the elements of one sequence, so that spelling does not matter.

Elements that meet in elementwise work are one unit. All of this is a proposal, which translate.py checks.
"""

import collections
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch.fx import Graph, Node

from ..passes import graphs
from ..refusal import Refusal
from . import rules
from .elements import PRODUCTS, Elements, is_move

MIXES = "the step mixes the sequences of its batch"
IRREGULAR = "the step pairs its units in no regular way"
MOST_GATES = 8  # A sum over no more elements than this may lie within a unit.

_Link = tuple[Node, np.ndarray, Node, np.ndarray]


class Units:
    def __init__(self, graph: Graph, carries: Sequence[Node], elements: Elements, batch: int, is_inner: bool) -> None:
        """The graph returns the carries' next values first. `is_inner` takes the later of two axes for the batch."""
        self._is_inner = is_inner
        self._nodes, self._carries, self._elements, self._batch = list(graph.nodes), carries, elements, batch
        outputs: list[Node] = graph.output_node().args[0]  # type: ignore[assignment]
        self._used: dict[Node, np.ndarray] = {}
        self.strides = {node: self._stride(node) for node in carries}  # From one sequence to the next
        pairs = list(zip(carries, outputs, strict=False))
        seeds = [(node, self.of_sequence(carry)) for carry, following in pairs for node in (carry, following)]
        self._follow(seeds)
        self.strides |= {node: self._stride(node) for node in outputs[len(carries) :] if node not in carries}
        links = self._follow(seeds + [(node, self.of_sequence(node)) for node in outputs[len(carries) :]])
        if any(len(self._used[node]) > len(self.of_sequence(node)) for node in carries):
            raise Refusal(MIXES)
        self._label(links + [(a, self.of_sequence(a), b, self.of_sequence(a)) for a, b in pairs])
        self.heads = max((self._count_heads(node) for node in self._stages), default=1)

    def of_sequence(self, node: Node) -> np.ndarray:
        """The first sequence's elements."""
        count, stride = self._elements.count(node), self.strides[node]
        if not stride:
            return np.arange(count)
        return np.add.outer(np.arange(0, count, stride * self._batch), np.arange(stride)).ravel()

    def slots(self, node: Node, at: np.ndarray) -> Iterator[np.ndarray]:
        """Deals elements into lists that each have one for each unit of a space, or for each head."""
        if not np.isin(at, self._used.get(node, ())).all():
            raise Refusal(IRREGULAR)
        units = self._units(node, at)
        for space in dict.fromkeys(self._spaces[units].tolist()):
            own = self._spaces[units] == space
            counts = np.unique(units[own], return_counts=True)[1]
            if counts.min() != counts.max():
                raise Refusal(IRREGULAR)
            for slot in at[own][np.lexsort((at[own], units[own]))].reshape(len(counts), -1).T:
                if len(slot) % self.heads:
                    yield from slot[:, None].repeat(self.heads, 1)
                else:
                    yield from slot.reshape(-1, self.heads) if space in self._reduced else [slot]

    def _stride(self, node: Node) -> int:
        shape, batch = self._elements.shape(node), self._batch
        inner = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        exact = [stride for size, stride in zip(shape, inner, strict=True) if size == batch]
        merged = [(n // batch * stride, stride) for n, stride in zip(shape, inner, strict=True) if n % batch == 0]
        found = exact[self._is_inner and len(exact) > 1 :] + [
            stride for pair in merged for stride in pair if node not in self._carries
        ]
        used = self._used.get(node, np.zeros(1))
        return next((n for n in found if (used // n % batch == 0).all()), 0) if batch > 1 else 0

    def _follow(self, seeds: Sequence[tuple[Node, np.ndarray]]) -> list[_Link]:
        """From the results to the inputs."""
        wanted, links = collections.defaultdict(list), []
        self._stages: list[Node] = []
        self.within_units: set[Node] = set()
        for node, at in seeds:
            wanted[node].append(at)
        for node in reversed(self._nodes):
            if node in wanted:
                self._used[node] = np.unique(np.concatenate(wanted[node]))
                for own, source, at in self._sources(node, self._used[node]):
                    wanted[source].append(at)
                    # An input may be read from anywhere, and what is broadcast beyond a few gates is no one unit's.
                    count = len(np.unique(at))
                    is_free = source.op == "placeholder" and source not in self._carries
                    if own is not None and not is_free and len(at) <= count * min(count, MOST_GATES):
                        links.append((node, own, source, at))
        return links

    def _sources(self, node: Node, at: np.ndarray) -> Iterator[tuple[np.ndarray | None, Node, np.ndarray]]:
        elements = self._elements
        if node.op == "placeholder" or (graphs.is_tensor(node) and rules.filling(node) is not None):
            return
        if node.target is operator.getitem:
            yield at, node.all_input_nodes[0], at
        elif is_move(node):
            yield from ((at[mask], source, found) for source, mask, found in elements.moved(node, at) if source)
        elif node.target in PRODUCTS or rules.is_reduction(node):
            operand, starts, pattern, *_ = elements.meeting(node, at)
            if node.target not in PRODUCTS and len(pattern) <= min(MOST_GATES, len(at)):
                self.within_units.add(node)
                yield from ((at, operand, starts + offset) for offset in pattern)
            else:
                self._stages.append(node)
                yield None, operand, np.add.outer(np.unique(starts), pattern).ravel()
        else:
            yield from ((at, source, elements.broadcast(node, source, at)) for source in node.all_input_nodes)

    def _label(self, links: list[_Link]) -> None:
        """A unit is known by its first element. Units with as many elements of each node are a space."""
        nodes = [node for node in self._nodes if node in self._used]
        counts = [len(self._used[node]) for node in nodes]
        self._firsts = dict(zip(nodes, np.cumsum([0, *counts]).tolist(), strict=False))
        pairs = [np.stack([self._ids(a, of_a), self._ids(b, of_b)]) for a, of_a, b, of_b in links]
        ends = np.concatenate([np.zeros((2, 0), int), *pairs], 1)
        graph = coo_array((np.ones(len(ends[0]), bool), tuple(ends)), shape=(sum(counts),) * 2)
        labels = connected_components(graph, directed=False)[1]
        self._unit_of = np.unique(labels, return_index=True)[1][labels]
        self._spaces = np.zeros(sum(counts), np.int64)
        np.add.at(
            self._spaces, self._unit_of, np.random.default_rng(0).integers(1 << 40, size=len(nodes)).repeat(counts)
        )
        reductions = [node for node in self._stages if node.target not in PRODUCTS]
        self._reduced = {x for node in reductions for x in self._spaces[self._units(node, self._used[node])].tolist()}

    def _ids(self, node: Node, at: np.ndarray) -> np.ndarray:
        ids: np.ndarray = self._firsts[node] + np.searchsorted(self._used[node], at)
        return ids

    def _units(self, node: Node, at: np.ndarray) -> np.ndarray:
        units: np.ndarray = self._unit_of[self._ids(node, at)]
        return units

    def _count_heads(self, stage: Node) -> int:
        """The sets of units that it keeps apart."""
        operand, starts, pattern, *_ = self._elements.meeting(stage, self._used[stage])
        rows, firsts = np.unique(starts, return_index=True)
        count = len(np.unique(self._units(operand, np.add.outer(rows, pattern)).min(1)))
        if stage.target in PRODUCTS:
            return min(count, len(np.unique(self._units(stage, self._used[stage][firsts]))))
        return count
