"""Rounding is never called wrong, and a fault is never excused as rounding. measure_rounding.py tries many more."""

import pytest
import torch

import fastrnn
from fastrnn import test

from ...planted.forms import FORMS, decayed, decayed_in_chunks, gated, log_gates


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_honest_forms_pass(hardware, form, dtype):
    candidate, reference, makers = FORMS[form]
    verdict = fastrnn.verify(candidate, reference, [make(9, 3, 7).to(hardware, dtype) for make in makers])
    assert verdict.passed, verdict


def test_a_long_sum_in_order_passes():
    candidate, reference, _ = FORMS["running sum in order"]
    assert fastrnn.verify(candidate, reference, torch.randn(2000, 1, 16), regime="default").passed


def test_pytorchs_own_lstm_passes_when_saturated():
    sizes = "--seqLength 16 --inputSize 16 --hiddenSize 16 --miniBatch 6 --regime saturated --strict"
    assert test.main(["--rnns", "cudnn", "--device", "cpu", *sizes.split()]) == 0


@pytest.mark.parametrize("regime", [None, "default"])
def test_unexplained_rounding_is_inconclusive_and_says_what_to_declare(regime):
    def chunked(log_gate, x):
        return decayed_in_chunks(log_gate, x, 64)

    inputs = log_gates(64, 2, 8) * 4, torch.randn(64, 2, 8)
    verdict = fastrnn.verify(chunked, decayed, inputs, regime=regime)
    assert verdict.status == "inconclusive" and "yardsticks=" in verdict.report
    assert fastrnn.verify(chunked, decayed, inputs, regime=regime, yardsticks=[chunked]).passed


def with_a_half_state(a, x):
    h, states = torch.zeros_like(x[0]), []
    for a_t, x_t in zip(a, x, strict=True):
        states.append(h := a_t * h.half().to(x.dtype) + x_t)
    return torch.stack(states)


@pytest.mark.parametrize(
    "candidate",
    [
        lambda a, x: gated(a, x) * (1 + 3e-5),
        lambda a, x: gated(a, x) + 1e-4 * torch.randn_like(x),
        lambda a, x: gated(a, x) + 1e-3 * (x.detach() * 1e9).float().sin(),
        with_a_half_state,
    ],
    ids=["small and steady", "random", "noise that stays in float64", "undeclared fp16"],
)
def test_these_are_no_rounding(candidate):
    inputs = torch.rand(30, 2, 8), torch.randn(30, 2, 8)
    assert fastrnn.verify(candidate, gated, inputs, regime="default").status == "fail"


@pytest.mark.parametrize("runs_in_float64", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_a_gradient_that_vanishes_keeps_the_rounding_of_its_terms(seed, runs_in_float64):
    def candidate(*inputs):
        assert runs_in_float64 or inputs[0].dtype == torch.float32  # as a kernel would
        return torch.nn.functional.scaled_dot_product_attention(*inputs)

    torch.manual_seed(seed)
    verdict = fastrnn.verify(candidate, lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, [*torch.randn(3, 1, 2, 8, 16)])
    assert verdict.passed, verdict


def test_a_cast_to_8_bits_is_a_fault_in_bf16():
    def candidate(x):
        return x + (x.to(torch.float8_e4m3fn).to(x.dtype) - x).detach()

    assert fastrnn.verify(candidate, torch.clone, torch.randn(200).bfloat16(), regime="default").status == "fail"


def test_a_pass_names_the_regimes_that_rounding_left_unjudged():
    verdict = fastrnn.verify(gated, gated, [torch.rand(400, 2, 4).bfloat16(), torch.randn(400, 2, 4).bfloat16()])
    assert verdict.passed
    assert "rounding could hide a fault in regime long_memory" in verdict.report


def test_a_failure_opens_with_the_error_that_dwarfs_the_others():
    def candidate(x):
        return x * (1 + 2e-5) + (x - x.detach())

    assert "fail: grad " in fastrnn.verify(candidate, torch.clone, torch.randn(200)).report
