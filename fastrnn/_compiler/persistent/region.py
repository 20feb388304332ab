"""Chooses what the kernel does besides the core: whatever is cheaper to compute there than to pass through memory."""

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


def region(stages: Stages, is_widened: bool) -> Region:
    """Widened, it takes in the elementwise work that comes just before and just after the core."""
    body, varying, late = stages.body, stages.varying, stages.late
    core = stages.core | set(body.carries)
    for node in body.graph.nodes:
        if node in core:
            _check(node, varying)
        elif is_widened and node in late and (is_move(node) or rules.is_elementwise(node)):
            inputs = list(filter(is_tensor, node.all_input_nodes))
            # Joining what has been stored already would only copy it twice.
            if all(x in core or (x not in late and not is_move(node)) for x in inputs):
                core.add(node)

    def is_cheap(node: Node) -> bool:
        if not is_tensor(node):
            return is_free(node)
        is_plain = _is_view(node) or rules.filling(node) is not None or (is_widened and rules.is_elementwise(node))
        return is_plain and spec(node).dtype in TYPES

    needed = graphs.ancestors([*body.outputs()[1], *core])
    weights = {x for node in core if node.target in PRODUCTS for x in node.all_input_nodes if x not in varying}
    inline = core | cheap_tail({node for node in needed if node in varying and node not in late}, is_cheap)
    inline |= {node for node in needed if node not in varying and node not in weights and is_cheap(node)}
    ys = set(body.outputs()[0]) & core
    repeated = {node for node in body.graph.nodes if node not in ys and (is_free(node) or name(node) == "clone")}
    return Region(core, inline, repeated, takes_sums=True)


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
