"""Products over all steps. In tf32, Hopper's quick kernels need the right factor's summed axis to be contiguous."""

import functools
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ..ops._rnn import chip, copying
from ..ops._rnn.tiling import round_up
from ..ops._runtime import driver, tape
from ..ops._runtime.tf32 import allows_tf32
from .passes import graphs
from .passes.graphs import aten, name
from .passes.nodes import arguments_of, cat, mm, transposed, widths
from .passes.products import LARGEST_COPY
from .passes.rewrite import CONSTANT, Ranks

# Below these, a copy takes as long as it saves.
LEAST_ROWS, LEAST_WORK = 1536, 1 << 31
_VECTOR, _LINE = 4, 32  # Floats


def multiply(a: Tensor, weight: Tensor) -> Tensor:
    return torch.mm(a, _joined([weight]) if _gains(a, [weight]) else weight)


def multiply_in_place(a: Tensor, weight: Tensor) -> Tensor:
    """Copies no weight. The transposed product has a's rows for its right factor."""
    is_large = isinstance(count := weight.numel(), int) and 4 * count > LARGEST_COPY
    if is_large and a.is_cuda and a.dtype == torch.float32 and weight.stride(1) == 1:
        return torch.mm(weight.t(), a.t()).t().contiguous()
    return torch.mm(a, weight)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, _joined([b]) if _gains(a, [b]) else b)


def multiply_each(a: Tensor, factors: Sequence[Tensor]) -> Sequence[Tensor]:
    """As one product, since each alone may have too few tiles to fill the GPU."""
    if len(factors) > copying.MOST or not _gains(a, factors):
        return [torch.mm(a, factor) for factor in factors]
    product, ends = torch.mm(a, _joined(factors)), itertools.accumulate((x.shape[1] for x in factors), initial=0)
    return [product[:, start:stop] for start, stop in itertools.pairwise(ends)]


def split_product_over_batch(node: Node, ranks: Ranks) -> dict[Node, Node] | None:
    """gᵀ @ cat([x, h]) is cat([gᵀ @ x, gᵀ @ h]), so x and h need not be joined at every step."""
    if node.target is not aten.mm.default or any(ranks[x] == CONSTANT for x in node.all_input_nodes):
        return None
    a, b = arguments_of(node)
    if pieces := _pieces(b):
        return {node: cat([mm(a, piece) for piece in pieces], 1)}
    if name(a) == "t" and (pieces := _pieces(a.args[0])):
        return {node: cat([mm(transposed(piece), b) for piece in pieces], 0)}
    return None


def _pieces(node: Node) -> list[Node]:
    """Of a cat that nothing but products over the batch reads."""
    if name(node) != "cat" or arguments_of(node)[1] not in (1, -1) or len(node.users) > 1:
        return []
    pieces: list[Node] = arguments_of(node)[0]
    is_plain = all(graphs.spec(x)[1:] == graphs.spec(node)[1:] and len(graphs.spec(x).shape) == 2 for x in pieces)
    return pieces if is_plain and widths(pieces, 1) else []


def _gains(a: Tensor, factors: Sequence[Tensor]) -> bool:
    if (
        a.dtype != torch.float32
        or not allows_tf32("matmul")
        or getattr(chip.describe(a.device), "architecture", 0) != 90
    ):
        return False
    work = a.numel() * sum(factor.shape[1] for factor in factors)
    is_whole = all(x.stride(1) == 1 and x.shape[0] % _VECTOR == x.shape[1] % _VECTOR == 0 for x in factors)
    return is_whole and len(a) >= LEAST_ROWS and work >= LEAST_WORK


def _joined(factors: Sequence[Tensor]) -> Tensor:
    """Side by side, and stored by columns."""
    length = len(factors[0])
    stride = round_up(length, _LINE)
    columns = torch.empty(sum(x.shape[1] for x in factors), stride, dtype=torch.float32, device=factors[0].device)
    copies = [copying.Copy(x.stride(0), stride, (x.shape[1], length), (x.shape[1], length), True) for x in factors]
    tape.opaque(functools.partial(_copy, copying.Copies(copies, "tf32", columns.device)), columns, *factors)
    return columns[:, :length].t()


def _copy(copies: copying.Copies, columns: Tensor, *factors: Tensor) -> None:
    start, pairs = columns.data_ptr(), []
    for x in factors:
        pairs.append((x.data_ptr(), start))
        start += 4 * x.shape[1] * columns.stride(0)
    copies(driver.current_stream(columns.device), *pairs)
