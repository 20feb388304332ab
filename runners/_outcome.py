"""What became of one runner in one case."""

import traceback
from dataclasses import dataclass, field

from .._unsupported import Unsupported
from ._errors import gist, is_out_of_memory
from ._rounds import Samples
from ._runner import RNNRunner
from ._score import Check

FAILURES = ("wrong", "error", "oom")
_STATUS_OF = {"pass": "ok", "inconclusive": "inconclusive", "fail": "wrong"}


@dataclass
class Outcome:
    runner: RNNRunner
    is_control: bool = False
    status: str = "unverified"
    notes: list[str] = field(default_factory=list)
    backend: str = ""
    checks: list[Check] = field(default_factory=list)
    max_error: float | None = None
    from_control: dict[str, float] = field(default_factory=dict)  # relative RMS difference, by tensor
    first_call_ms: float | None = None
    peak_mib: dict[str, float] = field(default_factory=dict)  # by phase
    tokens: int | None = None
    least_ms: dict[str, float] = field(default_factory=dict)  # the roofline, by phase
    samples: dict[str, Samples] = field(default_factory=dict)  # by clock
    clock_notes: dict[str, str] = field(default_factory=dict)
    graph: str = ""
    traceback: str = ""

    def record_checks(self, checks: list[Check]) -> None:
        verdicts = {check.verdict for check in checks}
        verdict = next(verdict for verdict in ("fail", "inconclusive", "pass") if verdict in verdicts)
        self.checks, self.status = checks, _STATUS_OF[verdict]
        errors = [check.error for check in checks if check.error is not None]
        self.max_error = max(errors) if len(errors) == len(checks) else None
        if verdict != "pass":
            first, *others = [check for check in checks if check.verdict == verdict]
            also = f" (and {len(others)} more)" if others else ""
            self.notes.append(f"{first.tensor} {first.note}{also}")

    def record_failure(self, error: Exception) -> None:
        self.samples.clear()
        if isinstance(error, Unsupported):
            status, note = "skipped", str(error)
        elif is_out_of_memory(error):
            status, note = "skipped" if self.is_control else "oom", "does not fit in memory"
        else:
            status, note = "error", f"{type(error).__name__}: {gist(error)}"
            self.traceback = "".join(traceback.format_exception(error))
        # Nothing that happens later excuses a wrong result.
        self.status = "wrong" if self.status == "wrong" else status
        self.notes.append(note)
