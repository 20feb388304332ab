"""Rules that take products out of the loop, and merge those that stay."""

import itertools

import torch
from torch.fx import Node

from .. import internals
from . import graphs
from .graphs import aten, emit, name, spec
from .nodes import arguments_of, cat, ends_sum, mm, sliced, sum_of, summands, transposed, widths
from .rewrite import CONSTANT, GRADIENT, INPUT, STATE, Ranks, Rule

LARGEST_COPY = 16 << 20  # Bytes of a weight. A product with a larger one waits for memory, whatever its layout.


def split_product_of_cat(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """cat([x, h]) @ W is x @ W[:n] + h @ W[n:], of which the first need not wait for h."""
    if node.target is not aten.mm.default or ranks[node] == GRADIENT:
        return None
    joined, weight = arguments_of(node)
    if name(joined) == "_to_copy" and set(joined.kwargs) == {"dtype"}:  # Autocast's
        joined = joined.args[0]
    if name(joined) != "cat" or ranks[weight] != CONSTANT:
        return None
    pieces, axis = arguments_of(joined)
    if axis not in (1, -1) or any(len(spec(x).shape) != 2 or x not in ranks for x in pieces) or not widths(pieces, 1):
        return None
    groups = [list(group) for _, group in itertools.groupby(pieces, lambda x: ranks[x] == STATE)]
    if len(groups) == 1:
        return None
    terms, start, dtype = [], 0, spec(node).dtype
    for group in groups:
        cast = [
            x
            if spec(x).dtype == dtype
            else emit(x.graph, spec(x)._replace(dtype=dtype), internals.to_copy, x, dtype=dtype)
            for x in group
        ]
        stop = start + sum(widths(group, 1))
        terms.append(mm(cat(cast, 1), sliced(weight, 0, start, stop)))
        start = stop
    return {node: sum_of(terms, spec(node))}


def split_slices_of_product(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """The backward of the rule above: (g @ W)[:, a:b] is g @ W[:, a:b], and the loop does not wait for x's share."""
    if node.target is not aten.mm.default or ranks[node] != GRADIENT or not widths([node], 1):
        return None
    gradient, weight = arguments_of(node)
    users = list(node.users)
    casts = users if [name(user) for user in users] == ["_to_copy"] and set(users[0].kwargs) <= _CAST else []
    pieces = list(casts[0].users) if casts else users
    if ranks[weight] != CONSTANT or not all(_is_columns(piece) for piece in pieces):
        return None
    replacements = {}
    for piece in pieces:
        start, stop, _ = slice(*arguments_of(piece)[2:4]).indices(widths([node], 1)[0])
        replacements[piece] = product = mm(gradient, sliced(weight, 1, start, max(start, stop)))
        if casts:
            replacements[piece] = emit(node.graph, spec(piece), internals.to_copy, product, **casts[0].kwargs)
    return replacements


_CAST = {"dtype", "layout", "device"}


def _is_columns(node: Node) -> bool:
    if name(node) != "slice":
        return False
    _, axis, *bounds, stride = arguments_of(node)
    return axis in (1, -1) and stride == 1 and not any(isinstance(bound, Node) for bound in bounds)


def _is_core_product(node: Node, ranks: Ranks) -> bool:
    if node.target is not aten.mm.default or ranks.get(node) != STATE or not node.users:
        return False
    weight = arguments_of(node)[1]
    return ranks.get(weight) == CONSTANT and all(isinstance(size, int) for size in spec(weight).shape)


def merge_products_of_operand(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """h @ A and h @ B are slices of h @ cat([A, B]): a Linear for each gate costs one launch."""
    if not _is_core_product(node, ranks):
        return None
    operand = arguments_of(node)[0]
    products = [user for user in operand.users if _is_core_product(user, ranks)]
    if len(products) == 1:
        return None
    merged = mm(operand, cat([arguments_of(product)[1] for product in products], 1))
    borders = itertools.pairwise(itertools.accumulate(widths(products, 1), initial=0))
    return {product: sliced(merged, 1, *border) for product, border in zip(products, borders, strict=True)}


def merge_sum_of_products(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """The backward of the rule above: a @ A + b @ B is cat([a, b]) @ cat([A, B])."""
    terms = summands(node) if ends_sum(node) else []
    products = [x for x in terms if _is_core_product(x, ranks) and len(x.users) == 1]
    if len(products) < 2:
        return None
    operands, weights = zip(*map(arguments_of, products), strict=True)
    return {node: sum_of([mm(cat(operands, 1), cat(weights, 0)), *(x for x in terms if x not in products)], spec(node))}


def add_biases_first(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """(x @ A + a) + (h @ B + b) is h @ B + (x @ A + (a + b)), which leaves one addition in the loop."""
    terms = summands(node, with_biases=True) if ends_sum(node) else []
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
    operand, weight = arguments_of(node)
    if is_laid_out(weight) or spec(weight).bytes(()) > LARGEST_COPY:
        return None
    rows = transposed(weight)
    rows = emit(node.graph, spec(rows), aten.clone.default, rows, memory_format=torch.contiguous_format)
    return {node: mm(operand, transposed(rows))}


def is_laid_out(weight: Node) -> bool:
    """What passes from part to part is contiguous."""
    return name(weight) == "t" and not graphs.is_free(weight.all_input_nodes[0])


SPLIT_PRODUCTS: list[Rule] = [split_product_of_cat, split_slices_of_product, add_biases_first]
# For these, a node's rank is STATE only if it is in the core.
MERGE_PRODUCTS: list[Rule] = [merge_products_of_operand, merge_sum_of_products]
