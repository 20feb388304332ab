"""The least time that a family's operations and bytes allow on this machine."""

import contextlib
import statistics
from collections.abc import Iterable

from ..factory._case import Case
from ..factory._family import Work
from ._outcome import Outcome
from ._rates import Rates, machine_rates
from ._selection import Contest

# The rates are a library's, not the hardware's limits, and a good kernel can pass them by a little.
_SUSPECT_ABOVE = 2
_PRODUCTS_FOR_FP32 = 3  # of 16-bit halves: high·high, high·low and low·high


def least_ms(work: Work, case: Case, rates: Rates) -> dict[str, float]:
    """By phase, at the fastest unit that can serve the case's precision."""
    # fp16 has as many significant bits as tf32.
    products = 1 if case.tf32 or case.dtype.itemsize <= 2 else _PRODUCTS_FOR_FP32
    matmul = max(rates.matmul_fp32, rates.matmul_16_bit / products)

    def least(operations: int, elements: int) -> float:
        size = elements * case.dtype.itemsize
        # Even from a cold start, what a kernel writes may stay in the cache until the clock has stopped.
        cached = min(size, rates.cache_size)
        return 1e3 * max(operations / matmul, cached / rates.cache_copy + (size - cached) / rates.memory_copy)

    forward = least(work.operations, work.forward_elements)
    backward = least(2 * work.operations, work.backward_elements)
    return {"forward": forward, "inference": forward, "backward": backward, "train": forward + backward}


def beats_roofline(least: float, measured: float) -> bool:
    return least > _SUSPECT_ABOVE * measured


def record_work(contest: Contest, outcomes: Iterable[Outcome]) -> None:
    """Gives the timed outcomes their tokens and least times, so that making their rows takes no GPU."""
    timed = [outcome for outcome in outcomes if outcome.samples]
    if contest.family.work is None or not timed:
        return
    case = contest.case
    work = contest.family.work(case)
    least: dict[str, float] = {}
    # With no memory left, or a GPU that a runner broke, the times already taken are still good.
    with contextlib.suppress(RuntimeError):
        least = least_ms(work, case, machine_rates(case.device))
        if any(_is_suspect(outcome, least) for outcome in timed):
            # The machine may have been busier when its rates were measured than it is now.
            least = least_ms(work, case, machine_rates(case.device, again=True))
    for outcome in timed:
        outcome.tokens, outcome.least_ms = work.tokens, least


def _is_suspect(outcome: Outcome, least: dict[str, float]) -> bool:
    return any(
        beats_roofline(least[phase], statistics.median(times))
        for by_phase in outcome.samples.values()
        for phase, times in by_phase.items()
    )
