"""The relshift family: Transformer-XL's relative shift over [B, T, H], with T queries and H relative positions."""

from typing import Any

import torch
from torch import Tensor

from ..ops import relative_shift
from ..ops._relative_shift.reference import relative_shift_reference
from ._bundle import ModelDef, simple_backward, simple_backward_setup
from ._case import Case
from ._compilers import Function
from ._family import Family, Tensors, elementwise_work
from ._regimes import few_tokens


def relshift_torch_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), _pad_and_slice)


def relshift_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), relative_shift)


def _pad_and_slice(x: Tensor) -> Tensor:
    B, Q, R = x.shape
    padded = torch.cat([x.new_zeros(B, Q, 1), x], 2)
    return padded.view(B, R + 1, Q)[:, 1:].view(B, Q, R)


def _bundle(case: Case, shift: Function) -> ModelDef:
    return ModelDef([_draw(case)["x"].requires_grad_()], [], shift, simple_backward_setup, simple_backward)


def _draw(case: Case) -> Tensors:
    case.reseed()
    return {"x": case.randn(case.miniBatch, case.seqLength, case.hiddenSize)}


FAMILY = Family(
    name="relshift",
    control="relshift_torch",
    sizes=("seqLength", "hiddenSize", "miniBatch"),
    draw=_draw,
    reference=lambda tensors, case: {"y": relative_shift_reference(tensors["x"])},
    may_cast=False,
    time_axes={"x": 1, "y": 1},
    small=few_tokens,
    work=lambda case: elementwise_work(case, forward=2, backward=2),
)
