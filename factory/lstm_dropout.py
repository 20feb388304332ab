"""The lstm_dropout family: an LSTM with dropout between layers."""

from dataclasses import replace
from typing import Any

import torch

from ..custom_lstms import _DROPOUT, script_lstm
from . import lstm
from ._bundle import ModelDef
from ._case import Case


def pytorch_dropoutlstm_creator(dropout: float = _DROPOUT, **keywords: Any) -> ModelDef:
    return lstm.pytorch_lstm_creator(dropout, **lstm.one_way_case(**keywords).keywords())


def dropoutlstm_creator(dropout: float = _DROPOUT, **keywords: Any) -> ModelDef:
    case = lstm.one_way_case(**keywords)
    x, state = lstm.draw_data(case)
    source = lstm.draw_module(case)
    module = script_lstm(case.inputSize, case.hiddenSize, case.numLayers, dropout=dropout).to(case.device, case.dtype)
    module.train(case.training)
    with torch.no_grad():
        for parameter, value in zip(module.parameters(), source.parameters(), strict=True):
            parameter.copy_(value)
    return lstm.training_bundle([x, lstm.per_layer(state)], module, module)


def _without_dropout(case: Case) -> dict[str, Any]:
    """Each implementation draws masks of its own, so values can only be compared without them."""
    return {"dropout": 0} if case.numLayers > 1 else {}


FAMILY = replace(lstm.BASE, name="lstm_dropout", control="cudnn_dropout", group="lstm", determinism=_without_dropout)
