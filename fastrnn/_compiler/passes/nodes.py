"""Reads and builds the nodes that rules deal in."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Graph, Node

from .. import internals
from . import graphs
from .graphs import Spec, aten, emit, spec


def arguments_of(node: Node) -> list[Any]:
    return [value for _, value in internals.bound_arguments(node)]


def sliced(x: Node, axis: int, start: int, stop: int) -> Node:
    return emit(x.graph, spec(x).resized(axis, stop - start), aten.slice.Tensor, x, axis, start, stop)


def cat(xs: Sequence[Node], axis: int) -> Node:
    if len(xs) == 1:
        return xs[0]
    return emit(xs[0].graph, spec(xs[0]).resized(axis, sum(widths(xs, axis))), aten.cat.default, list(xs), axis)


def transposed(x: Node) -> Node:
    return emit(x.graph, spec(x)._replace(shape=spec(x).shape[::-1]), aten.t.default, x)


def mm(a: Node, b: Node) -> Node:
    return emit(a.graph, spec(a).resized(1, spec(b).shape[1]), aten.mm.default, a, b)


def sum_of(terms: Sequence[Node], result: Spec) -> Node:
    total = terms[0]
    for term in terms[1:]:
        total = emit(term.graph, result, aten.add.Tensor, total, term)
    return total


def empty(graph: Graph, like: Spec) -> Node:
    shape = graphs.shape_of(graph, like)
    return emit(graph, like, aten.empty.memory_format, shape, dtype=like.dtype, device=like.device)


def zeros_like(like: Node) -> Node:
    return emit(like.graph, spec(like), aten.zeros_like.default, empty(like.graph, spec(like)))


def widths(xs: Iterable[Node], axis: int) -> list[int]:
    """Empty if one of them may change from call to call."""
    widths: list[Any] = [spec(x).shape[axis] for x in xs]
    return widths if all(isinstance(width, int) for width in widths) else []


def _is_sum(node: Node, with_biases: bool = False) -> bool:
    terms = node.all_input_nodes
    if node.target is not aten.add.Tensor or node.kwargs or len(terms) != 2 or not all(map(graphs.is_tensor, terms)):
        return False
    is_whole = [spec(term) == spec(node) for term in terms]
    return all(is_whole) or (with_biases and any(is_whole) and spec(terms[0]).dtype == spec(terms[1]).dtype)


def ends_sum(node: Node) -> bool:
    return _is_sum(node) and not (len(node.users) == 1 and _is_sum(next(iter(node.users))))


def summands(node: Node, with_biases: bool = False) -> list[Node]:
    """What it is the sum of, through additions that nothing else reads."""
    if not _is_sum(node, with_biases):
        return [node]
    terms = [
        summands(x, with_biases) if len(x.users) == 1 and spec(x) == spec(node) else [x] for x in node.all_input_nodes
    ]
    return list(itertools.chain(*terms))
