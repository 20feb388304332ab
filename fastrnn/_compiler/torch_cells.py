"""The equations of torch.nn's cells. On a GPU, PyTorch's own are single operations that no pass could look into."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..ops._runtime.private import tree_map_only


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
    torch.gru_cell: _autocasting(gru_cell),
}
