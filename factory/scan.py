"""The scan family: h_t = a_t·h_{t-1} + x_t in complex64, over [T, B, H]."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._unsupported import Unsupported
from ..ops import linear_scan
from ..ops._scan.reference import scan_reference
from ._bundle import ModelDef, simple_backward, simple_backward_setup
from ._case import Case
from ._compilers import Function
from ._family import Family, Layout, Tensors, elementwise_work
from ._peers import gpu_kernels
from ._regimes import SIZE_REGIMES, TINY, few_tokens, long_memory, saturated, scaled, tiny
from ._rounding import log_space_scan
from ._steps import stepwise_scan


def scan_naive_creator(**keywords: Any) -> ModelDef:
    return _bundle(_draw(Case.of(**keywords)).values(), scan_reference)


def scan_creator(**keywords: Any) -> ModelDef:
    return _bundle(_draw(Case.of(**keywords)).values(), linear_scan)


def scan_accelerated_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    scan = gpu_kernels("accelerated_scan.complex", "accelerated-scan", case.device).scan
    return _bundle([tensor.permute(1, 2, 0).contiguous() for tensor in _draw(case).values()], scan)


def _bundle(inputs: Iterable[Tensor], scan: Function) -> ModelDef:
    return ModelDef([x.requires_grad_() for x in inputs], [], scan, simple_backward_setup, simple_backward)


def _draw(case: Case) -> Tensors:
    if case.dtype != torch.float32:
        raise Unsupported(f"the scan family is complex64, which has no {case.precision} form")
    case.reseed()
    shape = case.seqLength, case.miniBatch, case.hiddenSize
    # Channels remember from 2 to 2,000 steps, so that a state lost between chunks shows.
    leak = torch.logspace(0, -3, case.hiddenSize, device=case.device) * torch.rand(shape, device=case.device)
    a = torch.polar(1 - leak, 2 * torch.pi * torch.rand_like(leak))
    return {"a": a, "x": torch.randn_like(a)}


def _remembering(tensors: Tensors, case: Case) -> Tensors:
    """Close to 1 in angle too, so that the terms add up."""
    return {"a": tensors["a"] ** (1 / 256)}


def _forgetting(tensors: Tensors, case: Case) -> Tensors:
    """In the last channels, a product of a few gates underflows."""
    return {"a": tensors["a"] * torch.logspace(0, -6, case.hiddenSize, device=case.device)}


TIME_LAST = Layout(
    tensors=lambda tensors, case: [tensor.permute(2, 0, 1) for tensor in tensors],
    outputs=lambda h: [h.permute(2, 0, 1)],
)

FAMILY = Family(
    name="scan",
    control="scan_naive",
    sizes=("seqLength", "hiddenSize", "miniBatch"),
    draw=_draw,
    reference=lambda tensors, case: {"h": stepwise_scan(tensors["a"], tensors["x"])},
    yardsticks=(lambda tensors, case: {"h": log_space_scan(tensors["a"], tensors["x"])},),
    may_cast=False,
    time_axes={"a": 0, "x": 0, "h": 0},
    small=few_tokens,
    regimes=(long_memory(_remembering), saturated(_forgetting), tiny(scaled(TINY**3, "x")), *SIZE_REGIMES),
    work=lambda case: elementwise_work(case, forward=2 * 3, backward=2 * 5),  # A complex number counts twice.
)
