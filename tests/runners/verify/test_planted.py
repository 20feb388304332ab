"""The verifier against the catalogue of faults and honest variants. measure_verifier.py runs it over more seeds."""

import dataclasses

import pytest

from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._verify.trials import Scope
from fastrnn.runners._verify.verdict import verify_all

from ...planted import FAULTS, HONEST, case_of


def groups(variants):
    found = {}
    for variant in variants:
        found.setdefault(f"{variant.group}-{variant.kind}", []).append(variant)
    return [pytest.param(group, id=name) for name, group in found.items()]


def outcomes(variants, precision="fp32", device="cpu", regimes=(), seed=0):
    case = case_of(precision, seed, device, **variants[0].keywords)
    found = verify_all(Comparison([variant.runner() for variant in variants], case), Scope(regimes=regimes))
    return {outcome.runner.name: outcome for outcome in found}


def statuses(variants, *arguments, **keywords):
    return {name: outcome.status for name, outcome in outcomes(variants, *arguments, **keywords).items()}


def named(description):
    return [variant for variant in FAULTS if str(variant) == description]


@pytest.mark.parametrize("variants", groups(FAULTS))
def test_every_fault_is_caught_in_fp32(variants):
    assert statuses(variants) == {variant.name: "wrong" for variant in variants}


@pytest.mark.parametrize("variants", groups(HONEST))
def test_honest_variants_pass_in_fp32(variants):
    assert statuses(variants) == {variant.name: "ok" for variant in variants}


@pytest.mark.parametrize(
    ("group", "precision"),
    [("gla-1", "fp16"), ("gla-1", "bf16"), ("delta-1", "fp16"), ("delta-1", "bf16"), ("delta-1-channel", "bf16")],
)
def test_honest_attention_passes_in_sixteen_bits(hardware, precision, group):
    variants = [variant for variant in HONEST if variant.group == group]
    assert set(statuses(variants, precision, hardware).values()) == {"ok"}


@pytest.mark.parametrize(
    ("fault", "precision", "regime"),
    [
        ("gla: gradient scaled by 1.01", "bf16", "fp32"),
        ("gla: hidden clamp", "fp32", "saturated"),
        ("gla: wrong at T = 1", "fp32", "T1"),
        ("gla: unmasked tail of an odd width", "fp32", "odd"),
        ("delta: beta clamped to 1", "bf16", "large_beta"),
        ("delta: division by beta", "bf16", "zero_beta"),
        ("delta: gate clamped at -10", "bf16", "resets"),
        ("delta: history beyond 512 steps dropped", "bf16", "long_memory"),
        ("delta: inverse from 8 terms of its series", "bf16", "repeated_keys"),
        ("delta: overflow under saturated gates, gate=channel", "bf16", "saturated"),
        ("delta: g's gradient scaled by 1.02", "bf16", "fp32"),
        ("scan: strides ignored", "fp32", "strided"),
        ("scan: result cached from an earlier call", "fp32", "fresh"),
        ("scan: saved tensors overwritten by a second forward", "fp32", "second_forward"),
        ("lstm: tanh from a sigmoid", "fp32", "tiny"),
        ("lstm: hidden clamp", "fp32", "long_memory"),
    ],
)
def test_a_regime_finds_what_the_requested_case_hides(hardware, fault, precision, regime):
    (outcome,) = outcomes(named(fault), precision, hardware, ("default", regime)).values()
    assert outcome.first_failure.regime == regime


def test_a_sigmoid_from_tanh_is_honest_under_saturated_gates():
    variants = [variant for variant in HONEST if variant.name == "sigmoid from tanh"]
    assert statuses(variants, regimes=("saturated",), seed=3) == {"sigmoid from tanh": "ok"}


def test_unwritten_memory_is_poisoned(hardware):
    (outcome,) = outcomes(named("scan: output partly unwritten"), device=hardware).values()
    assert "NaN" in outcome.first_failure.note


def test_a_runner_that_refuses_odd_widths_is_still_tried_on_a_ragged_length():
    errors = pytest.importorskip("triton.compiler.errors")
    (variant,) = named("gla: ragged last chunk dropped")

    def picky(q, *others):
        if q.shape[-1] % 16:
            raise errors.CompilationError("source", None, None) from AssertionError("K must be at least 16")
        return variant.make()(q, *others)

    (outcome,) = outcomes([dataclasses.replace(variant, make=lambda: picky)]).values()
    assert outcome.first_failure.regime == "ragged"
    assert "not tried in regime odd: CompilationError: K must be at least 16" in " ".join(outcome.notes)
