"""Measures one family's case in this process, as plain data."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import pandas as pd

from ..._unsupported import Unsupported
from .._core.comparison import Comparison
from .._core.contexts import DummyContext, ScriptSettings
from .._core.outcome import Outcome
from .._data.frames import CASE_TYPES, result_frame
from .._data.saved import Record
from .._timing.benchmark import Watch, benchmark_comparison
from .._timing.rounds import Sampling
from .task import Loss, Settings, Tell


def measure(
    comparison: Comparison,
    settings: Settings,
    lost: Mapping[str, Loss],
    progress: Tell,
    watch: Watch,
    unverified: str = "",
) -> Record:
    """Runners in `lost` do not run, and get the status of their loss. `unverified` is as a Task's."""
    outcomes = {
        runner.name: Outcome(runner, runner is comparison.control, loss.status, [loss.note], traceback=loss.traceback)
        for runner in comparison.runners
        if (loss := lost.get(runner.name))
    }
    if others := [runner for runner in comparison.runners if runner.name not in lost]:
        if comparison.control.name in lost:  # It keeps its place, or the next runner would become the control.
            others.insert(0, replace(comparison.control, creator=_decline, context=DummyContext))
        sampling, remaining = Sampling(**settings.sampling), replace(comparison, runners=others)
        verified = settings.verified and not unverified
        with ScriptSettings(**settings.script).applied():
            measured = benchmark_comparison(remaining, sampling, settings.inference, verified, progress, watch)
        for outcome in measured if unverified else ():
            outcome.notes.append(f"not verified: {unverified}")
        outcomes = {outcome.runner.name: outcome for outcome in measured} | outcomes
    watch(None)

    ordered = [outcomes[runner.name] for runner in comparison.runners]
    rows = result_frame([(comparison, ordered)], settings.inference).to_dict("records")
    return {
        "rows": [{column: _or_null(cell) for column, cell in row.items()} for row in rows],
        "samples": {outcome.runner.name: outcome.samples for outcome in ordered},
        "tracebacks": [outcome.traceback for outcome in ordered if outcome.traceback],
        **({"unverified": unverified} if unverified else {}),
    }


def frame_of(records: Iterable[Record]) -> pd.DataFrame:
    """The result frame again."""
    # Through float64, which an empty cell would bring about, a large seed would lose digits.
    frame = pd.DataFrame([row for record in records for row in record["rows"]], dtype=object)
    whole = [name for name in frame if name in CASE_TYPES or pd.api.types.infer_dtype(frame[name]) == "integer"]
    return frame.astype(dict.fromkeys(whole, "Int64")).infer_objects()


def outcomes_of(comparison: Comparison, record: Record) -> list[Outcome]:
    """With their samples alone."""
    return [Outcome(runner, samples=record["samples"][runner.name]) for runner in comparison.runners]


def _decline(**keywords: Any) -> NoReturn:
    raise Unsupported("the control was lost")


def _or_null(cell: Any) -> Any:
    return None if pd.isna(cell) or (isinstance(cell, float) and math.isinf(cell)) else cell
