"""Rules that each put an equal expression in place of some nodes, and the loop that applies them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from ..ops._runtime import private
from . import graphs
from .graphs import Spec, aten, emit, name, spec

# How late a node's value is known.
CONSTANT, INPUT, STATE, GRADIENT = range(4)
LARGEST_COPY = 16 << 20  # Bytes of a weight. A product with a larger one waits for memory, whatever its layout.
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


def _arguments(node: Node) -> list[Any]:
    return [value for _, value in private.bound_arguments(node)]


def _slice(x: Node, axis: int, start: int, stop: int) -> Node:
    return emit(x.graph, spec(x).resized(axis, stop - start), aten.slice.Tensor, x, axis, start, stop)


def _cat(xs: Sequence[Node], axis: int) -> Node:
    if len(xs) == 1:
        return xs[0]
    return emit(xs[0].graph, spec(xs[0]).resized(axis, sum(_widths(xs, axis))), aten.cat.default, list(xs), axis)


def _transposed(x: Node) -> Node:
    return emit(x.graph, spec(x)._replace(shape=spec(x).shape[::-1]), aten.t.default, x)


def _mm(a: Node, b: Node) -> Node:
    return emit(a.graph, spec(a).resized(1, spec(b).shape[1]), aten.mm.default, a, b)


def sum_of(terms: Sequence[Node], result: Spec) -> Node:
    total = terms[0]
    for term in terms[1:]:
        total = emit(term.graph, result, aten.add.Tensor, total, term)
    return total


def _empty(graph: Graph, like: Spec) -> Node:
    shape = graphs.shape_of(graph, like)
    return emit(graph, like, aten.empty.memory_format, shape, dtype=like.dtype, device=like.device)


def zeros(like: Node) -> Node:
    return emit(like.graph, spec(like), aten.zeros_like.default, _empty(like.graph, spec(like)))


def _widths(xs: Iterable[Node], axis: int) -> list[int]:
    """Empty if one of them may change from call to call."""
    widths: list[Any] = [spec(x).shape[axis] for x in xs]
    return widths if all(isinstance(width, int) for width in widths) else []


def _is_sum(node: Node, with_biases: bool = False) -> bool:
    terms = node.all_input_nodes
    if node.target is not aten.add.Tensor or node.kwargs or len(terms) != 2 or not all(map(graphs.is_tensor, terms)):
        return False
    is_whole = [spec(term) == spec(node) for term in terms]
    return all(is_whole) or (with_biases and any(is_whole) and spec(terms[0]).dtype == spec(terms[1]).dtype)


def _ends_sum(node: Node) -> bool:
    return _is_sum(node) and not (len(node.users) == 1 and _is_sum(next(iter(node.users))))


def summands(node: Node, with_biases: bool = False) -> list[Node]:
    """What it is the sum of, through additions that nothing else reads."""
    if not _is_sum(node, with_biases):
        return [node]
    terms = [
        summands(x, with_biases) if len(x.users) == 1 and spec(x) == spec(node) else [x] for x in node.all_input_nodes
    ]
    return list(itertools.chain(*terms))


def drop_copy(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """Nothing is updated in place, and autograd has had its say."""
    is_copy = name(node) == "clone" and node.kwargs.get("memory_format") != torch.contiguous_format
    if is_copy or name(node) in ("alias", "detach", "lift_fresh", "lift_fresh_copy"):
        return {node: _arguments(node)[0]}
    if name(node) == name(node.args[0] if node.args else None) == "t":
        return {node: _arguments(_arguments(node)[0])[0]}
    return None


def forget_strides(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A value may lie differently in memory than it did in the trace."""
    if node.target is aten.view.default or name(node) in ("_unsafe_view", "_reshape_alias"):
        return {node: emit(node.graph, spec(node), aten.reshape.default, *node.args[:2])}
    is_void = graphs.is_tensor(node) and 0 in spec(node).shape and name(node) not in ("empty", "")
    if is_void or name(node) in ("empty_like", "new_empty", "new_empty_strided", "empty_strided"):
        return {node: _empty(node.graph, spec(node))}
    if name(node) == "copy":
        result, x = spec(node), _arguments(node)[1]
        x = emit(
            node.graph,
            result._replace(shape=spec(x).shape),
            private.to_copy,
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
            return {node: emit(node.graph, spec(node), target, _empty(node.graph, spec(like)), *rest, **node.kwargs)}
    return None


def name_gate(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A piece of `chunk`, `split` or `unbind` is a slice."""
    if node.target is not operator.getitem or not graphs.is_tensor(node):
        return None
    pieces, index = node.args
    assert isinstance(pieces, Node) and isinstance(index, int)
    if name(pieces) == "unbind":
        x, axis = _arguments(pieces)
        return {node: emit(node.graph, spec(node), aten.select.int, x, axis, index)}
    if name(pieces).removeprefix("unsafe_") in ("split", "split_with_sizes"):
        x, sizes, axis = _arguments(pieces)
        earlier = sizes[:index] if isinstance(sizes, list) else [sizes] * index
        if all(isinstance(size, int) for size in earlier) and (width := _widths([node], axis)):
            return {node: _slice(x, axis % len(spec(x).shape), sum(earlier), sum(earlier) + width[0])}
    return None


def separate_bias(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    product = {aten.addmm.default: aten.mm.default, aten.baddbmm.default: aten.bmm.default}.get(node.target)
    if product is None or _arguments(node)[3:] != [1, 1]:
        return None
    bias, a, b = _arguments(node)[:3]
    return {node: sum_of([emit(node.graph, spec(node), product, a, b), bias], spec(node))}


def separate_mask(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """Dropout's mask does not depend on its input, so it can be drawn ahead of the loop."""
    if name(node) != "native_dropout":
        return None
    graph, (x, p, is_training) = node.graph, _arguments(node)
    like, dropped = _empty(graph, spec(x)), 0.0 if is_training is False else p
    mask = emit(graph, spec(x)._replace(dtype=torch.bool), graphs.dropout_mask, like, dropped)
    kept = emit(graph, spec(x), aten.mul.Tensor, x, mask)
    results = emit(graph, spec(x), aten.mul.Tensor, kept, graphs.dropout_scale(p, is_training)), mask
    items: list[Any] = [user for user in node.users if user.target is operator.getitem]
    return {**{item: results[item.args[1]] for item in items}, node: mask}


def separate_gradients(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """A norm's or a convolution's backward gives the state's gradient, which the loop waits for, and its weights'."""
    if name(node) not in ("native_layer_norm_backward", "native_group_norm_backward", "convolution_backward"):
        return None
    *arguments, wanted = _arguments(node)
    if sum(wanted) == 1:
        return None
    replacements = {}
    for item in node.users:
        mask = [i == item.args[1] for i in range(3)]
        alone = node.graph.call_function(node.target, (*arguments, mask))  # type: ignore[arg-type]
        replacements[item] = emit(node.graph, spec(item), operator.getitem, alone, item.args[1])
    return replacements


def split_product_of_cat(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """cat([x, h]) @ W is x @ W[:n] + h @ W[n:], of which the first need not wait for h."""
    if node.target is not aten.mm.default or ranks[node] == GRADIENT:
        return None
    joined, weight = _arguments(node)
    if name(joined) == "_to_copy" and set(joined.kwargs) == {"dtype"}:  # Autocast's
        joined = joined.args[0]
    if name(joined) != "cat" or ranks[weight] != CONSTANT:
        return None
    pieces, axis = _arguments(joined)
    if axis not in (1, -1) or any(len(spec(x).shape) != 2 or x not in ranks for x in pieces) or not _widths(pieces, 1):
        return None
    groups = [list(group) for _, group in itertools.groupby(pieces, lambda x: ranks[x] == STATE)]
    if len(groups) == 1:
        return None
    terms, start, dtype = [], 0, spec(node).dtype
    for group in groups:
        cast = [
            x
            if spec(x).dtype == dtype
            else emit(x.graph, spec(x)._replace(dtype=dtype), private.to_copy, x, dtype=dtype)
            for x in group
        ]
        stop = start + sum(_widths(group, 1))
        terms.append(_mm(_cat(cast, 1), _slice(weight, 0, start, stop)))
        start = stop
    return {node: sum_of(terms, spec(node))}


def split_slices_of_product(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """The backward of the rule above: (g @ W)[:, a:b] is g @ W[:, a:b], and the loop does not wait for x's share."""
    if node.target is not aten.mm.default or ranks[node] != GRADIENT or not _widths([node], 1):
        return None
    gradient, weight = _arguments(node)
    users = list(node.users)
    casts = users if [name(user) for user in users] == ["_to_copy"] and set(users[0].kwargs) <= _CAST else []
    pieces = list(casts[0].users) if casts else users
    if ranks[weight] != CONSTANT or not all(_is_columns(piece) for piece in pieces):
        return None
    replacements = {}
    for piece in pieces:
        start, stop, _ = slice(*_arguments(piece)[2:4]).indices(_widths([node], 1)[0])
        replacements[piece] = product = _mm(gradient, _slice(weight, 1, start, max(start, stop)))
        if casts:
            replacements[piece] = emit(node.graph, spec(piece), private.to_copy, product, **casts[0].kwargs)
    return replacements


_CAST = {"dtype", "layout", "device"}


def _is_columns(node: Node) -> bool:
    if name(node) != "slice":
        return False
    _, axis, *bounds, stride = _arguments(node)
    return axis in (1, -1) and stride == 1 and not any(isinstance(bound, Node) for bound in bounds)


def _is_core_product(node: Node, ranks: Ranks) -> bool:
    if node.target is not aten.mm.default or ranks.get(node) != STATE or not node.users:
        return False
    weight = _arguments(node)[1]
    return ranks.get(weight) == CONSTANT and all(isinstance(size, int) for size in spec(weight).shape)


def merge_products_of_operand(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """h @ A and h @ B are slices of h @ cat([A, B]): a Linear for each gate costs one launch."""
    if not _is_core_product(node, ranks):
        return None
    operand = _arguments(node)[0]
    products = [user for user in operand.users if _is_core_product(user, ranks)]
    if len(products) == 1:
        return None
    merged = _mm(operand, _cat([_arguments(product)[1] for product in products], 1))
    borders = itertools.pairwise(itertools.accumulate(_widths(products, 1), initial=0))
    return {product: _slice(merged, 1, *border) for product, border in zip(products, borders, strict=True)}


def merge_sum_of_products(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """The backward of the rule above: a @ A + b @ B is cat([a, b]) @ cat([A, B])."""
    terms = summands(node) if _ends_sum(node) else []
    products = [x for x in terms if _is_core_product(x, ranks) and len(x.users) == 1]
    if len(products) < 2:
        return None
    operands, weights = zip(*map(_arguments, products), strict=True)
    return {
        node: sum_of([_mm(_cat(operands, 1), _cat(weights, 0)), *(x for x in terms if x not in products)], spec(node))
    }


def add_biases_first(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """(x @ A + a) + (h @ B + b) is h @ B + (x @ A + (a + b)), which leaves one addition in the loop."""
    terms = summands(node, with_biases=True) if _ends_sum(node) else []
    biases = [x for x in terms if spec(x) != spec(node)]
    early = [x for x in terms if x not in biases and ranks.get(x) == INPUT]
    late = [x for x in terms if x not in biases and ranks.get(x) == STATE]
    if len(biases) < 2 or not early or len(biases + early + late) < len(terms) or len(set(map(spec, biases))) > 1:
        return None
    if any(ranks.get(x) != CONSTANT for x in biases) or not all(name(x) == "mm" for x in early + late):
        return None
    return {node: sum_of([*early, sum_of(biases, spec(biases[0])), *late], spec(node))}


def lay_out_weight(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """Tensor cores read tf32 operands along the axis that is summed, so a weight is stored that way, as Linear's is."""
    if not _is_core_product(node, ranks) or spec(node).dtype != torch.float32:
        return None
    operand, weight = _arguments(node)
    if is_laid_out(weight) or spec(weight).bytes(()) > LARGEST_COPY:
        return None
    rows = _transposed(weight)
    rows = emit(node.graph, spec(rows), aten.clone.default, rows, memory_format=torch.contiguous_format)
    return {node: _mm(operand, _transposed(rows))}


def is_laid_out(weight: Node) -> bool:
    """What passes from part to part is contiguous."""
    return name(weight) == "t" and not graphs.is_free(weight.all_input_nodes[0])


SIMPLIFY: list[Rule] = [
    drop_copy,
    forget_strides,
    forget_values,
    name_gate,
    separate_bias,
    separate_mask,
    separate_gradients,
]
SPLIT_PRODUCTS: list[Rule] = [split_product_of_cat, split_slices_of_product, add_biases_first]
# For these, a node's rank is STATE only if it is in the core.
MERGE_PRODUCTS: list[Rule] = [merge_products_of_operand, merge_sum_of_products]
