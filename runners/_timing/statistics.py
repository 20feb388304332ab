"""Medians with distribution-free intervals."""

import bisect
import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# Where a runner's buffers and graphs lie in memory shifts all its samples alike, so more rounds do not average it out.
_BIAS_SHARE, _BIAS_MS = 0.0025, 0.0003


class Estimate(NamedTuple):
    median: float
    low: float | None
    high: float | None


def estimate(samples: Sequence[float]) -> Estimate:
    """The median and its 95% order-statistic interval, which takes at least six samples."""
    ordered = sorted(samples)
    rank = _lower_rank(len(ordered))
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (None, None)
    return Estimate(statistics.median(ordered), low, high)


def paired_ratios(control: Sequence[float], runner: Sequence[float]) -> list[float]:
    """Within each round, so that drift in the machine cancels."""
    return [theirs / ours for theirs, ours in zip(control, runner, strict=True)]


def speedup(control: Sequence[float], runner: Sequence[float]) -> Estimate:
    """From times in milliseconds. The interval is never narrower than two builds of one runner differ by."""
    median, low, high = estimate(paired_ratios(control, runner))
    if low is None or high is None or list(control) == list(runner):
        return Estimate(median, low, high)
    bias = 1 + _BIAS_SHARE + _BIAS_MS / min(map(statistics.median, (control, runner)))
    return Estimate(median, min(low, median / bias), max(high, median * bias))


@functools.cache
def _lower_rank(count: int) -> int:
    """The 2.5% quantile of the heads in so many fair tosses. scipy.stats would take a second more to import."""
    from scipy.special import bdtr  # Only now, since `test` and most reports need no interval.

    return bisect.bisect_left(range(count), 0.025, key=lambda heads: bdtr(heads, count, 0.5))
