"""Outcomes as pandas frames. Every table and file is a view of one of these."""

import statistics
from collections.abc import Iterable
from typing import Any

import pandas as pd

from .._core import columns
from .._core.columns import Caveat
from .._core.comparison import Comparison
from .._core.outcome import Outcome
from .._select.options import option_texts
from .._timing.clocks import clocks, phases
from .._timing.roofline import beats_roofline
from .._timing.statistics import estimate, speedup
from .environment import environment

Results = Iterable[tuple[Comparison, list[Outcome]]]

CASE_TYPES = {name: "Int64" for name in columns.CASE if name in columns.WHOLE_NUMBERS}
_TIMES = [*columns.TIME, *columns.SPREAD]


def result_frame(results: Results, inference: bool) -> pd.DataFrame:
    """One row for each runner, phase and clock of one case. In a CSV, the runner that speedups are over leads."""
    pairs = [(comparison, outcome) for comparison, outcomes in results for outcome in outcomes]
    by_name = {outcome.runner.name: outcome for _, outcome in pairs}
    rows = [
        case_cells(comparison, outcome)
        | _timing_cells(outcome, by_name[comparison.baseline], phase, clock, comparison.versus)
        | environment(comparison.case.device)
        for comparison, outcome in sorted(pairs, key=lambda pair: pair[1].runner.name != pair[0].versus)
        for phase in phases(inference)
        for clock in clocks(comparison.case.device)
    ]
    frame = pd.DataFrame(rows)
    frame = frame.reindex(columns=[*columns.RESULT, *(name for name in frame if name not in columns.RESULT)])
    return frame.astype(dict.fromkeys(columns.WHOLE_NUMBERS, "Int64") | dict.fromkeys(columns.NUMBERS, "float64"))


def case_cells(comparison: Comparison, outcome: Outcome) -> dict[str, Any]:
    case = comparison.case
    return {
        "name": outcome.runner.name,
        "family": comparison.family.name,
        "control": comparison.control.name,
        "backend": outcome.backend,
        "device": str(case.device),
        "dtype": case.precision,
        **{size: getattr(case, size) for size in comparison.family.sizes},
        "options": " ".join(option_texts(case.options)),
        "seed": case.seed,
    }


def _timing_cells(outcome: Outcome, control: Outcome, phase: str, clock: str, versus: str | None) -> dict[str, Any]:
    cells: dict[str, Any] = {"phase": phase, "clock": clock, "status": outcome.status, "max_error": outcome.max_error}
    notes = [*outcome.notes, *filter(None, [outcome.clock_notes.get(clock)])]
    caveats = [*dict.fromkeys(outcome.caveats), *outcome.clock_caveats.get(clock, [])]
    ours, theirs = (side.samples.get(clock, {}).get(phase) for side in (outcome, control))
    if ours:
        spread = statistics.stdev(ours) if len(ours) > 1 else None
        cells |= zip(_TIMES, (*estimate(ours), statistics.fmean(ours), spread), strict=True)
        cells |= {"samples": len(ours), "peak_mib": outcome.peak_mib.get(phase), "first_call_ms": outcome.first_call_ms}
        median, least = cells["median_ms"], outcome.least_ms.get(phase)
        if outcome.tokens:
            cells["tokens_per_s"] = 1e3 * outcome.tokens / median
        if least:
            cells["roofline"] = least / median
            if beats_roofline(least, median):
                notes.append("beats the roofline, so it may be skipping work")
                caveats.append(Caveat.TOO_FAST)
        if theirs and outcome.status != "wrong":
            cells |= zip(columns.SPEEDUP, speedup(theirs, ours), strict=True)
            if control.status == "wrong":
                notes.append(f"the control, {control.runner.name}, is wrong")
                caveats.append(Caveat.WRONG_CONTROL)
        elif versus and not theirs:
            notes.append(f"the control, {versus}, has no time here")
            caveats.append(Caveat.WRONG_CONTROL)
    return cells | {"note": "; ".join(notes), "caveats": " ".join(caveats), "versus": versus or ""}
