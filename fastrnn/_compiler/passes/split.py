"""Splits the body of a loop by what each operation must wait for. Forward and backward are each such a loop."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, Node

from ..refusal import Refusal
from . import batching, graphs, rewrite
from .graphs import ancestors, descendants, is_free, is_random, is_tensor, sources, spec
from .nodes import sum_of, summands
from .products import MERGE_PRODUCTS, lay_out_weight


@dataclass
class Body:
    """One step. The graph takes sizes and the first three lists, and returns ys, the next carries, sums and checks."""

    graph: Graph
    constants: list[Node]
    xs: list[Node]
    carries: list[Node]

    @staticmethod
    def between(inputs: Sequence[Sequence[Node]], outputs: Sequence[Sequence[Node]], sizes: Sequence[Node]) -> "Body":
        graph = graphs.extract([*sizes, *(node for nodes in inputs for node in nodes)], [*map(list, outputs)])
        remaining = iter(graph.find_nodes(op="placeholder")[len(sizes) :])
        return Body(graph, *([next(remaining) for _ in nodes] for nodes in inputs))

    def outputs(self) -> list[list[Node]]:
        return self.graph.output_node().args[0]  # type: ignore[return-value]


@dataclass
class Part:
    """Its graph takes the sizes and `inputs`, and returns `outputs`. Both lists hold nodes of the body."""

    inputs: list[Node]
    outputs: list[Node]
    graph: Graph


@dataclass
class Scan:
    body: Body
    varying: set[Node]
    constant: Part  # Once for each call
    draw: Part  # For each step, ahead of the loop
    before: Part  # On many steps at once
    core: Part  # In the loop. Its first inputs are the carries, and its first outputs the next ones.
    after: Part  # On many steps at once
    factors: Part  # Views of the two operands of each term that has no total
    finish: Part  # Once, from the terms' sums to the body's sums
    terms: list[Node]  # What is summed over time
    totals: dict[Node, Node]  # A term's sum over a block, among the outputs of `after`
    in_loop: list[Node]  # The terms that the loop sums by itself. They are the core's last outputs.
    halved: list[int]  # The body's last carries are the second terms of these, and start at zero.

    def parts(self) -> dict[str, Part]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Part)}


class Region(NamedTuple):
    """What a back end does in its loop."""

    core: set[Node]  # The values that it can store
    inline: set[Node]  # All that it computes
    repeated: set[Node]  # What is computed again after the loop, and not stored
    takes_sums: bool = False


def split(body: Body, device: torch.device, sizes: list[int], is_fused: bool) -> Scan:
    """For a loop of launches. With `is_fused`, elementwise work costs the core no launch of its own."""
    stages = Stages(body, sizes, [lay_out_weight] * (device.type == "cuda"))
    halved = _defer_sums(body, stages.ranks()) if is_fused else []
    stages.ranks()
    early = (set(ancestors([*body.outputs()[1], *stages.core])) & stages.varying) - stages.late
    free = set(filter(is_free, body.graph.nodes))
    inline = stages.core | free | (cheap_tail(early, _fuses) if is_fused else set())
    return cut(stages, Region(stages.core, inline, free), device, halved)


def cut(stages: "Stages", region: Region, device: torch.device, halved: Sequence[int] = ()) -> Scan:
    body, graph, varying, draws, core = stages.body, stages.body.graph, stages.varying, stages.draws, region.core
    ys, following, sums, checks = body.outputs()
    if stray := next((node for node in varying if is_tensor(node) and spec(node).device != device), None):
        raise Refusal(f"at each step, {graphs.name(stray) or stray.name} is on another device than the results")

    def part(inputs: Sequence[Node], outputs: Sequence[Node]) -> Part:
        inputs = [node for node in dict.fromkeys(inputs) if is_tensor(node)]
        return Part(inputs, list(outputs), graphs.extract([*graphs.size_nodes(graph), *inputs], list(outputs)))

    def is_summed_last(node: Node) -> bool:
        return is_free(node) if node not in varying else node not in core and batching.is_linear(node, varying)

    with graph.inserting_before(graph.output_node()):
        # A sum of equal terms gets a node of its own, since its term may be a factor elsewhere.
        sums = [node if node in varying else graphs.emit(graph, spec(node), torch.clone, node) for node in sums]
        terms = [node for node in sources(sums, is_summed_last) if node in varying or node in sums]
    finish = part(sources(sums, is_summed_last), sums)

    ahead = set(ancestors(sources([*following, *core], region.inline.__contains__))) & varying
    ahead |= _items(ahead)
    is_stored = (core | ahead | set(draws)).__contains__

    def is_after(node: Node) -> bool:
        return (
            node in region.repeated
            or node.target is batching.sum_over_time
            or (node in varying and not is_stored(node))
        )

    # A product adds itself to its sum, unless that is kept in a wider dtype.
    products = [term for term in terms if graphs.name(term) == "mm" and not is_stored(term)]
    products = [term for term in products if spec(term).dtype.itemsize > 2]
    in_loop = [term for term in terms if term in core and region.takes_sums]
    with graph.inserting_before(graph.output_node()):
        others = [term for term in terms if term not in products and term not in in_loop]
        totals = {term: graphs.emit(graph, spec(term), batching.sum_over_time, term) for term in others}
    operands = [operand for term in products for operand in cast(Sequence[Node], term.args)]
    factors = part(sources(operands, is_free), operands)
    wanted = dict.fromkeys([*ys, *factors.inputs, *totals.values()])
    taken = sources(wanted, is_after)
    after = part(taken, [node for node in wanted if node not in taken])
    emitted = [node for node in after.inputs if node in core or node in body.carries]
    outputs = [*following, *emitted, *in_loop]
    loop = part([*body.carries, *sources(outputs, region.inline.__contains__)], outputs)
    stored = [node for node in dict.fromkeys(loop.inputs + after.inputs) if node in ahead and node.op != "placeholder"]
    stored = [node for node in stored if node not in draws]
    before = part(sources(stored, lambda node: is_free(node) or (node in varying and node not in draws)), stored)
    draw = part(sources(draws, lambda node: is_free(node) or node in draws), draws)
    fixed = [node for user in (draw, before, loop, after, finish) for node in user.inputs if node not in varying]
    constant = part(body.constants, [*dict.fromkeys(fixed), *checks])
    return Scan(body, varying, constant, draw, before, loop, after, factors, finish, terms, totals, in_loop, [*halved])


class Stages:
    def __init__(self, body: Body, sizes: list[int], rules: Sequence[rewrite.Rule] = ()) -> None:
        """Merges the core's products, and applies `rules`. `sizes` are typical ones."""
        self.body, self._sizes = body, sizes
        self._can_batch: dict[Node, bool] = {}
        for rule in *MERGE_PRODUCTS, *rules:
            rewrite.rewrite(body.graph, [rule], self.ranks)
        self.ranks()

    def ranks(self) -> rewrite.Ranks:
        """Sorts the nodes as the graph now stands."""
        body, nodes = self.body, list(self.body.graph.nodes)
        self.varying = descendants([*body.xs, *body.carries, *filter(is_random, nodes)])
        self.draws = [node for node in nodes if is_random(node) and not self.varying & set(node.all_input_nodes)]
        pinned = [node for node in nodes if node in self.varying and node not in self.draws and not self._batches(node)]
        self.late = descendants([*body.carries, *pinned])
        self.core = self.late & set(ancestors([*body.outputs()[1], *pinned]))
        self.core |= _items(self.core)
        ranks = dict.fromkeys(nodes, rewrite.CONSTANT) | dict.fromkeys(self.varying, rewrite.INPUT)
        return ranks | dict.fromkeys(self.core, rewrite.STATE)

    def _batches(self, node: Node) -> bool:
        if node not in self._can_batch:
            self._can_batch[node] = node.op == "placeholder" or batching.can_batch(node, self.varying, self._sizes)
        return self._can_batch[node]


def _defer_sums(body: Body, ranks: rewrite.Ranks) -> list[int]:
    """Where a step ends by adding to a product, both terms are carried, and the next step's first kernel adds them."""
    graph, halved = body.graph, []
    for i, carry in enumerate(list(body.carries)):
        terms = summands(body.outputs()[1][i])
        products = [term for term in terms if graphs.name(term) == "mm" and ranks.get(term) == rewrite.STATE]
        if len(terms) == 1 or len(products) != 1 or len(set(terms)) < len(terms):
            continue
        with graph.inserting_after(body.carries[-1]):
            body.carries.append(other := graph.placeholder(f"{carry.name}_rest"))
        other.meta, other.target = dict(carry.meta), other.name
        with graph.inserting_before(graph.output_node()):
            whole = sum_of([carry, other], spec(carry))
            carry.replace_all_uses_with(whole, lambda user, whole=whole: user is not whole)  # type: ignore[misc]
            rest = sum_of([whole if x is carry else x for x in terms if x not in products], spec(carry))
        ys, following, *others = body.outputs()
        graph.output_node().args = ([ys, [*following[:i], *products, *following[i + 1 :], rest], *others],)
        graphs.tidy(graph)
        halved.append(i)
    return halved


def _items(nodes: Collection[Node]) -> set[Node]:
    """Only tensors pass from part to part, so a tuple is taken apart where it is made."""
    return {item for node in nodes if graphs.is_tuple(node) for item in node.users if is_tensor(item)}


def _fuses(node: Node) -> bool:
    return graphs.is_pointwise(node) or is_free(node) or graphs.name(node) == "_to_copy"


def cheap_tail(nodes: Collection[Node], is_cheap: Callable[[Node], bool]) -> set[Node]:
    """The elementwise nodes that no other kind among `nodes` needs. They are cheaper to compute than to store."""
    tail: set[Node] = set()
    for node in sorted(nodes, reverse=True):
        if is_cheap(node) and all(u in tail or u not in nodes for u in node.users):
            tail.add(node)
    return tail
