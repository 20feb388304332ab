"""The scans that a step needs: forward, and backward for whichever gradients are given and wanted."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from torch.fx import Node

from . import internals
from .passes import batching, graphs, rewrite
from .passes.graphs import ancestors, is_free, spec
from .passes.lower import Decompositions, Joint, lower
from .passes.nodes import zeros_like
from .passes.products import SPLIT_PRODUCTS
from .passes.simplify import SIMPLIFY
from .passes.split import Body, split
from .passes.step import Step
from .refusal import Refusal
from .runner import LATE_CHECKS, Runner, can_fuse
from .stepped.blocks import Stepped

# What we keep for backward may be this share of what the plain loop keeps. The rest is room to work in.
KEPT_SHARE = 0.8
ROOMY_DEVICES = ("cpu",)  # There it may be all of it: a product costs far more than the memory for its result.
_MOVES = "_to_copy", "add", "cat", "clone", "neg", "select_backward", "slice_backward", "sum", "where"
_Made = TypeVar("_Made")


class Backward(NamedTuple):
    """The scan takes the constants; as xs, x, the kept values at `kept` and the ys' gradients; and the carries'."""

    scan: Runner
    kept: list[int]
    ys: list[int]  # Places among the results
    carries: list[int]  # Places among the carries
    gradients: list[int]  # The place among the inputs of each of the scan's results
    is_exact: bool  # Whether zeros may stand for the gradients that a carry lacks at some steps


class Program:
    """For the stepped back end."""

    DECOMPOSED: Decompositions | None = None
    RULES: Sequence[rewrite.Rule] = ()
    PRODUCTS = "mm", "bmm", "convolution"

    def __init__(self, step: Step) -> None:
        self.step, self.sizes = step, [internals.hint(size) for size in step.sizes]
        self._numbers: dict[object, int] = {}
        self._joint, self._numbered = self._prepare(lower(step, None, self.DECOMPOSED))
        self.reach, self.draw_count = self._joint.reach, len(self._joint.outputs()[1])
        self._plain_bytes = self._bytes(self._kept_by_autograd())
        self._kept = self._choose_kept() if any(self.reach) else []
        self.forward, self.backward = self._once(self._forward), self._once(self._backward)
        self.requiring, self.reached = functools.lru_cache(self._requiring), functools.lru_cache(self._reached)
        # Whatever would be refused is refused now, while the plain loop can still take over.
        flags = tuple(x.requires_grad and step.has_gradients for x in step.inputs)
        # The trace gives every state a gradient, where a first state seldom has one.
        own, first = step.counts[0] - len(step.passed_on), sum(step.counts[:2])
        usual = tuple(flag and (i < own or step.counts[0] <= i < first) for i, flag in enumerate(flags))
        self.is_ready = False
        self.usual = self.scans(usual if any(self.differentiable(usual)[0]) else flags)
        self.is_ready = True

    def scans(self, flags: Sequence[bool]) -> dict[str, Runner]:
        """Those of a call whose inputs require gradients as `flags` say, if the loss depends on ys."""
        results = [i for i, flag in enumerate(self.differentiable(flags)[0]) if flag]
        if not results:
            return {"forward": self.forward(False)}
        given = [i for i in results if i < self.step.y_count] or results
        return {"forward": self.forward(True), "backward": self.backward(tuple(given), tuple(flags)).scan}

    def differentiable(self, flags: Sequence[bool]) -> tuple[list[bool], set[int]]:
        """Given which inputs require a gradient: which results do, and which inputs do at some step."""
        first = len(flags) - self.step.counts[2] - self.step.y_count
        inputs = {i for i, flag in enumerate(flags) if flag}
        while True:
            results = [bool(reach & inputs) for reach in self.reach]
            carried = {first + i for i in range(self.step.y_count, len(results)) if results[i]}
            if carried <= inputs:
                return results, inputs
            inputs |= carried

    def _requiring(self, flags: tuple[bool, ...], length: int) -> list[bool]:
        """Which results of the loop require a gradient after so many steps, if these inputs do."""
        first, y_count = sum(self.step.counts[:2]), self.step.y_count
        inputs, ys = list(flags), [False] * y_count
        for _ in range(length):
            results = [any(inputs[i] for i in reach) for reach in self.reach]
            ys = [a or b for a, b in zip(ys, results, strict=False)]
            if inputs[first:] == results[y_count:]:
                break
            inputs[first:] = results[y_count:]
        return ys + inputs[first:]

    def _reached(self, given: tuple[int, ...], length: int) -> set[int]:
        """The inputs that the loop would give a gradient, and not None, if these results have one."""
        first, found = sum(self.step.counts[:2]), set[int]()
        live = frozenset(given)
        for _ in range(length):
            inputs = set().union(*(self.reach[i] for i in live))
            found |= {i for i in inputs if i < first}
            if live == (live := self._live_before(live)):
                break
        return found | inputs

    def _live_before(self, live: frozenset[int]) -> frozenset[int]:
        """The results that have a gradient, one step earlier than these."""
        first, y_count = sum(self.step.counts[:2]), self.step.y_count
        carries = {i - first + y_count for j in live for i in self.reach[j] if i >= first}
        return frozenset({i for i in live if i < y_count} | carries)

    def _forward(self, keeps: bool) -> Runner:
        """Its ys are the step's, and then what is kept, draws first."""
        results, _, checks, _ = self._joint.outputs()
        ys, carries = results[: self.step.y_count], results[self.step.y_count :]
        kept = [self._numbered[number] for number in self._kept] if keeps else []
        # A check of each step's values is made on all of them, after the last.
        _, xs, given = self.step.parts(self._joint.inputs())
        varying = graphs.descendants([*xs, *given, *self._joint.outputs()[1]])
        late = [node for node in checks if node in varying]
        if unknown := [graphs.name(node) for node in late if graphs.name(node) not in LATE_CHECKS]:
            raise Refusal(f"at each step, {unknown[0]} checks the values")
        checked, early = [node.all_input_nodes[0] for node in late], [node for node in checks if node not in late]
        outputs: Sequence[Sequence[Node]] = [*ys, *kept, *checked], carries, [], early
        room = self._plain_bytes - self._bytes(kept) if keeps else self._bytes(ys)
        return self._scan(self._joint, self.step.parts(self._joint.inputs()), outputs, room, self.step.reverse, late)

    def _backward(self, given: tuple[int, ...], flags: tuple[bool, ...], is_one_step: bool = False) -> Backward:
        """`given` are the results that have a gradient, and `flags` say which inputs want one."""
        y_count, (constant_count, x_count, _) = self.step.y_count, self.step.counts
        first = constant_count + x_count
        differentiable, inputs = self.differentiable(flags)
        phases = [frozenset(given)]
        while (earlier := self._live_before(phases[-1])) not in phases and len(phases) < (
            2 if is_one_step else math.inf
        ):
            phases.append(earlier)
        ys = [i for i in given if i < y_count and differentiable[i]]
        carries = sorted(
            {i - y_count for phase in phases for i in phase if i >= y_count and i - y_count + first in inputs}
        )
        live = {*ys, *(y_count + i for i in carries if self.reach[y_count + i])}
        live &= set(given) if is_one_step else live
        # Autograd alone knows what it would skip for a result that has no gradient.
        is_whole = live == {i for i in self._joint.live if self.reach[i]}
        joint, numbered = self._joint, self._numbered
        if not is_whole:
            joint, numbered = self._prepare(lower(self.step, sorted(live), self.DECOMPOSED))

        graph, tangents, nodes, gradients = joint.graph, joint.tangents(), joint.inputs(), joint.outputs()[3]
        with graph.inserting_before(graph.output_node()):
            # Nothing reads the gradient of a carry that is not live.
            carried = [tangents.get(y_count + i) or zeros_like(nodes[first + i]) for i in carries]
            following = [gradients[first + i] or zeros_like(nodes[first + i]) for i in carries]
        wanted = [i for i in range(first) if flags[i] and gradients[i] is not None]
        of_xs, of_constants = [i for i in wanted if i >= constant_count], [i for i in wanted if i < constant_count]
        outputs: Sequence[Sequence[Node]]
        outputs = [gradients[i] for i in of_xs], following, [gradients[i] for i in of_constants], []
        stored = {numbered[number]: place for place, number in enumerate(self._kept) if number in numbered}
        needed = set(ancestors([node for part in outputs for node in part], stored))
        kept = [node for node in stored if node in needed]
        constants, xs, _ = self.step.parts(nodes)
        room = self._plain_bytes - self._bytes([*stored, *outputs[0]])
        inputs_of_scan = constants, [*xs, *kept, *(tangents[i] for i in ys)], carried
        scan = self._scan(joint, inputs_of_scan, outputs, room, not self.step.reverse)
        places = [*of_xs, *(first + i for i in carries), *of_constants]
        missing = [[tangents[i] for i in live - phase] for phase in phases]
        is_exact = is_one_step or all(_stays_zero(zeros, tangents.values(), needed) for zeros in missing)
        return Backward(scan, [stored[node] for node in kept], ys, carries, places, is_exact)

    def _scan(
        self,
        joint: Joint,
        inputs: Sequence[Sequence[Node]],
        outputs: Sequence[Sequence[Node]],
        room: int,
        reverse: bool,
        checks: Sequence[Node] = (),
    ) -> Runner:
        body = functools.partial(Body.between, inputs, outputs, graphs.size_nodes(joint.graph))
        return internals.in_new_thread(lambda: self._runner(body, room, reverse, checks))

    def _runner(self, body: Callable[[], Body], room: int, reverse: bool, checks: Sequence[Node]) -> Runner:
        device = self.step.device
        return Stepped(split(body(), device, self.sizes, can_fuse(device)), device, self.sizes, room, reverse, checks)

    def _prepare(self, joint: Joint) -> tuple[Joint, dict[int, Node]]:
        """Rewrites the graph, and numbers its nodes so that a value has the same number in every trace of the step."""
        _, xs, carries = self.step.parts(joint.inputs())
        given = dict.fromkeys(xs, rewrite.INPUT) | dict.fromkeys(carries, rewrite.STATE)
        given |= dict.fromkeys(joint.tangents().values(), rewrite.GRADIENT)
        for rules in SIMPLIFY, [*SPLIT_PRODUCTS, *self.RULES]:
            rewrite.rewrite(joint.graph, rules, lambda: rewrite.ranked(joint.graph, given))
        results, draws, _, _ = joint.outputs()
        leaves = [*graphs.size_nodes(joint.graph), *joint.inputs(), *draws]
        numbers = {node: self._numbers.setdefault(place, len(self._numbers)) for place, node in enumerate(leaves)}
        for node in ancestors(results, numbers):
            if node not in numbers:
                numbers[node] = self._numbers.setdefault(graphs.signature(node, numbers.get), len(self._numbers))
        return joint, {number: node for node, number in numbers.items()}

    def _kept_by_autograd(self) -> list[Node]:
        """Roughly what the plain loop holds for each step when backward starts."""
        results, draws, _, gradients = self._joint.outputs()
        forward = set(ancestors([*results, *draws]))
        backward = ancestors(filter(None, gradients), forward)
        _, xs, carries = self.step.parts(self._joint.inputs())
        varying = graphs.descendants([*xs, *carries, *draws]) - set(xs)
        kept = graphs.sources([node for node in backward if node in forward], is_free)
        following = dict(zip(carries, results[self.step.y_count :], strict=True))
        return list({following.get(node, node) for node in kept if node in varying and graphs.is_tensor(node)})

    def _choose_kept(self) -> list[int]:
        """The draws, the carries, and what is dear to compute. Backward computes the rest again."""
        results, draws, _, gradients = self._joint.outputs()
        _, xs, carries = self.step.parts(self._joint.inputs())
        forward = set(ancestors(results, draws)) & graphs.descendants([*xs, *carries, *draws])

        def used(more: list[Node]) -> list[Node]:
            kept = dict.fromkeys([*draws, *carries, *more])
            needed = set(ancestors(filter(None, gradients), kept))
            return [node for node in kept if node in needed or node in draws]

        room = KEPT_SHARE * self._plain_bytes - self._bytes(x for x in self.step.parts(gradients)[1] if x is not None)
        if self.step.device.type in ROOMY_DEVICES:
            room = self._plain_bytes
        numbers = {node: number for number, node in self._numbered.items()}
        return [numbers[node] for node in self._worth_keeping(sorted(forward), room, used)]

    def _worth_keeping(self, forward: list[Node], room: float, used: Callable[[list[Node]], list[Node]]) -> list[Node]:
        """The products that there is room for. `used` adds the draws and the carries, and drops what is not needed."""
        kept = used([])
        for node in reversed(forward):
            if graphs.name(node) in self.PRODUCTS and self._bytes(more := used([*kept, sum_with(node)])) <= room:
                kept = more
        return kept

    def _bytes(self, nodes: Iterable[Node]) -> int:
        return sum(spec(node).bytes(self.sizes) for node in nodes)

    @staticmethod
    def _once(make: Callable[..., _Made]) -> Callable[..., _Made]:
        """One thread at a time, since making a scan adds to the graph that all of them come from."""

        def locked(*args: Any) -> _Made:
            with internals.compiling():
                return make(*args)

        return functools.cache(locked)


def _stays_zero(zeros: list[Node], tangents: Iterable[Node], needed: Collection[Node]) -> bool:
    """Autograd skips a node with no gradient. Given zeros, a derivative that is infinite there would give NaN."""
    alone = graphs.descendants(zeros) - graphs.descendants(set(tangents) - set(zeros))
    nodes = [node for node in alone - set(zeros) if node in needed]
    return all((is_free(node) or graphs.name(node) in _MOVES) and batching.is_linear(node, alone) for node in nodes)


def sum_with(product: Node) -> Node:
    """The gates' input, which stands for all the products and biases that it sums."""
    while len(product.users) == 1 and graphs.name(user := next(iter(product.users))) == "add":
        if spec(user) != spec(product):
            break
        product = user
    return product
