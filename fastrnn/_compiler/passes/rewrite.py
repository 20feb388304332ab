"""Applies rules, each of which puts an equal expression in place of some nodes, until none applies."""

import itertools
from collections.abc import Callable, Sequence

from torch.fx import Graph, Node

from . import graphs

# How late a node's value is known.
CONSTANT, INPUT, STATE, GRADIENT = range(4)
Ranks = dict[Node, int]
Rule = Callable[[Node, Ranks], dict[Node, Node] | None]


def rewrite(graph: Graph, rules: Sequence[Rule], rank: Callable[[], Ranks]) -> None:
    is_changed = True
    while is_changed:
        _share_equal_nodes(graph)
        is_changed, ranks = False, rank()
        for node, rule in itertools.product(graph.nodes, rules):
            # A rule may read the ranks of a node's neighbours, so those of new nodes wait for the next round.
            if node.users and all(
                near in ranks for near in (*node.all_input_nodes, *node.users) if near.op != "output"
            ):
                with graph.inserting_before(node):
                    replacements = rule(node, ranks) or {}
                for old, new in replacements.items():
                    if new not in ranks:  # It takes over the cell's own name and line.
                        new.meta["frames"] = old.meta.get("frames", ())
                        new.meta["name"] = old.meta.get("name", old.name)
                    old.replace_all_uses_with(new)
                    is_changed = True
        graphs.tidy(graph)


def ranked(graph: Graph, given: Ranks) -> Ranks:
    ranks: Ranks = {}
    for node in graph.nodes:
        inherited = [ranks[source] for source in node.all_input_nodes]
        ranks[node] = max([given.get(node, CONSTANT), INPUT * graphs.is_random(node), *inherited])
    return ranks


def _share_equal_nodes(graph: Graph) -> None:
    first: dict[object, Node] = {}
    for node in graph.nodes:
        if node.op == "call_function" and not graphs.is_random(node):
            equal = first.setdefault(graphs.signature(node, id), node)
            if equal is not node:
                node.replace_all_uses_with(equal)
    graphs.tidy(graph)
