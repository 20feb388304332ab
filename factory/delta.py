"""The delta family: the gated delta rule over [B, T, numHeads, H / numHeads]."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .._unsupported import Unsupported
from .._values import parse_count, parse_positive
from ..ops import delta_rule
from ..ops._delta.reference import delta_reference
from ._attention import bundle_of, draw_gates, few_heads, mixed_gates, one_of, uneven_heads
from ._bundle import ModelDef, at_least_fp32
from ._case import Case
from ._compilers import Function
from ._delta_reference import like_chunks, stepwise
from ._family import Family, Option, Tensors, Work
from ._peers import gpu_kernels
from ._regimes import ODD, RAGGED, SHORT, TINY, Regime, long_memory, saturated, scaled, tiny

_FLA_FUNCTIONS = {"head": "gated_delta_rule", "channel": "kda", "none": "delta_rule"}
_CUDNN_LOWEST_GATE = -5


def delta_naive_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), delta_reference)


def delta_recurrent_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), partial(delta_rule, mode="recurrent"))


def delta_chunk_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), partial(delta_rule, mode="chunk"))


def delta_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), delta_rule)


def delta_fla_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    name = _FLA_FUNCTIONS[FAMILY.option(case, "gate")]
    function = getattr(gpu_kernels(f"fla.ops.{name}", "fla-core", case.device), f"chunk_{name}")
    if name == "delta_rule" and FAMILY.option(case, "valueHeads") > 1:
        raise Unsupported("fla takes grouped value heads only with a gate")
    return bundle_of(function, _draw(case))


def delta_cudnn_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    module = gpu_kernels("cudnn.linear_attention.ops", "nvidia-cudnn-frontend", case.device)
    function = module.kimi_delta_attention if FAMILY.option(case, "gate") == "channel" else module.gated_delta_net
    if case.dtype.itemsize != 2:
        raise Unsupported("cuDNN takes only fp16 and bf16")
    tensors = _draw(case)
    if objection := cudnn_objection(tensors, case):
        raise Unsupported(objection)
    offsets = torch.arange(case.miniBatch + 1, dtype=torch.int32, device=case.device) * case.seqLength
    no_decay = None if "g" in tensors else torch.zeros_like(tensors["beta"])

    def packed(q: Tensor, k: Tensor, v: Tensor, *gates: Tensor) -> tuple[Tensor]:
        inputs = (q, k, v, *gates) if no_decay is None else (q, k, v, no_decay, *gates)
        return (function(*(x.contiguous().flatten(0, 1) for x in inputs), offsets)[0].unflatten(0, v.shape[:2]),)

    return bundle_of(packed, tensors)


@contextmanager
def running_fla() -> Iterator[None]:
    """fla refuses sizes and dtypes by assertion. It also refuses one backward, since some tilings miscompile."""
    module: Any = _fla_that_refuses()
    if module:
        module.TRITON_ABOVE_3_7_1 = True
    try:
        yield
    except AssertionError as error:
        raise Unsupported(f"fla refuses it: {error}") from error
    finally:
        if module:
            module.TRITON_ABOVE_3_7_1 = False


def fla_note(case: Case) -> str | None:
    if FAMILY.option(case, "gate") == "head" and case.training and _fla_that_refuses():
        return "fla's refusal of this backward on Hopper, under Triton 3.4 to 3.7.0, is lifted"
    return None


def _fla_that_refuses() -> object | None:
    module = sys.modules.get("fla.ops.common.chunk_o")
    applies = getattr(module, "IS_NVIDIA_HOPPER", False) and getattr(module, "TRITON_ABOVE_3_4_0", False)
    return module if applies and not getattr(module, "TRITON_ABOVE_3_7_1", True) else None


@contextmanager
def running_cudnn() -> Iterator[None]:
    """It looks for an engine at the first call, and for another at the first backward."""
    try:
        yield
    except Exception as error:
        if isinstance(error, getattr(sys.modules.get("cudnn"), "cudnnGraphNotSupportedError", ())):
            raise Unsupported(f"cuDNN refuses it: {error}") from error
        raise


def cudnn_objection(tensors: Tensors, case: Case) -> str | None:
    """Limits that its Hopper kernels state, and do not check."""
    if torch.cuda.get_device_capability(case.device)[0] != 9:
        return None
    if FAMILY.option(case, "gate") == "channel" and tensors["g"].min() < _CUDNN_LOWEST_GATE:
        return f"cuDNN needs channel gates of at least {_CUDNN_LOWEST_GATE} on Hopper"
    return "cuDNN needs a beta of at most 1 on Hopper" if tensors["beta"].max() > 1 else None


def _bundle(case: Case, rule: Function) -> ModelDef:
    tensors = _draw(case)
    return bundle_of(rule if "g" in tensors else lambda q, k, v, beta: rule(q, k, v, None, beta), tensors)


def _sizes(case: Case) -> tuple[int, int, int]:
    """The value heads, K and V."""
    K = case.hiddenSize // case.numHeads
    return case.numHeads * FAMILY.option(case, "valueHeads"), K, FAMILY.option(case, "valueSize") or K


def _draw(case: Case) -> Tensors:
    """g and beta stay in fp32, as models keep them and as cuDNN needs them."""
    if objection := FAMILY.objection(case):
        raise ValueError(objection)
    case.reseed()
    (heads, K, V), gate, wide = _sizes(case), FAMILY.option(case, "gate"), at_least_fp32(case.dtype)
    randn, tokens = replace(case, dtype=wide).randn, (case.miniBatch, case.seqLength)
    tensors = {name: F.normalize(randn(*tokens, case.numHeads, K), dim=-1).to(case.dtype) for name in "qk"}
    tensors["v"] = case.randn(*tokens, heads, V)
    if gate != "none":
        gates = draw_gates((*tokens, heads, K) if gate == "channel" else (*tokens, heads), case)
        tensors["g"] = gates.to(wide) * FAMILY.option(case, "gateScale")
    return tensors | {"beta": randn(*tokens, heads).sigmoid()}


def _steps_of(x: Tensor) -> Tensor:
    """Each step's number, to broadcast against x."""
    return torch.arange(x.shape[1], device=x.device).view(-1, *[1] * (x.ndim - 2))


def _long_memory(tensors: Tensors, case: Case) -> Tensors:
    """Each write also erases beta / K of the state, so the first token lasts only if beta is small."""
    beta = tensors["beta"] * min(1, 2 * tensors["k"].shape[-1] / case.seqLength)
    return {"beta": beta} | ({"g": tensors["g"] / FAMILY.option(case, "gateScale") / 4096} if "g" in tensors else {})


def _strong_gates(tensors: Tensors, case: Case) -> Tensors:
    """The first steps keep theirs, lest a lone head's gradient of g vanish below the rounding of its terms."""
    if (g := tensors.get("g")) is None:
        return {}
    return {"g": g.where(_steps_of(g) < case.seqLength // 4, mixed_gates(g / FAMILY.option(case, "gateScale")))}


def _resets(tensors: Tensors, case: Case) -> Tensors:
    """Every other run of steps writes large values and hardly reads them. A gate that is clamped lets them through."""
    if (g := tensors.get("g")) is None:
        return {}
    # Less in fp16, which lacks the range, and in fp32, where a floor as harmless as -20 would show.
    run, loud = 11, {"fp32": 64, "fp16": 256}.get(case.precision, 4096)
    gain = torch.where(_steps_of(tensors["v"]) // run % 2 == 0, loud, 1)
    return {
        "q": tensors["q"] / gain,
        "v": tensors["v"] * gain,
        "g": g.masked_fill(_steps_of(g) % (2 * run) == run, -100),
    }


def _repeated_keys(tensors: Tensors, case: Case) -> Tensors:
    """Runs of one key make a chunk's inverse dense. Beta stays below 1: near 2, rounding would hide any fault."""
    k = tensors["k"]
    return {"k": k[:, _steps_of(k).flatten() // 12]}


def _beta_up_to(most: float, tensors: Tensors, case: Case) -> Tensors:
    """About a seventh lie at each end."""
    return {"beta": (2 * tensors["beta"] - 0.5).clamp(0, 1) * most}


def _work(case: Case) -> Work:
    tokens, (heads, K, V) = case.seqLength * case.miniBatch, _sizes(case)
    operations = min(6 * K * V, 2 * case.seqLength * (K + V))  # through the state, or as attention with a solve
    gates = 1 + {"head": 1, "channel": K, "none": 0}[FAMILY.option(case, "gate")]
    keys = 2 * case.hiddenSize + heads * gates * at_least_fp32(case.dtype).itemsize // case.dtype.itemsize
    return Work(
        tokens, tokens * heads * operations, tokens * (keys + 2 * heads * V), tokens * (2 * keys + 3 * heads * V)
    )


FAMILY: Family = Family(
    name="delta",
    control="delta_naive",
    sizes=("seqLength", "hiddenSize", "miniBatch", "numHeads"),
    options={
        "valueSize": Option(None, parse_count),
        "valueHeads": Option(1, parse_count),
        "gateScale": Option(1 / 16, parse_positive),
        "gate": Option("head", one_of("head", "channel", "none")),
    },
    objection=partial(uneven_heads, "delta"),
    draw=_draw,
    reference=stepwise,
    yardsticks=(like_chunks,),
    may_cast=False,
    time_axes=dict.fromkeys(("q", "k", "v", "g", "beta", "o"), 1),
    small=few_heads,
    regimes=(
        # Long enough for a kernel that cuts time into segments, and warms each up on recent steps alone.
        long_memory(_long_memory, sizes={"seqLength": 1091, "miniBatch": 1}),
        saturated(_strong_gates),
        Regime("resets", _resets),
        Regime("repeated_keys", _repeated_keys),
        Regime("zero_beta", partial(_beta_up_to, 1)),
        Regime("large_beta", partial(_beta_up_to, 2)),
        tiny(scaled(TINY, "v")),
        *SHORT,
        replace(ODD, options={"valueSize": 7}),
        RAGGED,
    ),
    work=_work,
)
