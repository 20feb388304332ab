"""Verdicts as a frame, and as text for a terminal."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd
from tabulate import tabulate

from .._core.columns import RUNNER_AND_CASE
from .._core.outcome import GRADIENT, Check, Outcome, Place
from .._data.frames import CASE_TYPES, Results, case_cells

_CHECK_COLUMNS = [
    *RUNNER_AND_CASE,
    *("regime", "tensor", "error", "allowed", "verdict", "note", "worst_index", "first_step"),
]
VERDICTS = {"ok": "pass", "wrong": "fail", "inconclusive": "inconclusive"}
_ROUNDING_SIZED = 0.02  # a few roundings to bf16
_ROUNDING_HINT = (
    "the error is small: if the code computes in fewer digits than its tensors have, declare precision=; if it "
    "approximates on purpose, pass an honest form of that algorithm in yardsticks="
)


def check_frame(results: Results) -> pd.DataFrame:
    """One row for each runner, regime and tensor. A runner that did not reach a verdict has one with its status."""
    rows = []
    for comparison, outcomes in results:
        for outcome in outcomes:
            case = case_cells(comparison, outcome)
            rows += [case | _check_cells(check) for check in outcome.checks]
            if outcome.status not in VERDICTS:
                rows.append(case | {"verdict": outcome.status, "note": "; ".join(outcome.notes)})
    types = CASE_TYPES | {"first_step": "Int64", "error": "float64", "allowed": "float64"}
    return pd.DataFrame(rows, columns=_CHECK_COLUMNS).astype(types)


def check_table(outcome: Outcome, repeat: Callable[[str], str] | None = None) -> str:
    """Each tensor's error, and then the verdict."""
    return "\n".join([*(_table(outcome) if outcome.checks else []), verdict_text(outcome, repeat)])


def summary(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(VERDICTS.get(outcome.status, outcome.status) for outcome in outcomes)
    return ", ".join(f"{count} {verdict}" for verdict, count in counts.items())


def verdict_text(outcome: Outcome, repeat: Callable[[str], str] | None = None) -> str:
    """One line, and more for a failure. `repeat` says how to run one regime again."""
    remarks = outcome.notes + outcome.untried * (outcome.status != "wrong")
    reasons = f": {'; '.join(remarks)}" if remarks else ""
    lines = [f"{outcome.runner.name}: {VERDICTS.get(outcome.status, outcome.status)}{reasons}"]
    if failure := outcome.first_failure:
        details = _describe_place(failure.place, failure.tensor.startswith(GRADIENT)) if failure.place else []
        failures = [check for check in outcome.checks if check.verdict == "fail"]
        if all(map(_is_rounding_sized, failures)):
            details.append(_ROUNDING_HINT)
        if repeat:
            details.append(f"to repeat it: {repeat(failure.regime)}")
        lines += [f"  {line}" for line in details]
    return "\n".join(lines)


def _table(outcome: Outcome) -> list[str]:
    """Every tensor at the requested size. Of another regime, those that fail, or else the worst."""
    by_regime: dict[str, list[Check]] = {}
    for check in outcome.checks:
        by_regime.setdefault(check.regime, []).append(check)
    rows = []
    for regime, checks in by_regime.items():
        if regime != "default":
            checks = [check for check in checks if check.verdict == "fail"] or [max(checks, key=lambda c: c.severity)]
        for check in checks:
            from_control = outcome.from_control.get(check.tensor) if regime == "default" else None
            numbers = ("" if x is None else f"{x:.1e}" for x in (check.error, check.allowed, from_control))
            rows.append([regime, check.tensor, *numbers, check.verdict])
    headers = ["regime", "tensor", "error", "allowed", "vs control" if outcome.from_control else "", "verdict"]
    return [f"  {line}" for line in tabulate(rows, headers, "plain", disable_numparse=True).splitlines()]


def _check_cells(check: Check) -> dict[str, Any]:
    cells = {name: getattr(check, name) for name in ("regime", "tensor", "error", "allowed", "verdict", "note")}
    if check.place:
        step = _first_step(check.place, check.tensor.startswith(GRADIENT))
        cells |= {"worst_index": str(list(check.place.worst)), "first_step": step}
    return cells


def _is_rounding_sized(check: Check) -> bool:
    return check.error is not None and bool(check.allowed) and (check.error <= _ROUNDING_SIZED or check.excess <= 2)


def _first_step(place: Place, is_gradient: bool) -> int | None:
    """Gradients flow from the end, so there it is the last index."""
    return None if place.time_axis is None else place.spans[place.time_axis][is_gradient]


def _describe_place(place: Place, is_gradient: bool) -> list[str]:
    if not place.shape:
        return []
    slices = (
        ":" if (first, last) == (0, size - 1) else str(first) if first == last else f"{first}:{last + 1}"
        for (first, last), size in zip(place.spans, place.shape, strict=True)
    )
    lines = [f"worst at index {list(place.worst)}; wrong within [{', '.join(slices)}] of shape {list(place.shape)}"]
    if (step := _first_step(place, is_gradient)) is not None:
        line = f"first wrong at step {step}" + (", going backward from the end" if is_gradient else "")
        border = step + is_gradient
        if border % 8 == 0 and 0 < border < place.shape[place.time_axis or 0]:
            line += f": a border between chunks of {border & -border} steps or fewer?"
        lines.append(line)
    return lines
