"""The hgru family: the whole Hgru1d layer, over [T, B, H]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._values import parse_bool
from ..nn import Hgru1d
from ..ops import linear_scan
from ._bundle import ModelDef, at_least_fp32, simple_backward, simple_backward_setup
from ._case import Case, draw_norm
from ._compilers import Function, compiled, scripted, with_graph_for
from ._family import Family, Option, Tensors, Work
from ._peers import gpu_kernels
from ._regimes import SIZE_REGIMES, TINY, long_memory, saturated, scaled, tiny
from ._rounding import log_space_scan
from ._steps import stepwise_scan


def hgru_naive_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), lambda layer: layer.forward_naive)


def hgru_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), lambda layer: layer)


def hgru_jit_creator(**keywords: Any) -> ModelDef:
    loop = scripted(_rotating_loop)

    def scan(a: Tensor, x: Tensor) -> Tensor:
        return torch.complex(*loop(*(part.contiguous() for part in (a.real, a.imag, x.real, x.imag))))

    return _bundle(Case.of(**keywords), lambda layer: with_graph_for(_with_forward_scan(layer, scan)))


def hgru_compile_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _bundle(case, lambda layer: compiled(partial(layer._around, linear_scan), case.device))


def hgru_accelerated_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    time_last_scan = gpu_kernels("accelerated_scan.complex", "accelerated-scan", case.device).scan

    def scan(a: Tensor, x: Tensor) -> Tensor:
        return time_last_scan(a.permute(1, 2, 0).contiguous(), x.permute(1, 2, 0).contiguous()).permute(2, 0, 1)

    return _bundle(case, lambda layer: _with_forward_scan(layer, scan))


def _rotating_loop(a_re: Tensor, a_im: Tensor, x_re: Tensor, x_im: Tensor) -> tuple[Tensor, Tensor]:
    """The scan in real numbers: TorchScript's fuser does not take complex ones."""
    h_re, h_im = torch.zeros_like(x_re[0]), torch.zeros_like(x_im[0])
    reals, imags = [], []
    for ar, ai, xr, xi in zip(a_re.unbind(0), a_im.unbind(0), x_re.unbind(0), x_im.unbind(0)):  # noqa: B905
        h_re, h_im = ar * h_re - ai * h_im + xr, ar * h_im + ai * h_re + xi
        reals.append(h_re)
        imags.append(h_im)
    return torch.stack(reals), torch.stack(imags)


def _with_forward_scan(layer: Hgru1d, forward_scan: Callable[[Tensor, Tensor], Tensor]) -> Function:
    def scan(a: Tensor, x: Tensor, initial_state: Tensor | None, reverse: bool) -> Tensor:
        return forward_scan(a.flip(0), x.flip(0)).flip(0) if reverse else forward_scan(a, x)

    return partial(layer._around, scan)


def _bundle(case: Case, forward_of: Callable[[Hgru1d], Function]) -> ModelDef:
    x, layer = _draw(case)
    return ModelDef([x], list(layer.parameters()), forward_of(layer), simple_backward_setup, simple_backward)


def _draw(case: Case) -> tuple[Tensor, Hgru1d]:
    case.reseed()
    x = case.randn(case.seqLength, case.miniBatch, case.hiddenSize)
    with torch.device("cpu"):
        layer = Hgru1d(case.hiddenSize, causal=FAMILY.option(case, "causal"))
    draw_norm(layer.norm)
    return x, layer.to(case.device, case.dtype)


def _draw_named(case: Case) -> Tensors:
    x, layer = _draw(case)
    return {"x": x, **dict(layer.named_parameters())}


def _reference(tensors: Tensors, case: Case, scan: Callable[..., Tensor] = stepwise_scan) -> Tensors:
    """From the paper's equations, with none of the layer's code. The recurrence and the norm have at least 32 bits."""
    x, wide = tensors["x"], at_least_fp32(tensors["x"].dtype)

    def project(name: str, x: Tensor) -> Tensor:
        return F.linear(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    u, z = F.silu(project("input_proj", x)).to(wide), project("lambda_proj", x).to(wide)
    theta = tensors["theta"].to(wide)
    decay = z.sigmoid() * torch.complex(theta.cos(), theta.sin())
    admitted = (-z).sigmoid() * torch.complex(u[..., 0::2], u[..., 1::2])
    h = scan(decay, admitted)
    if not FAMILY.option(case, "causal"):
        h = h + scan(decay, admitted, reverse=True)
    features = torch.cat([h.real, h.imag], -1).to(x.dtype).to(wide)
    weight, bias = (tensors[f"norm.{name}"].to(wide) for name in ("weight", "bias"))
    normed = F.layer_norm(features, weight.shape, weight, bias)
    return {"y": project("out_proj", normed.to(x.dtype) * F.silu(project("gate", x)))}


def _work(case: Case) -> Work:
    tokens, weights = case.seqLength * case.miniBatch, 7 * case.hiddenSize**2
    activations = tokens * case.hiddenSize
    return Work(tokens, 2 * tokens * weights, 2 * activations + weights, 3 * activations + 2 * weights)


FAMILY: Family = Family(
    name="hgru",
    control="hgru_naive",
    sizes=("seqLength", "hiddenSize", "miniBatch"),
    options={"causal": Option(True, parse_bool)},
    draw=_draw_named,
    reference=_reference,
    yardsticks=(partial(_reference, scan=log_space_scan),),
    may_cast=False,
    time_axes={"x": 0, "y": 0},
    regimes=(
        long_memory(lambda tensors, case: {"lambda_proj.bias": tensors["lambda_proj.bias"] + 5}),
        saturated(scaled(16, "x")),
        tiny(scaled(TINY, "x", "input_proj.bias")),
        *SIZE_REGIMES,
    ),
    work=_work,
)
