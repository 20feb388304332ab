"""The gla family: gated linear attention over [B, T, numHeads, H / numHeads]."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from .._values import parse_count, parse_positive
from ..ops import gla
from ..ops._gla.reference import gla_reference
from ._attention import bundle_of, by_channel, draw_gates, few_heads, in_spans, mixed_gates, one_of, uneven_heads
from ._bundle import ModelDef, at_least_fp32
from ._case import Case
from ._compilers import Function
from ._family import Family, Option, Tensors, Work
from ._peers import gpu_kernels
from ._regimes import ODD, RAGGED, SHORT, TINY, long_memory, saturated, scaled, tiny
from ._rounding import through_chunk_sums, truncated_to_tf32
from ._steps import stepwise_scan


def gla_naive_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), lambda q, k, v, gk: gla_reference(q, k, v, by_channel(gk)))


def gla_recurrent_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), partial(gla, mode="recurrent"))


def gla_chunk_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), partial(gla, mode="chunk"))


def gla_creator(**keywords: Any) -> ModelDef:
    return _bundle(Case.of(**keywords), gla)


def gla_fla_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _bundle(case, _fla("chunk", case))


def gla_fla_recurrent_creator(**keywords: Any) -> ModelDef:
    case = Case.of(**keywords)
    return _bundle(case, _fla("fused_recurrent", case))


def _fla(mode: str, case: Case) -> Function:
    name = "simple_gla" if FAMILY.option(case, "gate") == "head" else "gla"
    function: Function = getattr(gpu_kernels(f"fla.ops.{name}", "fla-core", case.device), f"{mode}_{name}")
    return function


def _bundle(case: Case, attention: Function) -> ModelDef:
    return bundle_of(attention, _draw(case))


def _draw(case: Case) -> Tensors:
    if objection := FAMILY.objection(case):
        raise ValueError(objection)
    case.reseed()
    tokens, K = (case.miniBatch, case.seqLength, case.numHeads), case.hiddenSize // case.numHeads
    q, k, v = (case.randn(*tokens, width) for width in (K, K, FAMILY.option(case, "valueSize") or K))
    gated = k if FAMILY.option(case, "gate") == "channel" else k[..., 0]
    gk = draw_gates(gated.shape, case) * FAMILY.option(case, "gateScale")
    return {"q": q, "k": k, "v": v, "gk": gk.to(case.dtype)}


def _reference(tensors: Tensors, case: Case) -> Tensors:
    return in_spans(_span, list(tensors.values()))


def _span(q: Tensor, k: Tensor, v: Tensor, gk: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """o and the last state, for tokens with time first."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    q, k, v, gk = (x.to(at_least_fp32(dtype)) for x in (q, k, v, gk))
    S = stepwise_scan(by_channel(gk).exp().expand_as(k)[..., None], k[..., None] * v[..., None, :], state)
    return ((q[..., None] * S).sum(-2) * scale).to(dtype), S[-1].clone()


def _like_chunks(tensors: Tensors, case: Case) -> Tensors:
    """A chunked kernel takes its decays from running sums of gates, and its products on tensor cores."""
    operands = {name: tensors[name] for name in "qkv"}
    if case.tf32:
        operands = {name: x + (truncated_to_tf32(x.detach()) - x.detach()) for name, x in operands.items()}
    return _reference(operands | {"gk": through_chunk_sums(tensors["gk"], 1)}, case)


def _mixed_gates(tensors: Tensors, case: Case) -> Tensors:
    return {"gk": mixed_gates(tensors["gk"].float() / FAMILY.option(case, "gateScale"))}


def _work(case: Case) -> Work:
    tokens, K = case.seqLength * case.miniBatch, case.hiddenSize // case.numHeads
    rows, V = tokens * case.numHeads, FAMILY.option(case, "valueSize") or K
    operations = min(4 * K * V, case.seqLength * (K + V))  # through the state, or as attention
    keys = 2 * K + (K if FAMILY.option(case, "gate") == "channel" else 1)
    return Work(tokens, rows * operations, rows * (keys + 2 * V), rows * (2 * keys + 3 * V))


FAMILY: Family = Family(
    name="gla",
    control="gla_naive",
    sizes=("seqLength", "hiddenSize", "miniBatch", "numHeads"),
    options={
        "valueSize": Option(None, parse_count),
        "gateScale": Option(1 / 16, parse_positive),
        "gate": Option("channel", one_of("channel", "head")),
    },
    objection=partial(uneven_heads, "gla"),
    draw=_draw,
    reference=_reference,
    yardsticks=(_like_chunks,),
    may_cast=False,
    time_axes=dict.fromkeys(("q", "k", "v", "gk", "o"), 1),
    small=few_heads,
    regimes=(
        long_memory(scaled(1 / 256, "gk")),
        saturated(_mixed_gates),
        tiny(scaled(TINY, "v")),
        *SHORT,
        replace(ODD, options={"valueSize": 7}),
        RAGGED,
    ),
    work=_work,
)
