import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binom

from fastrnn.runners._timing.rounds import run_rounds
from fastrnn.runners._timing.statistics import estimate, paired_ratios, speedup


def test_order_statistics():
    assert estimate([5, 1, 4, 2, 3]) == (3, None, None)
    assert estimate([6, 5, 1, 4, 2, 3]) == (3.5, 1, 6)
    assert estimate(range(1, 101)) == (50.5, 40, 61)


def test_the_interval_starts_at_the_binomial_quantile():
    counts = [*range(6, 400), 1000, 54321]
    assert [estimate(range(1, count + 1)).low for count in counts] == binom.ppf(0.025, counts, 0.5).tolist()


def test_intervals_cover_the_true_median():
    draw = random.Random(0)
    intervals = [estimate([draw.lognormvariate(0, 1) for _ in range(30)]) for _ in range(1000)]
    assert 930 <= sum(low <= 1 <= high for _, low, high in intervals) <= 985


@given(st.lists(st.floats(0.01, 100), min_size=6, max_size=50))
def test_drift_shared_by_a_round_cancels(drift):
    assert estimate(paired_ratios([3 * time for time in drift], drift)) == pytest.approx((3, 3, 3))


def test_a_steady_difference_as_small_as_placement_makes_is_not_significant():
    def interval(control, runner):
        return speedup([control] * 100, [runner] * 100)[1:]

    assert interval(0.0300, 0.0302)[1] > 1
    assert interval(10, 10.02)[1] > 1
    assert interval(10, 10.1)[1] < 1
    assert interval(10, 10) == (1, 1)


def test_every_round_has_every_runner_in_a_changing_order():
    calls = []
    samplers = {name: lambda name=name: calls.append(name) or {"forward": 1.0} for name in "abc"}
    run_rounds(samplers, "a", 100, 0, on_failure=None)
    orders = {tuple(calls[start : start + 3]) for start in range(0, 300, 3)}
    assert len(calls) == 300
    assert len(orders) > 3
    assert orders <= set(itertools.permutations("abc"))


def test_stopping():
    def rounds(spread, seconds):
        draw = random.Random(0)
        samplers = dict.fromkeys("ab", lambda: {"forward": draw.uniform(1, 1 + spread)})
        return len(run_rounds(samplers, "a", None, seconds, on_failure=None)["b"]["forward"])

    assert rounds(0, seconds=1000) == 12
    assert rounds(0.3, seconds=1000) > 100
    assert rounds(0.3, seconds=0) == 6
