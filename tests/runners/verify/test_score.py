import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.factory._case import ROUNDOFF
from fastrnn.runners._core.outcome import Norms
from fastrnn.runners._verify.score import Exact, distance, score

U = 2**-24
ONES = torch.ones(100, dtype=torch.float64)


def verdict(candidate, oracle=ONES, honest=0.0, tf32=False):
    yardsticks, roundoff = [Norms(0, 0), Norms(honest, honest)], ROUNDOFF["tf32" if tf32 else "fp32"]
    return score("y", candidate, Exact.of(oracle, torch.float32), yardsticks, roundoff).verdict


def test_the_limit_is_four_times_the_worst_yardstick_plus_rounding():
    assert [verdict(ONES.float() + ulps * U) for ulps in (4, 6)] == ["pass", "fail"]
    assert [verdict(ONES.float() + error, honest=1e-3) for error in (3.9e-3, 4.1e-3)] == ["pass", "fail"]
    assert [verdict(ONES.float() + error, tf32=True) for error in (1.9e-3, 2e-3)] == ["pass", "fail"]


def test_one_bad_element_fails_on_the_max_norm():
    candidate = ONES.float()
    candidate[7] += 5e-3
    assert verdict(candidate, honest=1e-3) == "fail"


def test_a_loose_allowance_is_inconclusive_not_a_pass():
    assert [verdict(ONES.float(), honest=honest) for honest in (0.02, 0.03)] == ["pass", "inconclusive"]
    assert verdict(ONES.float(), honest=torch.inf) == "inconclusive"
    assert verdict(ONES.float() * 3, honest=0.03) == "fail"


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_values_that_are_not_finite(poison):
    poisoned = ONES.clone()
    poisoned[3] = poison
    assert verdict(poisoned.float(), honest=torch.inf) == "fail"
    assert verdict(poisoned.float(), poisoned) == "inconclusive"


def test_a_zero_oracle_allows_only_zero():
    assert [verdict(torch.full((100,), value), 0 * ONES) for value in (0.0, 1e-30)] == ["pass", "fail"]


@given(st.integers(-30, 30), st.sampled_from([torch.float32, torch.complex64]))
def test_verdicts_do_not_depend_on_scale(exponent, dtype):
    oracle = torch.randn(50, dtype=torch.promote_types(dtype, torch.float64)) * 10.0**exponent
    exact, honest = Exact.of(oracle, dtype), [distance(oracle.to(dtype), oracle)]
    checks = [score("y", (oracle * factor).to(dtype), exact, honest, U) for factor in (1, 1 + 1e-5)]
    assert [check.verdict for check in checks] == ["pass", "fail"]
