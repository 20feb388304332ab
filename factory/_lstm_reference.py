"""The reference of every LSTM family. It shares no code with the runners that it judges."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops._checks import state_dtype
from ._case import Case
from ._family import Tensors

Cell = Callable[[Tensor, Tensor, Tensor, Sequence[Tensor]], tuple[Tensor, Tensor]]
_DATA = ("x", "lengths", "h0", "c0")


def plain_cell(from_x: Tensor, from_h: Tensor, c: Tensor, biases: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    i, f, g, o = (from_x + from_h + biases[0] + biases[1]).chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def lstm_reference(tensors: Tensors, case: Case, cell: Cell = plain_cell, stepwise: bool = False) -> Tensors:
    """Parameters follow the data, layer by layer: w_ih, w_hh, then whatever else `cell` takes.

    Only the operands of products are rounded to the tensors' dtype. With `stepwise`, states and sums are too, and
    the input product is taken a step at a time, as in a loop of eager operations.
    """
    x, lengths = tensors["x"], tensors.get("lengths")
    dtype = x.dtype
    wide = dtype if stepwise else state_dtype(dtype)
    parameters = [tensor.to(wide) for name, tensor in tensors.items() if name not in _DATA]
    count = len(parameters) // case.numLayers
    finals = []
    for layer, (h, c) in enumerate(zip(tensors["h0"].to(wide), tensors["c0"].to(wide), strict=True)):
        w_ih, w_hh, *others = parameters[layer * count : (layer + 1) * count]
        products = [x_t @ w_ih.T for x_t in x.unbind()] if stepwise else (x.to(wide) @ w_ih.T).unbind()
        outputs = []
        for t, from_x in enumerate(products):
            y, new_c = cell(from_x, h.to(dtype).to(wide) @ w_hh.T, c, others)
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
