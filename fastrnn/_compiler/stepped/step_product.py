"""A step's product with a weight. For a few rows, cuBLAS splits a short sum in two launches, where one is faster."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._runtime.backend import is_hopper, multiprocessors
from ...ops._runtime.tf32 import allows_tf32
from ...ops._runtime.triton_launch import on_grid
from ..passes.graphs import aten, spec
from ..passes.products import is_laid_out

LONGEST_SUM = 1536
_TILES = (16, 16), (16, 32), (32, 32)
_WARPS = 4


@torch.library.custom_op("fastrnn::step_product", mutates_args=())
def step_product(a: Tensor, weight: Tensor) -> Tensor:
    """a @ weight.T, for float32."""
    shape = len(a), len(weight)
    # A larger tile loads less in all, and a smaller one ends sooner, so long as all run at once.
    tile = next((tile for tile in _TILES if math.prod(_grid(shape, tile)) <= multiprocessors(a.device)), None)
    # The kernel rounds with an instruction that GPUs before Hopper lack, and its tiles were measured there.
    if tile is None or not is_hopper(a.device) or not allows_tf32("matmul") or not a.numel() or not weight.numel():
        return a @ weight.t()
    return launch(a, weight, tile)


@step_product.register_fake
def _(a: Tensor, weight: Tensor) -> Tensor:
    return a.new_empty(a.shape[0], weight.shape[0])


OPERATOR = torch.ops.fastrnn.step_product.default


def suits(node: Node) -> bool:
    if node.target is not aten.mm.default or spec(node).dtype != torch.float32:
        return False
    weight: Any = node.args[1]
    return is_laid_out(weight) and isinstance(length := spec(weight).shape[0], int) and length <= LONGEST_SUM


def launch(a: Tensor, weight: Tensor, tile: tuple[int, int]) -> Tensor:
    from .product_kernels import product

    (M, K), N = a.shape, len(weight)
    out = a.new_empty(M, N)
    a, weight = a.contiguous(), weight.contiguous()
    run = on_grid(product, *_grid((M, N), tile)[::-1])
    run(a, weight, out, M, N, K, *tile, 32, _WARPS, num_warps=_WARPS, num_stages=5)
    return out


def _grid(shape: tuple[int, int], tile: tuple[int, int]) -> tuple[int, ...]:
    return tuple(math.ceil(size / side) for size, side in zip(shape, tile, strict=True))
