"""Rules that leave few spellings, and no dependence that is only apparent."""

import operator
from typing import Any

import torch
from torch.fx import Node

from .. import internals
from . import graphs
from .graphs import aten, emit, name, spec
from .nodes import arguments_of, empty, sliced, sum_of, widths
from .rewrite import Ranks, Rule


def drop_copy(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """Nothing is updated in place, and autograd has had its say."""
    is_copy = name(node) == "clone" and node.kwargs.get("memory_format") != torch.contiguous_format
    if is_copy or name(node) in ("alias", "detach", "lift_fresh", "lift_fresh_copy", "copy_strided"):
        return {node: arguments_of(node)[0]}
    if name(node) == name(node.args[0] if node.args else None) == "t":
        return {node: arguments_of(arguments_of(node)[0])[0]}
    return None


def forget_strides(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A value may lie differently in memory than it did in the trace."""
    if node.target is aten.view.default or name(node) in ("_unsafe_view", "_reshape_alias"):
        return {node: emit(node.graph, spec(node), aten.reshape.default, *node.args[:2])}
    is_void = graphs.is_tensor(node) and 0 in spec(node).shape and name(node) not in ("empty", "")
    if is_void or name(node) in ("empty_like", "new_empty", "new_empty_strided", "empty_strided"):
        return {node: empty(node.graph, spec(node))}
    if name(node) == "copy":
        result, x = spec(node), arguments_of(node)[1]
        x = emit(
            node.graph,
            result._replace(shape=spec(x).shape),
            internals.to_copy,
            x,
            dtype=result.dtype,
            device=result.device,
        )
        return {node: emit(node.graph, result, aten.expand.default, x, graphs.shape_of(node.graph, result))}
    return None


def forget_values(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """`zeros_like(h)` does not depend on h."""
    is_filling = name(node) in ("fill", "zero", "uniform", "normal_functional", "exponential", "random")
    if is_filling or name(node).endswith("_like") or name(node).startswith("new_") or node.target is aten.bernoulli.p:
        like, *rest = node.args
        if isinstance(like, Node) and name(like) != "empty":
            target: Any = node.target
            return {node: emit(node.graph, spec(node), target, empty(node.graph, spec(like)), *rest, **node.kwargs)}
    return None


def name_gate(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A piece of `chunk`, `split` or `unbind` is a slice."""
    if node.target is not operator.getitem or not graphs.is_tensor(node):
        return None
    pieces, index = node.args
    assert isinstance(pieces, Node) and isinstance(index, int)
    if name(pieces) == "unbind":
        x, axis = arguments_of(pieces)
        return {node: emit(node.graph, spec(node), aten.select.int, x, axis, index)}
    if name(pieces).removeprefix("unsafe_") in ("split", "split_with_sizes"):
        x, sizes, axis = arguments_of(pieces)
        earlier = sizes[:index] if isinstance(sizes, list) else [sizes] * index
        if all(isinstance(size, int) for size in earlier) and (width := widths([node], axis)):
            return {node: sliced(x, axis % len(spec(x).shape), sum(earlier), sum(earlier) + width[0])}
    return None


def separate_bias(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    product = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}.get(node.target)
    if product is None or arguments_of(node)[3:] != [1, 1]:
        return None
    bias, a, b = arguments_of(node)[:3]
    return {node: sum_of([emit(node.graph, spec(node), product, a, b), bias], spec(node))}


def separate_mask(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """Dropout's mask does not depend on its input, so it can be drawn ahead of the loop."""
    if name(node) != "native_dropout":
        return None
    graph, (x, p, is_training) = node.graph, arguments_of(node)
    like, dropped = empty(graph, spec(x)), 0.0 if is_training is False else p
    mask = emit(graph, spec(x)._replace(dtype=torch.bool), graphs.dropout_mask, like, dropped)
    kept = emit(graph, spec(x), aten.mul.Tensor, x, mask)
    results = emit(graph, spec(x), aten.mul.Tensor, kept, graphs.dropout_scale(p, is_training)), mask
    items: list[Any] = [user for user in node.users if user.target is operator.getitem]
    return {**{item: results[item.args[1]] for item in items}, node: mask}


def separate_gradients(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A norm's or a convolution's backward gives the state's gradient, which the loop waits for, and its weights'."""
    if name(node) not in ("native_layer_norm_backward", "native_group_norm_backward", "convolution_backward"):
        return None
    *arguments, wanted = arguments_of(node)
    if sum(wanted) == 1:
        return None
    replacements = {}
    for item in node.users:
        mask = [i == item.args[1] for i in range(3)]
        alone = node.graph.call_function(node.target, (*arguments, mask))  # type: ignore[arg-type]
        replacements[item] = emit(node.graph, spec(item), operator.getitem, alone, item.args[1])
    return replacements


SIMPLIFY: list[Rule] = [
    drop_copy,
    forget_strides,
    forget_values,
    name_gate,
    separate_bias,
    separate_mask,
    separate_gradients,
]
