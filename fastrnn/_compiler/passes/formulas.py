"""What stands in for some of PyTorch's functions in a step. On a GPU its cells are opaque single operations."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ...ops._runtime.private import assert_on_device, tree_map_only
from .. import internals


def lstm_cell(
    x: Tensor, hx: Sequence[Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    h, c = hx
    i, f, g, o = (linear(x, w_ih, b_ih) + linear(h, w_hh, b_hh)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def gru_cell(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> Tensor:
    x_r, x_z, x_n = linear(x, w_ih, b_ih).chunk(3, 1)
    h_r, h_z, h_n = linear(h, w_hh, b_hh).chunk(3, 1)
    n = torch.tanh(x_n + torch.sigmoid(x_r + h_r) * h_n)
    return n + torch.sigmoid(x_z + h_z) * (h - n)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """With the check that PyTorch 2.11 leaves out of a trace."""
    if num_classes >= 0:
        assert_on_device(((tensor >= 0) & (tensor < num_classes)).all(), "one_hot: a class is out of range")
    return torch.nn.functional.one_hot(tensor, num_classes)


def group_norm(input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Given mixed dtypes, the CPU's kernel returns others than a trace says."""
    dtype = next((x.dtype for x in (weight, bias) if x is not None and x.is_cpu), input.dtype)
    if dtype == input.dtype:
        return _group_norm(input, num_groups, weight, bias, eps)
    return _group_norm(input.to(dtype), num_groups, weight, bias, eps).to(input.dtype)


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """Of a vector, it is a layer norm for each head."""
    if any(size != 1 for size in x.shape[2:]):
        return torch.nn.functional.group_norm(x, groups, weight, bias, eps)
    heads = x.flatten(1).unflatten(1, (groups, -1))
    y = torch.nn.functional.layer_norm(heads, heads.shape[2:], eps=eps).flatten(1)
    y = y if weight is None else y * weight
    return (y if bias is None else y + bias).reshape(x.shape)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The fused backward takes one step's gradient at a time, and would keep the weight's gradient in the loop."""
    axes = [axis for axis in range(v.ndim) if dim == -1 or axis != dim % v.ndim]
    return v * (g / (torch.linalg.vector_norm(v, dim=axes, keepdim=True) if axes else v.abs()))


def _autocasting(formula: Callable[..., Any]) -> Callable[..., Any]:
    """On a GPU, autocast lowers all of a cell's arguments, and not only those of its products."""

    @functools.wraps(formula)
    def call(*args: Any, **kwargs: Any) -> Any:
        if args[0].is_cuda and torch.is_autocast_enabled("cuda") and args[0].dtype != torch.float64:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(torch.get_autocast_dtype("cuda")), (args, kwargs))
        return formula(*args, **kwargs)

    return call


FORMULAS: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _autocasting(lstm_cell),
    torch.nn.functional.one_hot: one_hot,
    torch.nn.functional.group_norm: group_norm,
    internals.weight_norm: weight_norm,
    torch.gru_cell: _autocasting(gru_cell),
}
