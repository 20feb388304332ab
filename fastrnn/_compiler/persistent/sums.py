"""Builds reductions, and rewrites them so that one need not wait for another, as those of a written-out norm would."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from ...ops._rnn.generated.core import Reduction, Value, apply, depths
from ..passes.graphs import aten, emit, name, spec
from ..passes.rewrite import Ranks
from .rules import options

_DEEPEST = 8  # Operations that a sum is taken through


def reduce(kind: Any, terms: Sequence[Value], units: Sequence[int], count: int, is_wide: bool) -> Sequence[Value]:
    """Terms with no `units` are combined where they are. `count` is of all the elements."""
    spaces = {n: [x for x, own in zip(terms, units, strict=True) if own == n] for n in units}
    if kind == "moments" and len(spaces) == 1 and 0 not in spaces:
        stage = Reduction(kind, list(terms), units[0], is_wide)
        return [stage.result(0), stage.result(1)]
    if kind == "moments":
        mean = reduce("sum", terms, units, count, is_wide)[0] * (1 / count)
        distances = [term - mean for term in terms]
        return [mean, *reduce("sum", [x * x for x in distances], units, count, is_wide)]
    results = spaces.pop(0, [])
    for n, own in spaces.items():
        plain = Reduction(kind, own, n, is_wide).result()
        results.append(_sum(own, n, _DEEPEST) if kind == "sum" and not is_wide else plain)
    return [functools.reduce(functools.partial(apply, "add" if kind == "sum" else "maximum"), results)]


def _sum(terms: Sequence[Value], units: int, levels: int) -> Value:
    """Σ(a + s·b) is Σa + s·Σb, where that saves waiting for s."""
    plain, op = Reduction("sum", list(terms), units).result(), terms[0].op
    if not levels or not all(x.op == op and x.units and all(a.dtype.is_floating_point for a in x.args) for x in terms):
        return plain
    columns = list(zip(*(term.args for term in terms), strict=True))
    is_shared = [not column[0].units and all(_is_same(x, column[0]) for x in column) for column in columns]
    is_linear = op in ("add", "sub", "neg", "cast") and all(x.units for column in columns for x in column)
    if not (is_linear or (op == "mul" and any(is_shared)) or (op == "div" and is_shared[1])):
        return plain
    args = [xs[0] if flag else _sum(xs, units, levels - 1) for xs, flag in zip(columns, is_shared, strict=True)]
    return min(plain, apply(op, *args, dtype=plain.dtype), key=lambda value: depths([value])[value])


def _is_same(a: Value, b: Value) -> bool:
    if a is b or (a.op, a.dtype, a.units, a.detail) != (b.op, b.dtype, b.units, b.detail) or a.op == "carry":
        return a is b
    return all(_is_same(*pair) for pair in zip(a.args, b.args, strict=True))


def name_variance(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """The mean of (x − mean(x))² is var(x)."""
    square: Any = node.args[0] if node.target is aten.mean.dim else None
    if name(square) not in ("pow", "mul") or square.args[1] != (2 if name(square) == "pow" else square.args[0]):
        return None
    distance = square.args[0]
    if name(distance) != "sub" or distance.kwargs or getattr(distance.args[1], "target", None) is not aten.mean.dim:
        return None
    x, mean = distance.args
    if mean.args[0] is not x or len({spec(each).dtype for each in (x, mean, node)}) > 1 or spec(x).dtype.is_complex:
        return None
    inner, outer, rank = options(mean), options(node), max(1, len(spec(x).shape))
    axes = [{axis % rank for axis in given["dim"] or ()} for given in (inner, outer)]
    if not inner["keepdim"] or not axes[0] or axes[0] != axes[1]:
        return None
    arguments = {"correction": 0, "keepdim": outer["keepdim"]}
    return {node: emit(node.graph, spec(node), aten.var.correction, x, sorted(axes[0]), **arguments)}
