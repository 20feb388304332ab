"""What `fastrnn.verify` passes, fails and finds inconclusive."""

import copy
import random
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fastrnn

from .api_helpers import cumsum, failures, running_sum


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_another_summation_order_passes(hardware, dtype):
    verdict = fastrnn.verify(cumsum, running_sum, (torch.randn(12, 30, dtype=dtype, device=hardware),))
    assert (verdict.status, verdict.passed) == ("pass", True), verdict
    assert set(verdict.frame.query("regime == 'default'")["tensor"]) == {"output", "grad x"}


@given(st.integers(1, 9), st.integers(1, 5), st.integers(-20, 20))
def test_any_shape_and_scale_tells_honest_from_wrong(T, width, exponent):
    x = torch.randn(T, width) * 2.0**exponent
    assert fastrnn.verify(cumsum, running_sum, x, regime="default").status == "pass"
    assert fastrnn.verify(lambda x: cumsum(x) * 1.001, running_sum, x, regime="default").status == "fail"


def test_a_reference_that_casts_to_fp32_still_gives_a_float64_oracle():
    def casting(x):
        return running_sum(x.float()).to(x.dtype)

    verdict = fastrnn.verify(casting, casting, (torch.randn(300, 20),), regime="default")
    assert verdict.passed
    assert verdict.frame["error"].min() > 2**-24


def test_a_yardstick_excuses_its_own_rounding_but_must_be_the_same_function():
    def from_sigmoid(x):
        return 2 * torch.sigmoid(2 * x) - 1

    x = torch.randn(500) / 1000
    assert fastrnn.verify(from_sigmoid, torch.tanh, x).status == "fail"
    assert fastrnn.verify(from_sigmoid, torch.tanh, x, yardsticks=[from_sigmoid]).passed
    with pytest.raises(ValueError, match=r"yardsticks\[0\] is not the reference's function"):
        fastrnn.verify(torch.sigmoid, torch.tanh, x, yardsticks=[torch.sigmoid])


def test_chaos_is_inconclusive_and_no_pass():
    def chaotic(x):
        for _ in range(60):
            x = 3.99 * x * (1 - x)
        return x

    x = torch.rand(200)
    verdict = fastrnn.verify(chaotic, chaotic, x)
    assert (verdict.status, verdict.passed) == ("inconclusive", False)
    with pytest.raises(AssertionError, match="inconclusive"):
        fastrnn.assert_matches(chaotic, chaotic, x)


def test_a_backward_that_spoils_what_it_saved_fails_the_second_time():
    class Spoiling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone()

    verdict = fastrnn.verify(Spoiling.apply, torch.sin, torch.randn(9))
    assert set(verdict.frame.query("verdict == 'fail'")["regime"]) == {"second_backward"}


def test_a_random_reference_is_no_pass():
    verdict = fastrnn.verify(F.dropout, F.dropout, torch.randn(50))
    assert verdict.status == "inconclusive"
    assert "draws random numbers" in str(verdict)


def doubling(forward=lambda x: 2 * x, backward=lambda grad: 2 * grad):
    methods = {"forward": lambda ctx, x: forward(x), "backward": lambda ctx, grad: backward(grad)}
    return type("Doubling", (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()}).apply


def failed_regimes(candidate):
    return set(fastrnn.verify(candidate, lambda x: 2 * x, torch.randn(6, 8)).frame.query("verdict == 'fail'")["regime"])


def test_a_backward_that_remembers_its_result_or_shares_its_buffer_fails():
    first, workspace = {}, torch.empty(6, 8)
    assert "fresh" in failed_regimes(doubling(backward=lambda grad: first.setdefault(0, 2 * grad).clone()))
    assert failed_regimes(doubling(backward=lambda grad: workspace.copy_(2 * grad).detach())) == {"second_forward"}


def test_an_empty_like_that_is_filled_as_if_contiguous_fails():
    def kernel(x):
        y = torch.empty_like(x)
        y.as_strided([y.numel()], [1]).copy_(2 * x.contiguous().flatten())
        return y

    assert failed_regimes(doubling(kernel)) == failed_regimes(doubling(backward=kernel)) == {"transposed"}


@pytest.mark.parametrize("mask", [-1e4, -1e9, "least", -torch.inf])
def test_a_mask_in_the_output_hides_nothing(mask):
    def masked(x, offset=0):
        return (x.sin() + offset).masked_fill(x < 0, torch.finfo(x.dtype).min if mask == "least" else mask)

    x = torch.randn(6, 8)
    fastrnn.assert_matches(masked, masked, x)
    assert failures(fastrnn.verify(partial(masked, offset=1e-4), masked, x)) == {"output"}
    assert failures(fastrnn.verify(lambda x: x.sin().masked_fill(x < 0, 0), masked, x)) == {"output"}


def test_a_gradient_that_cancels_to_zero_passes():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    fastrnn.assert_matches(copy.deepcopy(reference), reference, torch.randn(16, 3))

    def centred(x, bias):
        return (y := x + bias) - y.mean(0)

    def in_any_order(x, bias):
        order = torch.tensor(random.sample(range(len(x)), len(x)))
        return centred(x[order], bias)[order.argsort()]

    fastrnn.assert_matches(in_any_order, centred, (torch.randn(15, 40), torch.randn(40)))


def test_a_zero_gradient_may_be_as_far_off_as_the_others():
    def reference(x, gate):
        return running_sum(x) + 0 * gate

    def with_gate_gradient(size):
        return lambda x, gate: running_sum(x) + size * (gate - gate.detach())

    inputs = torch.randn(2, 400, 8).unbind()
    verdicts = [fastrnn.verify(with_gate_gradient(size), reference, inputs, regime="default") for size in (8e-6, 1e-3)]
    assert [failures(verdict) for verdict in verdicts] == [set(), {"grad gate"}]


def test_a_gradient_that_the_reference_stops_must_be_stopped():
    def reference(x):
        return x.sin(), x.cos().detach()

    assert fastrnn.verify(reference, reference, torch.randn(9)).passed
    assert failures(fastrnn.verify(lambda x: (x.sin(), x.cos()), reference, torch.randn(9))) == {"grad x"}
