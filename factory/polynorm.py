"""The polynorm family: PolyNorm over [B, T, H]."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._unsupported import Unsupported
from .._values import parse_positive
from ..nn import PolyNorm
from ..ops._poly_norm.reference import poly_norm_reference
from ._bundle import ModelDef, at_least_fp32, simple_backward, simple_backward_setup
from ._case import Case
from ._compilers import Function, compiled
from ._family import Family, Layout, Option, Tensors, elementwise_work
from ._peers import gpu_kernels
from ._regimes import SIZE_REGIMES, TINY, few_tokens, saturated, scaled, tiny
from ._steps import checkpointed

_LIGER_WIDEST = 65536


def polynorm_torch_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _bundle(case, poly_norm_reference, **_draw(case))


def polynorm_compile_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _bundle(case, compiled(poly_norm_reference, case.device), **_draw(case))


def polynorm_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    x, weight, bias = _draw(case).values()
    layer = PolyNorm(FAMILY.option(case, "eps"))
    layer.weight, layer.bias = nn.Parameter(weight), nn.Parameter(bias)
    return ModelDef([x.requires_grad_()], list(layer.parameters()), layer, simple_backward_setup, simple_backward)


def polynorm_liger_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    function = gpu_kernels("liger_kernel.ops.poly_norm", "liger-kernel", case.device).LigerPolyNormFunction
    if case.hiddenSize > _LIGER_WIDEST:
        raise Unsupported(f"Liger takes a hiddenSize of at most {_LIGER_WIDEST}")
    x, weight, bias = _draw(case).values()
    # Its bias has no axes, and by default its backward would overwrite the incoming gradient.
    return _bundle(case, lambda *arguments: function.apply(*arguments, False), x, weight, bias.reshape(()).clone())


def _bundle(case: Case, function: Function, x: Tensor, weight: Tensor, bias: Tensor) -> ModelDef:
    eps = FAMILY.option(case, "eps")

    def forward(x: Tensor) -> Any:
        return function(x, weight, bias, eps)

    params = [weight.requires_grad_(), bias.requires_grad_()]
    return ModelDef([x.requires_grad_()], params, forward, simple_backward_setup, simple_backward)


def _draw(case: Case) -> Tensors:
    case.reseed()
    x = case.randn(case.miniBatch, case.seqLength, case.hiddenSize)
    # At their usual 1/3 and 0, a kernel that swapped the weights or ignored the bias would pass.
    return {"x": x, "weight": case.randn(3), "bias": case.randn(1)}


def _reference(tensors: Tensors, case: Case, row_blocks: int = 8, column_blocks: int = 1) -> Tensors:
    """The blocks set the order in which the parameters' gradients are summed.

    Blocks of rows are checkpointed: plain autograd would keep ten tensors of x's size.
    """
    x = tensors["x"]
    widths = [block.shape[-1] for block in x.chunk(column_blocks, -1)]
    wide = (tensors[name].to(at_least_fp32(x.dtype))[:, None] for name in ("weight", "bias"))
    weight, bias = (torch.cat([parameter.expand(-1, width) for width in widths], 1) for parameter in wide)
    block = checkpointed(partial(_rows, eps=FAMILY.option(case, "eps")), 10 * x.numel())
    outputs = [block(rows, weight, bias) for rows in x.flatten(0, 1).chunk(row_blocks)]
    return {"y": torch.cat(outputs).view(x.shape)}


def _rows(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """From the equation, with no code of the runners'. `weight` and `bias` have a column for each feature."""
    wide = x.to(weight.dtype)
    powers = wide * wide * wide, wide * wide, wide
    terms = (
        w * (x_p * ((x_p * x_p).mean(-1, keepdim=True) + eps) ** -0.5) for w, x_p in zip(weight, powers, strict=True)
    )
    return sum(terms, bias).to(x.dtype)


SCALAR_BIAS = Layout(tensors=lambda tensors, case: [*tensors[:2], tensors[2][None]])

FAMILY: Family = Family(
    name="polynorm",
    control="polynorm_torch",
    sizes=("seqLength", "hiddenSize", "miniBatch"),
    options={"eps": Option(1e-6, parse_positive)},
    draw=_draw,
    reference=_reference,
    may_cast=False,
    time_axes={"x": 1, "y": 1},
    small=few_tokens,
    regimes=(saturated(scaled(64, "x")), tiny(scaled(TINY, "x")), *SIZE_REGIMES),
    work=partial(elementwise_work, forward=2, backward=3),
    # dbias is one sum. In any one order it is now and then nearly exact by luck, and all other orders would fail.
    yardsticks=tuple(partial(_reference, row_blocks=m, column_blocks=n) for m, n in ((2, 256), (3, 100), (13, 50))),
)
