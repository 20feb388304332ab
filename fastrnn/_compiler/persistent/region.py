"""Chooses what the kernel does besides the core: whatever is cheaper to compute there than to pass through memory."""

import enum
import operator
from typing import Any

from torch.fx import Node

from ...ops._rnn.generated.operations import TYPES
from ..passes import graphs
from ..passes.graphs import is_free, is_tensor, name, spec
from ..passes.split import Region, Stages, cheap_tail
from ..refusal import Refusal
from . import rules
from .elements import PRODUCTS, is_move


class Reach(enum.IntEnum):
    CORE = 0
    ELEMENTWISE = 1  # With the elementwise work that comes just before and just after it
    SUMS = 2  # With later reductions too, which can share the core's messages


def reaches(stages: Stages) -> list[Reach]:
    """Those worth a try, widest first."""
    has_sums = any(map(_is_within_sequence, stages.core)) and any(map(_is_within_sequence, stages.late - stages.core))
    return [Reach.SUMS] * has_sums + [Reach.ELEMENTWISE, Reach.CORE]


def region(stages: Stages, reach: Reach) -> Region:
    body, varying, late = stages.body, stages.varying, stages.late
    core = stages.core | set(body.carries)
    for node in body.graph.nodes:
        if node in core:
            _check(node, varying)
        elif node in late and _follows(node, core, late, reach):
            core.add(node)

    def is_cheap(node: Node) -> bool:
        if not is_tensor(node):
            return is_free(node)
        is_plain = _is_view(node) or rules.filling(node) is not None or (bool(reach) and rules.is_elementwise(node))
        return is_plain and spec(node).dtype in TYPES

    early = (set(graphs.ancestors([*body.outputs()[1], *core])) & varying) - late
    weights = {x for node in core if node.target in PRODUCTS for x in node.all_input_nodes if x not in varying}
    inline = core | cheap_tail(early, is_cheap)
    inline |= {node for node in body.graph.nodes if node not in varying and node not in weights and is_cheap(node)}
    # What needs no state, such as the other factor of a weight's gradient, is stored from there too.
    shapes = {spec(node).shape for node in body.carries} if reach else set()
    for node in body.graph.nodes:
        is_open = node in varying and node not in late and (node not in early or node in inline) and is_cheap(node)
        if is_open and all(x in inline or x in body.xs or x not in varying for x in node.all_input_nodes):
            if is_free(node) or spec(node).shape in shapes:
                inline.add(node)
            if not is_free(node) and spec(node).shape in shapes:
                core.add(node)
    ys = set(body.outputs()[0]) & core
    repeated = {node for node in body.graph.nodes if node not in ys and (is_free(node) or name(node) == "clone")}
    return Region(core, inline, repeated, takes_sums=True)


def _follows(node: Node, core: set[Node], late: set[Node], reach: Reach) -> bool:
    inputs = [x for x in node.all_input_nodes if not is_free(x) or is_tensor(x)]
    if is_move(node) or node.target is operator.getitem:
        # Joining what has been stored already would only copy it twice.
        return bool(reach) and all(x in core for x in inputs)
    is_known = rules.is_elementwise(node) or (reach == Reach.SUMS and _is_within_sequence(node))
    return bool(reach) and is_known and all(x in core or x not in late for x in inputs)


def _is_within_sequence(node: Node) -> bool:
    if not rules.is_reduction(node):
        return False
    axes, rank = rules.options(node).get("dim"), len(spec(node.all_input_nodes[0]).shape)
    return bool(axes and rank) and all(axis % rank for axis in axes or ())


def _is_view(node: Node) -> bool:
    return is_move(node) and (is_free(node) or name(node) == "clone")


def _check(node: Node, varying: set[Node]) -> None:
    reason = None
    if unknown := [x for x in (node, *node.all_input_nodes) if is_tensor(x) and spec(x).dtype not in TYPES]:
        raise Refusal(str(spec(unknown[0]).dtype).removeprefix("torch."))
    if node.target in PRODUCTS:
        if all(x in varying for x in node.all_input_nodes):
            reason = "both factors of a product in the loop change from step to step"
        elif not spec(node).dtype.is_floating_point:
            reason = "a product in the loop is of integers"
    elif node.op != "placeholder" and node.target is not operator.getitem:
        known: Any = is_move, rules.is_elementwise, rules.is_reduction
        reason = None if any(is_known(node) for is_known in known) else f"the kernels have no rule for {name(node)}"
    if reason:
        raise Refusal(reason, node.meta.get("frames", ()))
