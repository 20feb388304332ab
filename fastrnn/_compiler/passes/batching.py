"""An operation on one step, made to take many: each input that varies, and the result, gain a leading axis for time."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from ...ops._runtime import private
from .. import internals
from . import graphs
from .graphs import aten, name, spec

Multiply = Callable[[Tensor, Tensor], Tensor]
_EQUATIONS = {aten.mm.default: ("ik", "kj", "ij"), aten.bmm.default: ("bik", "bkj", "bij")}
# The arguments that these take with any number of leading axes.
_BY_ROWS = {"native_layer_norm": (0,), "native_layer_norm_backward": (0, 1, 3, 4)}
# The arguments whose batch these sum over for their weights' gradients, and whether it is one axis.
_SUMMING = {
    "native_layer_norm_backward": ((0, 1, 3, 4), False),
    "convolution_backward": ((0, 1), True),
    "embedding_dense_backward": ((0, 1), False),
}
# These draw each element on its own, in their first argument's shape.
_DRAWN_LIKE = "dropout_mask", "rand_like", "randn_like", "bernoulli", "uniform", "normal_functional", "exponential"


def sum_over_time(x: Tensor) -> Tensor:
    """In a step's graph, this marks the sum of x over all steps."""
    return x.sum(0, dtype=torch.promote_types(x.dtype, torch.float32))


def batched(graph: Graph, varying: Collection[Node], multiply: Multiply) -> Graph:
    """`varying` are the inputs that have a time axis. The number of steps becomes the first input."""
    result, varying = Graph(), graphs.descendants(varying)
    copies: dict[Node, Node] = {}
    steps = result.placeholder("steps")
    for node in graph.nodes:
        copies[node] = copy = result.node_copy(node, copies.__getitem__)
        if node.target is sum_over_time:
            with result.inserting_before(copy):
                _total(copy, node.all_input_nodes[0], varying, copies, steps)
        elif graphs.is_random(node):
            copy.target, copy.args = _drawing(node), (steps, *copy.args)
        elif node.op == "call_function" and node in varying and node.target is not operator.getitem:
            copy.target = _over_time(node, varying, multiply)
    graphs.tidy(result)
    return result


def can_batch(node: Node, varying: Collection[Node], sizes: list[int]) -> bool:
    if node.target is operator.getitem or node.target in _EQUATIONS or _broadcasts(node, varying):
        return True
    if graphs.is_random(node) or not internals.has_batching_rule(node.target):
        return False

    def example(source: Node) -> Any:
        if not graphs.is_tensor(source):
            arguments: Any = torch.fx.map_arg(source.args, example)
            target: Any = source.target
            return (
                sizes[graphs.size_nodes(source.graph).index(source)]
                if source.op == "placeholder"
                else target(*arguments)
            )
        return torch.empty(
            [2] * (source in varying) + spec(source).sized(sizes), dtype=spec(source).dtype, device="meta"
        )

    arguments: Any = torch.fx.map_arg((node.args, node.kwargs), example)
    args, kwargs = private.tree_map_only(torch.device, lambda _: torch.device("meta"), arguments)
    try:  # A rule may refuse some arguments, such as a boolean index.
        _over_time(node, varying)(*args, **kwargs)
    except Exception:
        return False
    return True


def sums_by_itself(node: Node, varying: Collection[Node]) -> bool:
    """Whether its sum over time is one operation, which never holds the steps' terms."""
    if node.target in _EQUATIONS:
        return all(source in varying for source in node.all_input_nodes)
    if node.target is operator.getitem:
        return name(node.args[0]) in _SUMMING and bool(node.args[1])
    return name(node) == "embedding_dense_backward" and not node.args[4]  # Its scale_grad_by_freq counts in a step.


def _broadcasts(node: Node, varying: Collection[Node]) -> bool:
    """Whether the operation itself takes the time axis. A tensor with no axes has a weaker say in the dtype."""
    if not graphs.is_pointwise(node) and name(node) != "_to_copy":
        return False
    rank = len(spec(node).shape)
    return rank > 0 and all(len(spec(source).shape) == rank for source in node.all_input_nodes if source in varying)


def _over_time(node: Node, varying: Collection[Node], multiply: Multiply = torch.mm) -> Callable[..., Any]:
    target: Any = node.target
    places = tuple(i for i, argument in enumerate(node.args) if isinstance(argument, Node) and argument in varying)
    if _broadcasts(node, varying) or (places == _BY_ROWS.get(name(node)) and not _wants_weights(node)):
        return target
    if target in _EQUATIONS:
        a, b, result = _EQUATIONS[target]
        return _einsum(f"{'t' * (0 in places)}{a},{'t' * (1 in places)}{b}->t{result}", multiply)
    if target in _SHIFTED:
        return _SHIFTED[target]
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    axes = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Node) and leaf in varying]
    dtype = spec(node).dtype if graphs.is_tensor(node) else None

    def mapped(*args: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        results: list[Any] = []
        map_aggregate((args, kwargs), values.append)

        def one_step(*tensors: Tensor) -> Any:
            given = dict(zip(axes, tensors, strict=True))
            remaining = (given.get(i, value) for i, value in enumerate(values))
            step_args, step_kwargs = map_aggregate((args, kwargs), lambda _: next(remaining))
            results.append(target(*step_args, **step_kwargs))
            return results[0] if dtype else tuple(result for result in results[0] if result is not None)

        found = torch.vmap(one_step)(*(values[i] for i in axes))
        if dtype:
            return found.to(dtype)
        remaining = iter(found)
        return [None if result is None else next(remaining) for result in results[0]]

    return mapped


def _drawing(node: Node) -> Callable[..., Tensor]:
    target: Any = node.target
    kind, others = name(node), [x for x in node.all_input_nodes[1:] if graphs.is_tensor(x)]

    def draw(steps: int, first: Any, *args: Any, **kwargs: Any) -> Any:
        if kind in ("rand", "randn"):
            return target([steps, *first], *args, **kwargs)
        if kind in _DRAWN_LIKE and not others:
            return target(first.expand(steps, *first.shape), *args, **kwargs)
        return torch.stack([target(first, *args, **kwargs) for _ in range(steps)])

    return draw


def _slice(x: Tensor, axis: int = 0, *bounds: Any) -> Any:
    return aten.slice.Tensor(x, axis + (axis >= 0), *bounds)


def _t(x: Tensor) -> Tensor:
    return x.transpose(1, 2) if x.ndim == 3 else x


# The commonest views, without vmap's host time
_SHIFTED: dict[Any, Callable[..., Any]] = {aten.slice.Tensor: _slice, aten.t.default: _t}


def _wants_weights(node: Node) -> bool:
    return name(node).endswith("_backward") and node.args[-1] != [True, False, False]


def over_all_steps(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices whose product is the sum of a[t] @ b[t]."""
    return a.transpose(1, 2).flatten(0, 1).t(), b.flatten(0, 1)


def _einsum(equation: str, multiply: Multiply = torch.mm) -> Multiply:
    def product(a: Tensor, b: Tensor) -> Tensor:
        if equation == "tik,kj->tij":
            return multiply(a.flatten(0, 1), b).unflatten(0, a.shape[:2])
        if equation == "tik,tkj->ij":
            return torch.mm(*over_all_steps(a, b))
        return torch.einsum(equation, a, b)

    return product


def _total(copy: Node, term: Node, varying: Collection[Node], copies: dict[Node, Node], steps: Node) -> None:
    if term not in varying:
        copy.target, copy.args = torch.mul, (copies[term], steps)
    elif term.op == "placeholder" or not sums_by_itself(term, varying):
        return
    elif term.target in _EQUATIONS:
        a, b, result = _EQUATIONS[term.target]
        copy.target, copy.args = _einsum(f"t{a},t{b}->{result}"), copies[term].args
    else:
        source: Any = term.args[0] if term.target is operator.getitem else term
        flags = [isinstance(argument, Node) and argument in varying for argument in source.args]
        index = term.args[1] if source is not term else None
        copy.target, copy.args = _over_all_rows(source.target, flags, index), (steps, *copies[source].args)


def _over_all_rows(target: Any, varies: list[bool], index: Any) -> Callable[..., Tensor]:
    places, is_flat = _SUMMING[target.overloadpacket.__name__]

    def summed(steps: int, *args: Any) -> Tensor:
        arguments = [
            x[0] if varies[i] and i not in places else x for i, x in enumerate(args)
        ]  # Only its shape is read.
        for i in places:
            x = (args[i] if varies[i] else args[i].expand(steps, *args[i].shape)).contiguous()
            arguments[i] = x.flatten(0, 1) if is_flat else x
        result: Any = target(*arguments)
        return result if index is None else result[index]

    return summed


def is_linear(node: Node, varying: Collection[Node]) -> bool:
    """Whether its sum over time is the same operation on the sums of its inputs that vary."""
    if node.target is operator.getitem:
        return is_linear(node.all_input_nodes[0], varying)
    inputs = [source for source in node.all_input_nodes if source in varying]
    if not all(graphs.is_tensor(x) and (spec(x).dtype.is_floating_point or spec(x).dtype.is_complex) for x in inputs):
        return False
    if graphs.is_tensor(node) and not (spec(node).dtype.is_floating_point or spec(node).dtype.is_complex):
        return False
    bound = internals.bound_arguments(node)
    places = {
        i
        for i, (_, value) in enumerate(bound)
        if set(inputs) & {x for x in private.tree_leaves(value) if isinstance(x, Node)}
    }
    if name(node) in ("mul", "mm", "bmm"):
        return len(places) == 1
    if name(node) in _ADDITIVE:
        terms = private.tree_leaves([bound[i][1] for i in _ADDITIVE[name(node)]])
        return places <= set(_ADDITIVE[name(node)]) and all(x in inputs or _is_zero(x) for x in terms)
    is_derivative = "_backward" in name(node) and bound[0][0].name.startswith("grad")
    is_view = graphs.is_free(node) and node.target is not aten.view.dtype
    return places == {0} and (is_view or is_derivative or name(node) in _LINEAR or node.target is aten.div.Tensor)


_LINEAR = {"_to_copy", "clone", "diag_embed", "flip", "index_select", "mean", "neg", "sum", "tril", "triu"}
_ADDITIVE = {
    "add": (0, 1),
    "sub": (0, 1),
    "cat": (0,),
    "stack": (0,),
    "where": (1, 2),
    "masked_fill": (0, 2),
    "constant_pad_nd": (0, 2),
    "slice_scatter": (0, 1),
    "select_scatter": (0, 1),
}


def _is_zero(x: Any) -> bool:
    if not isinstance(x, Node):
        return bool(x == 0)
    return name(x) in ("zeros", "zeros_like", "new_zeros") or (name(x) == "scalar_tensor" and _is_zero(x.args[0]))
