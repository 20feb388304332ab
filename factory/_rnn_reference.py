"""The reference of every LSTM and GRU family. It shares no code with the runners that it judges."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ._bundle import at_least_fp32
from ._case import Case
from ._family import Reference, Tensors

States = Sequence[Tensor]  # h, then c if there is one
# From the two products, the states and the layer's further parameters to the new states.
Cell = Callable[[Tensor, Tensor, States, Sequence[Tensor]], States]
Form = Literal["plain", "stepwise", "library", "narrow"]
Activation = Callable[[Tensor], Tensor]
_DATA = ("x", "lengths", "h0", "c0", "dropout")


def lstm_step(
    from_x: Tensor,
    from_h: Tensor,
    states: States,
    biases: Sequence[Tensor],
    sigmoid: Activation = torch.sigmoid,
    tanh: Activation = torch.tanh,
) -> States:
    i, f, g, o = (from_x + from_h + biases[0] + biases[1]).chunk(4, -1)
    c = sigmoid(f) * states[1] + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def gru_step(
    from_x: Tensor,
    from_h: Tensor,
    states: States,
    biases: Sequence[Tensor],
    sigmoid: Activation = torch.sigmoid,
    tanh: Activation = torch.tanh,
) -> States:
    x_r, x_z, x_n = (from_x + biases[0]).chunk(3, -1)
    h_r, h_z, h_n = (from_h + biases[1]).chunk(3, -1)
    r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
    n = tanh(x_n + r * h_n)
    return ((1 - z) * n + z * states[0],)


def to_15_bits(x: Tensor) -> Tensor:
    """Rounds the value and leaves the gradient alone."""
    unit = torch.exp2(torch.frexp(x.detach()).exponent - 15.0)
    return x + ((x / unit).round() * unit - x).detach().nan_to_num(0, 0, 0)


def rnn_reference(tensors: Tensors, case: Case, cell: Cell, form: Form = "plain") -> Tensors:
    """Parameters follow the data, by layer and then by direction: w_ih, w_hh, then whatever else `cell` takes,
    then any projection. A tensor named "dropout" multiplies what each layer hands to the next.

    The forms differ only in rounding. "plain" rounds just the operands of products to the tensors' dtype.
    "stepwise" rounds states and sums too, as a loop of eager operations does. "library" takes the parameters'
    gradients in one long sum over all tokens, as cuDNN and oneDNN do. "narrow" does that with rounded states.
    """
    x, lengths = tensors["x"], tensors.get("lengths")
    wide = x.dtype if form in ("stepwise", "narrow") else at_least_fp32(x.dtype)
    initial = {name: tensors[f"{name}0"].to(wide) for name in ("h", "c") if f"{name}0" in tensors}
    parameters = [tensor.to(wide) for name, tensor in tensors.items() if name not in _DATA]
    count = len(parameters) // (case.numLayers * case.directions)
    finals = []
    for layer in range(case.numLayers):
        ys = []
        if layer > 0 and "dropout" in tensors:
            x = (x * tensors["dropout"]).to(x.dtype)
        for direction in range(case.directions):
            index = layer * case.directions + direction
            states = [state[index] for state in initial.values()]
            own = parameters[index * count : (index + 1) * count]
            step = partial(_projected, cell, own.pop(), x.dtype) if case.projection else cell
            y, final = _sweep(step, form, x, lengths, states, own, reverse=direction == 1)
            ys.append(y)
            finals.append(final)
        x = torch.cat(ys, -1)
    stacked = (torch.stack(states).to(x.dtype) for states in zip(*finals, strict=True))
    return {"y": x, **dict(zip(initial, stacked, strict=True))}


class Forms:
    """One cell's reference, and its yardsticks."""

    def __init__(self, cell: Callable[..., States]) -> None:
        self._cell = cell
        self.plain: Reference = partial(rnn_reference, cell=cell)
        self.stepwise: Reference = partial(rnn_reference, cell=cell, form="stepwise")
        self.library: Reference = partial(rnn_reference, cell=cell, form="library")
        self.narrow: Reference = partial(rnn_reference, cell=cell, form="narrow")

    def like_cudnn(self, tensors: Tensors, case: Case) -> Tensors:
        """At small hidden sizes cuDNN's fp32 results are about 1e-5 off, as approximate activations would make them."""
        coarse = tensors["x"].is_cuda and tensors["x"].dtype == torch.float32
        activations = {"sigmoid": lambda x: to_15_bits(x.sigmoid()), "tanh": lambda x: to_15_bits(x.tanh())}
        return rnn_reference(tensors, case, partial(self._cell, **activations) if coarse else self._cell, "library")

    def with_sigmoid_from_tanh(self, tensors: Tensors, case: Case) -> Tensors:
        """Kernels use it because GPUs have an instruction for tanh. A nearly closed gate then has fewer digits."""
        return rnn_reference(tensors, case, partial(self._cell, sigmoid=lambda x: torch.tanh(x / 2) / 2 + 0.5))


def _projected(cell: Cell, w_hr: Tensor, dtype: torch.dtype, *arguments: Any) -> States:
    h, c = cell(*arguments)
    return h.to(dtype).to(w_hr.dtype) @ w_hr.T, c


def _sweep(
    cell: Cell, form: Form, x: Tensor, lengths: Tensor | None, states: States, parameters: list[Tensor], reverse: bool
) -> tuple[Tensor, States]:
    """One direction of one layer."""
    w_ih, w_hh, *others = parameters
    wide = w_ih.dtype
    operands: dict[int, Tensor] = {}
    products = torch.stack([x_t @ w_ih.T for x_t in x]) if form == "stepwise" else x.to(wide) @ w_ih.T
    sums_at_the_end = form in ("library", "narrow")
    if sums_at_the_end:
        products, zeros = _GradientsAtTheEnd.apply(products, operands, w_hh, *others)
        w_hh, others, taps = w_hh.detach(), [bias.detach() for bias in others], zeros.unbind()
    steps = list(enumerate(products.unbind()))
    outputs = {}
    for t, from_x in reversed(steps) if reverse else steps:
        operand = states[0].to(x.dtype).to(wide)
        operands[t] = operand.detach()
        from_h = operand @ w_hh.T
        new = cell(from_x, from_h + taps[t] if sums_at_the_end else from_h, states, others)
        if lengths is None:
            states, outputs[t] = new, new[0]
        else:
            running = (t < lengths)[:, None]
            states = [after.where(running, before) for before, after in zip(states, new, strict=True)]
            outputs[t] = new[0].where(running, 0)
    return torch.stack([outputs[t] for t in range(len(x))]).to(x.dtype), states


class _GradientsAtTheEnd(torch.autograd.Function):
    """Returns the input products, and zeros to add to the hidden products.

    W_hh's and the biases' gradients follow from those two's, which differ in a GRU.
    """

    @staticmethod
    def forward(
        ctx: Any, products: Tensor, operands: dict[int, Tensor], w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
    ) -> tuple[Tensor, Tensor]:
        ctx.operands = operands  # which the loop fills later
        return products.clone(), torch.zeros_like(products)

    @staticmethod
    def backward(ctx: Any, d_from_x: Tensor, d_from_h: Tensor) -> tuple[Tensor | None, ...]:
        d_w_hh = d_from_h.flatten(0, 1).T @ torch.cat([ctx.operands[t] for t in range(len(d_from_h))])
        return d_from_x, None, d_w_hh, _sum_in_order(d_from_x), _sum_in_order(d_from_h)


def _sum_in_order(by_token: Tensor) -> Tensor:
    """On CPU, index_add_ adds rows one after another; sum() would use a more accurate tree."""
    rows = by_token.flatten(0, 1).to("cpu", at_least_fp32(by_token.dtype))
    total = torch.zeros_like(rows[:1]).index_add_(0, rows.new_zeros(len(rows), dtype=torch.int64), rows)
    return total[0].to(by_token)
