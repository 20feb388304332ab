"""Interleaved sampling: each round times every runner once, in random order."""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ..._defaults import BUDGET_SECONDS, WARM_CALL
from .._core.outcome import Samples
from .clocks import Sampler
from .statistics import estimate, paired_ratios

_FEWEST_ROUNDS = 6  # that have an interval
_FIRST_LOOK = 12
_PRECISION = 0.01
_TICK_MS = 1e-6  # A graph with nothing in it can end within one tick, and ratios divide by the time.


@dataclass(frozen=True)
class Sampling:
    warmup: int = WARM_CALL
    nloops: int | None = None
    budget: float = BUDGET_SECONDS


def run_rounds(
    samplers: Mapping[str, Sampler],
    control: str,
    nloops: int | None,
    seconds: float,
    on_failure: Callable[[str, Exception], None],
    before_round: Callable[[], None] = lambda: None,
) -> dict[str, Samples]:
    """Takes `nloops` rounds, or else stops on interval width or `seconds`, never on significance.

    A runner that raises loses its samples, and the others go on.
    """
    samples: dict[str, Samples] = {name: {} for name in samplers}
    order = random.Random()
    deadline = time.perf_counter() + seconds
    rounds, next_look = 0, _FIRST_LOOK
    while samples and rounds != nloops:
        if nloops is None and rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        if nloops is None and rounds == next_look:
            if _are_precise(samples, control):
                break
            next_look += next_look // 2
        before_round()
        for name in order.sample(list(samples), len(samples)):
            try:
                times = samplers[name]()
            except Exception as error:
                on_failure(name, error)
                del samples[name]
                continue
            for phase, milliseconds in times.items():
                samples[name].setdefault(phase, []).append(max(milliseconds, _TICK_MS))
        rounds += 1
    return samples


def _are_precise(samples: dict[str, Samples], control: str) -> bool:
    for name, by_phase in samples.items():
        for phase, times in by_phase.items():
            theirs = samples.get(control, {}).get(phase) if name != control else None
            median, low, high = estimate(paired_ratios(theirs, times) if theirs else times)
            if low is None or high is None or high - low > 2 * _PRECISION * median:
                return False
    return True
