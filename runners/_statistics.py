"""Medians with distribution-free intervals."""

import functools
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Estimate(NamedTuple):
    median: float
    low: float | None
    high: float | None

    def is_within(self, share: float) -> bool:
        return self.low is not None and self.high is not None and self.high - self.low <= 2 * share * self.median


def estimate(samples: Sequence[float]) -> Estimate:
    """The median and its 95% order-statistic interval, which takes at least six samples."""
    ordered = sorted(samples)
    rank = _lower_rank(len(ordered))
    low, high = (ordered[rank - 1], ordered[-rank]) if rank else (None, None)
    return Estimate(statistics.median(ordered), low, high)


def speedup(control: Sequence[float], runner: Sequence[float]) -> Estimate:
    """From ratios within each round, so that drift in the machine cancels."""
    return estimate([theirs / ours for theirs, ours in zip(control, runner, strict=True)])


@functools.cache
def _lower_rank(count: int) -> int:
    from scipy.stats import binom  # A second to import, which `test` and bad command lines need not pay.

    return int(binom.ppf(0.025, count, 0.5))
