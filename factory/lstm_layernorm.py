"""The lstm_layernorm family: gates = LN(x W_ihᵀ) + LN(h W_hhᵀ); c' = LN(f·c + i·g); h' = o·tanh(c')."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .. import _torchscript
from ..custom_lstms import _LayerNormCell, _stack
from . import lstm
from ._bundle import ModelDef
from ._case import Case, draw_norm
from ._cell_layers import LstmStack
from ._lstm_loops import State
from ._rnn_reference import States, rnn_reference


def lnlstm_creator(script: bool = True, decompose_layernorm: bool = False, **keywords: Any) -> ModelDef:
    case = lstm.one_way_case(**keywords)
    x, state = lstm.draw_data(case)
    module = _draw_module(case, decompose_layernorm)
    if script:
        module = _torchscript.script(module)
    return lstm.training_bundle([x, lstm.per_layer(state)], module, module)


def fused_lnlstm_creator(**keywords: Any) -> ModelDef:
    case = lstm.one_way_case(**keywords)
    x, state = lstm.draw_data(case)
    module = LstmStack([_WithOutput(cell) for cell in _draw_module(case).modules() if isinstance(cell, _LayerNormCell)])
    return lstm.training_bundle([x, state], module, module.train(case.training))


def layernorm_pytorch_lstm_creator(**keywords: Any) -> ModelDef:
    """A bound on the cost, not a LayerNorm LSTM: nn.LSTM, then three norms for each step and layer."""
    case = lstm.one_way_case(**keywords)
    plain = lstm.pytorch_lstm_creator(**keywords)
    operands = [case.randn(case.miniBatch, width * case.hiddenSize) for width in (4, 4, 1)]
    norms = [nn.LayerNorm(operand.shape[1], device=case.device, dtype=case.dtype) for operand in operands]

    def forward(x: Tensor, state: State) -> Any:
        out = plain.forward(x, state)
        for _ in range(len(x) * case.numLayers):
            for norm, operand in zip(norms, operands, strict=True):
                norm(operand)
        return out

    return plain._replace(forward=forward, backward=None)


class _WithOutput(nn.Module):
    """The cells of custom_lstms return only their state."""

    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        h, c = self.cell(x, state)
        return h, (h, c)


def _draw_module(case: Case, decompose_layernorm: bool = False) -> nn.Module:
    cell = partial(_LayerNormCell, hidden_size=case.hiddenSize, decompose_layernorm=decompose_layernorm)
    with torch.device("cpu"):
        module = _stack(cell, case.inputSize, case.hiddenSize, case.numLayers)
    for name, norm in module.named_modules():
        if isinstance(norm, nn.LayerNorm):
            # With a gain of 1 on h and c the recurrence is chaotic, and no two honest implementations agree.
            draw_norm(norm, gain=1 if name.endswith("layernorm_i") else 0.5)
    return module.to(case.device, case.dtype)


def _cell(from_x: Tensor, from_h: Tensor, states: States, norms: Sequence[Tensor], written_out: bool = False) -> State:
    def norm(x: Tensor, index: int) -> Tensor:
        weight, bias = norms[2 * index : 2 * index + 2]
        if not written_out:
            return F.layer_norm(x, x.shape[-1:], weight, bias)
        x = x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight + bias

    i, f, g, o = (norm(from_x, 0) + norm(from_h, 1)).chunk(4, -1)
    c = norm(f.sigmoid() * states[1] + i.sigmoid() * g.tanh(), 2)
    return o.sigmoid() * c.tanh(), c


_STEPWISE = partial(rnn_reference, cell=_cell, form="stepwise")

FAMILY = replace(
    lstm.BASE,
    name="lstm_layernorm",
    control="py_layernorm",
    group="lstm",
    draw=lambda case: lstm.named(*lstm.draw_data(case), _draw_module(case)),
    reference=partial(rnn_reference, cell=_cell),
    yardsticks=(_STEPWISE, partial(_STEPWISE, cell=partial(_cell, written_out=True))),
    regimes=lstm.regimes(bias="layernorm_i.bias"),
)
