"""The reference of every LSTM family. It shares no code with the runners that it judges."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..ops._checks import state_dtype
from ._case import Case
from ._family import Tensors

Cell = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, Tensor]]
_DATA = ("x", "lengths", "h0", "c0")


def plain_cell(
    from_x: Tensor,
    from_h: Tensor,
    c: Tensor,
    biases: Sequence[Tensor],
    rounded: Callable[[Tensor], Tensor] = lambda x: x,
) -> tuple[Tensor, Tensor]:
    i, f, g, o = (from_x + from_h + biases[0] + biases[1]).chunk(4, -1)
    c = rounded(f.sigmoid()) * c + rounded(i.sigmoid()) * rounded(g.tanh())
    return rounded(o.sigmoid()) * rounded(c.tanh()), c


def to_15_bits(x: Tensor) -> Tensor:
    """Rounds the value and leaves the gradient alone."""
    unit = torch.exp2(torch.frexp(x.detach()).exponent - 15.0)
    return x + ((x / unit).round() * unit - x).detach().nan_to_num(0, 0, 0)


def lstm_reference(
    tensors: Tensors, case: Case, cell: Cell = plain_cell, form: Literal["plain", "stepwise", "library"] = "plain"
) -> Tensors:
    """Parameters follow the data, layer by layer: w_ih, w_hh, then whatever else `cell` takes.

    The forms differ only in rounding. "plain" rounds just the operands of products to the tensors' dtype.
    "stepwise" rounds states and sums too, as a loop of eager operations does. "library" takes the parameters'
    gradients in one long sum over all tokens, as cuDNN and oneDNN do.
    """
    x, lengths = tensors["x"], tensors.get("lengths")
    dtype = x.dtype
    wide = dtype if form == "stepwise" else state_dtype(dtype)
    parameters = [tensor.to(wide) for name, tensor in tensors.items() if name not in _DATA]
    count = len(parameters) // case.numLayers
    finals = []
    for layer, (h, c) in enumerate(zip(tensors["h0"].to(wide), tensors["c0"].to(wide), strict=True)):
        w_ih, w_hh, *others = parameters[layer * count : (layer + 1) * count]
        operands: list[Tensor] = []
        products = torch.stack([x_t @ w_ih.T for x_t in x]) if form == "stepwise" else x.to(wide) @ w_ih.T
        if form == "library":
            products = _GradientsAtTheEnd.apply(products, operands, w_hh, *others)
            w_hh, others = w_hh.detach(), [bias.detach() for bias in others]
        outputs = []
        for t, from_x in enumerate(products.unbind()):
            operand = h.to(dtype).to(wide)
            operands.append(operand.detach())
            y, new_c = cell(from_x, operand @ w_hh.T, c, others)
            if lengths is None:
                h, c = y, new_c
            else:
                running = (t < lengths)[:, None]
                h, c, y = y.where(running, h), new_c.where(running, c), y.where(running, 0)
            outputs.append(y)
        x = torch.stack(outputs).to(dtype)
        finals.append((h, c))
    h, c = (torch.stack(states).to(dtype) for states in zip(*finals, strict=True))
    return {"y": x, "h": h, "c": c}


class _GradientsAtTheEnd(torch.autograd.Function):
    """Passes the input products on. Their gradient is the gates', from which W_hh's and the biases' follow."""

    @staticmethod
    def forward(ctx: Any, products: Tensor, operands: list[Tensor], w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> Tensor:
        ctx.operands = operands  # which the loop fills later
        return products.clone()

    @staticmethod
    def backward(ctx: Any, d_gates: Tensor) -> tuple[Tensor | None, ...]:
        by_token = d_gates.flatten(0, 1)
        # On CPU, index_add_ adds rows one after another; sum() would use a more accurate tree.
        rows = by_token.cpu()
        d_bias = torch.zeros_like(rows[:1]).index_add_(0, rows.new_zeros(len(rows), dtype=torch.int64), rows)
        d_bias = d_bias[0].to(d_gates.device)
        return d_gates, None, by_token.T @ torch.cat(ctx.operands), d_bias, d_bias
