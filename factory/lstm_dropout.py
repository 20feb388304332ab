"""The lstm_dropout family: an LSTM with dropout between layers."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..custom_lstms import _DROPOUT, script_lstm
from . import lstm
from ._bundle import ModelDef
from ._case import Case
from ._regimes import Regime, Tensors


def pytorch_dropoutlstm_creator(dropout: float = _DROPOUT, **keywords: Any) -> ModelDef:
    return lstm.pytorch_lstm_creator(dropout, **lstm.one_way_case(**keywords).keywords())


def dropoutlstm_creator(dropout: float = _DROPOUT, **keywords: Any) -> ModelDef:
    case = lstm.one_way_case(**keywords)
    x, state, source = lstm.draw(case)
    module = script_lstm(case.inputSize, case.hiddenSize, case.numLayers, dropout=dropout).to(case.device, case.dtype)
    module.train(case.training)
    module.load_state_dict(dict(zip(module.state_dict(), source.parameters(), strict=True)))
    return lstm.training_bundle([x, lstm.per_layer(state)], module, module)


def _without_dropout(case: Case) -> dict[str, Any]:
    """Each implementation draws masks of its own, so values can only be compared without them."""
    return {"dropout": 0} if case.numLayers > 1 else {}


def _showing_the_mask(tensors: Tensors, case: Case) -> Tensors:
    """The first layer's outputs stay well above 0, and the second passes each on alone: y is 0 just where one fell."""
    gate = torch.arange(4, device=case.device).repeat_interleave(case.hiddenSize)
    identity = torch.eye(case.hiddenSize, device=case.device).repeat(4, 1)
    return {
        "c0": tensors["c0"].abs(),
        "x": tensors["x"] / 2,
        "bias_ih_l0": 3.0 * (gate != 1),
        "weight_ih_l1": identity * (gate == 2)[:, None],
        "weight_hh_l1": torch.zeros_like(identity),
        "bias_ih_l1": -30.0 * (gate == 1),
        "bias_hh_l1": torch.zeros_like(gate),
    }


def _read_mask(outputs: Tensors) -> Tensors:
    kept = outputs["y"].abs() > 1e-3
    _expect_share(~kept, _DROPOUT, "of the values between layers are dropped")
    for axis, name in enumerate(("steps", "sequences", "features")):
        pairs = kept.unflatten(axis, (-1, 2))
        alike = pairs.select(axis + 1, 0) == pairs.select(axis + 1, 1)
        _expect_share(alike, _DROPOUT**2 + (1 - _DROPOUT) ** 2, f"of neighbouring {name} are dropped or kept alike")
    return {"dropout": kept.double() / (1 - _DROPOUT)}


def _expect_share(events: Tensor, chance: float, what: str) -> None:
    """Six standard deviations: honest masks stray that far once in 500 million."""
    share = events.double().mean().item()
    if abs(share - chance) > 6 * math.sqrt(chance * (1 - chance) / events.numel()):
        raise ValueError(f"show that {share:.1%} {what}; expected {chance:.0%}")


_WITH_DROPOUT = Regime(
    "dropout",
    _showing_the_mask,
    sizes={"numLayers": 2, "seqLength": 16, "miniBatch": 32, "inputSize": 64, "hiddenSize": 64},
    reveal=_read_mask,
)

FAMILY = replace(
    lstm.BASE,
    name="lstm_dropout",
    control="cudnn_dropout",
    group="lstm",
    determinism=_without_dropout,
    regimes=(*lstm.BASE.regimes, _WITH_DROPOUT),
)
