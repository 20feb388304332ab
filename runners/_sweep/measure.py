"""Measures one task in this process, as plain data, under a watchdog."""

import math
import time
import traceback
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import pandas as pd
import torch

from ..._unsupported import Unsupported
from .._core.comparison import Comparison
from .._core.contexts import DummyContext, ScriptSettings
from .._core.errors import gist
from .._core.outcome import Outcome
from .._data.frames import CASE_TYPES, result_frame
from .._data.saved import Record
from .._timing.benchmark import Watch, benchmark_together
from .._timing.rounds import Sampling
from .supervisor import Heartbeat
from .task import Failure, Log, Settings, Task

# The oracle runs step by step in float64, and may honestly take far longer than any runner.
_SHARED_TIMEOUTS, _LEAST_SHARED_SECONDS = 10, 60


def measure(group: Sequence[Comparison], task: Task, settings: Settings, progress: Log, watch: Watch) -> Record:
    outcomes = {
        runner.name: Outcome(runner, runner is each.control, end.status, [end.note], traceback=end.traceback)
        for each in group
        for runner in each.runners
        if (end := task.failed.get(runner.name))
    }
    if len(outcomes) < len(task.runners):
        remaining, sampling = [_without(each, task.failed) for each in group], Sampling(**settings.sampling)
        verified = settings.verified and not task.unverified
        with ScriptSettings(**settings.script).applied():
            measured = benchmark_together(remaining, sampling, settings.inference, verified, progress, watch)
        for outcome in (outcome for _, of_family in measured for outcome in of_family):
            outcome.notes += [f"not verified: {task.unverified}"] if task.unverified else []
            outcomes.setdefault(outcome.runner.name, outcome)
    watch(None)

    results = [(each, [outcomes[runner.name] for runner in each.runners]) for each in group]
    rows = result_frame(results, settings.inference).to_dict("records")
    return {
        "case": task.label,
        "rows": [{column: _or_null(cell) for column, cell in row.items()} for row in rows],
        "samples": {name: outcomes[name].samples for name in task.runners},
        "tracebacks": [outcomes[name].traceback for name in task.runners if outcomes[name].traceback],
        **({"unverified": task.unverified} if task.unverified else {}),
    }


def frame_of(records: Iterable[Record]) -> pd.DataFrame:
    """The result frame again."""
    # Through float64, which an empty cell would bring about, a large seed would lose digits.
    frame = pd.DataFrame([row for record in records for row in record["rows"]], dtype=object)
    whole = [name for name in frame if name in CASE_TYPES or pd.api.types.infer_dtype(frame[name]) == "integer"]
    return frame.astype(dict.fromkeys(whole, "Int64")).infer_objects()


def _without(comparison: Comparison, failed: Container[str]) -> Comparison:
    """A failed control keeps its place, or the next runner would become the control."""
    control, *others = comparison.runners
    control = replace(control, creator=_decline, context=DummyContext) if control.name in failed else control
    return replace(comparison, runners=[control, *(runner for runner in others if runner.name not in failed)])


def _decline(**keywords: Any) -> NoReturn:
    raise Unsupported("the control was lost")


def _or_null(cell: Any) -> Any:
    return None if pd.isna(cell) or (isinstance(cell, float) and math.isinf(cell)) else cell


class Aborted(BaseException):
    """Passes through the handlers that record a runner's error and carry on."""


class Watchdog:
    """Follows which runner is at work, to know whom to blame for a broken GPU context or for running out of time."""

    def __init__(self, task: Task, settings: Settings, heartbeat: Heartbeat | None = None) -> None:
        self._runners, self._heartbeat, self._device = task.runners, heartbeat, torch.device(settings.device)
        self._timeout = settings.timeout or math.inf
        # Sampling fills the budget however fast a runner is, so that comes on top.
        allowance = self._timeout + (
            0 if settings.sampling["nloops"] else settings.sampling["budget"] * len(task.families)
        )
        self._left = dict.fromkeys(task.runners, allowance)
        self._current: str | None = None
        self._failure: Failure | None = None
        self._since = time.perf_counter()

    def watch(self, name: str | None) -> None:
        """Closes the piece of work that has just ended, and opens `name`'s."""
        self._failure = self.failure() or self._overrun()
        if self._failure:
            raise Aborted
        self._current = name
        if self._heartbeat and name is None:
            self._heartbeat.beat(None, max(_SHARED_TIMEOUTS * self._timeout, _LEAST_SHARED_SECONDS))
        elif self._heartbeat and name is not None:
            self._heartbeat.beat(self._runners.index(name), min(self._timeout, self._left[name]))

    def blame(self, error: BaseException) -> Failure:
        """For whatever ended the measurement. With a broken context, unwinding raises errors of its own."""
        cause = gist(error) if isinstance(error, Exception) else str(error)
        trace = "".join(traceback.format_exception(error))
        return self.failure() or Failure(self._current, "error", f"{type(error).__name__}: {cause}", trace)

    def failure(self) -> Failure | None:
        """After an illegal access or a failed assert, every CUDA call in this process raises, for good."""
        try:
            _synchronize(self._device)
        except RuntimeError as error:
            self._failure = self._failure or Failure(self._current, "error", f"the CUDA context broke ({gist(error)})")
        return self._failure

    def _overrun(self) -> Failure | None:
        before, self._since = self._since, time.perf_counter()
        if self._current is None:
            return None
        self._left[self._current] -= self._since - before
        is_over = self._left[self._current] < 0 or self._since - before > self._timeout
        return Failure.timeout(self._current, self._timeout) if is_over else None


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
