"""The gru family: torch.nn.GRU's function."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..cells import gru_cell
from ..nn import GRU
from . import lstm
from ._bundle import ModelDef
from ._case import Case
from ._compilers import scripted, with_graph_for
from ._family import Tensors
from ._rnn_reference import Forms, gru_step


def pytorch_gru_creator(**keywords: Any) -> ModelDef:
    return _module_bundle(nn.GRU, Case.of(**keywords))


def fused_gru_creator(**keywords: Any) -> ModelDef:
    return _module_bundle(GRU, Case.of(**keywords))


def gru_creator(script: bool = True, **keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    x, h0, module = _draw(case)
    layer = scripted(_layer) if script else _layer

    def forward(x: Tensor, h0: Tensor, *params: Tensor) -> tuple[Tensor, Tensor]:
        finals = []
        for index in range(0, len(h0), case.directions):
            y, h = layer(x, h0[index], *params[4 * index : 4 * index + 4])
            finals.append(h)
            if case.directions == 2:
                back, h = layer(x.flip(0), h0[index + 1], *params[4 * index + 4 : 4 * index + 8])
                finals.append(h)
                y = torch.cat([y, back.flip(0)], -1)
            x = y
        return x, torch.stack(finals)

    return lstm.training_bundle([x, h0, *module.parameters()], module, with_graph_for(forward) if script else forward)


def _layer(x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for x_t in x.unbind(0):
        h = gru_cell(x_t, h, w_ih, w_hh, b_ih, b_hh)
        outputs.append(h)
    return torch.stack(outputs), h


def _module_bundle(kind: type[nn.RNNBase], case: Case) -> ModelDef:
    x, h0, module = _draw(case, kind)
    return lstm.training_bundle([x, h0], module, module)


def _draw(case: Case, kind: type[nn.RNNBase] = nn.GRU) -> tuple[Tensor, Tensor, nn.RNNBase]:
    case.reseed()
    x = lstm.draw_input(case)
    h0 = case.randn(case.numLayers * case.directions, case.miniBatch, case.hiddenSize)
    return x, h0, lstm.draw_module(case, kind=kind)


def _draw_named(case: Case) -> Tensors:
    x, h0, module = _draw(case)
    return {"x": x, "h0": h0, **dict(module.named_parameters())}


FORMS = Forms(gru_step)

FAMILY = replace(
    lstm.FAMILY,
    name="gru",
    control="gru_cudnn",
    draw=_draw_named,
    reference=FORMS.plain,
    yardsticks=(FORMS.stepwise, FORMS.library, FORMS.with_sigmoid_from_tanh),
    regimes=lstm.regimes(gates=3),
    work=lambda case: lstm.work(case, gates=3),
)
