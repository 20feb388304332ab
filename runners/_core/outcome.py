"""What became of one runner in one case."""

import math
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._unsupported import Unsupported
from .columns import Caveat
from .errors import describe, is_out_of_memory
from .runner import RNNRunner

GRADIENT = "grad "  # starts the name of one
Samples = dict[str, list[float]]  # by phase


class Norms(NamedTuple):
    rms: float
    max: float


class Place(NamedTuple):
    """Where a tensor is wrong."""

    worst: tuple[int, ...]
    spans: tuple[tuple[int, int], ...]  # the first and the last wrong index on each axis
    shape: tuple[int, ...]
    time_axis: int | None


@dataclass(frozen=True)
class Check:
    """One tensor's verdict. `error` and `allowed` are relative to the oracle, in whichever norm scored worse."""

    tensor: str
    verdict: str  # pass, fail, inconclusive, or skipped for a regime that did not run
    error: float | None = None
    allowed: float | None = None
    note: str = ""
    regime: str = "default"
    limits: Norms | None = None  # what is allowed, in the tensor's own units
    place: Place | None = None
    by_step: tuple[float, ...] = ()  # the largest error at each time step, over the largest allowed
    decides: bool = False  # an inconclusive one that counts in any regime
    minor: bool = False  # a skipped one that the verdict tells of, and the results' note does not

    @property
    def excess(self) -> float:
        if self.error is None or not self.allowed:
            return 0 if self.error == 0 else math.inf
        return self.error / self.allowed

    @property
    def severity(self) -> tuple[int, float]:
        return ("skipped", "pass", "inconclusive", "fail").index(self.verdict), self.excess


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
    caveats: list[Caveat] = field(default_factory=list)
    clock_caveats: dict[str, list[Caveat]] = field(default_factory=dict)
    graph: str = ""
    traceback: str = ""

    @property
    def first_failure(self) -> Check | None:
        """Of the first regime that failed: outputs before gradients, and a broken rule before an error's size.

        An error that another dwarfs would mislead.
        """
        failed = [check for check in self.checks if check.verdict == "fail"]
        first = [check for check in failed if check.regime == failed[0].regime]
        largest = max((check.error or 0 for check in first), default=0)
        first = [check for check in first if check.error is None or check.error >= min(largest / 1000, 0.01)]
        return min(first, key=lambda check: (check.tensor.startswith(GRADIENT), check.error is not None), default=None)

    @property
    def untried(self) -> list[str]:
        """What `notes` leaves out."""
        unjudged = dict.fromkeys(check.regime for check in self.checks if check.verdict == "inconclusive")
        hidden = [f"rounding could hide a fault in regime {', '.join(unjudged)}"] * bool(unjudged)
        return hidden * (self.status == "ok") + _not_tried([check for check in self.checks if check.minor])

    def record_checks(self, checks: list[Check]) -> None:
        """Adds to those that it has. Any regime can fail a runner, but only the first one that ran can pass it."""
        self.checks += checks
        ran = [check for check in self.checks if check.verdict != "skipped"]
        deciding = [check for check in ran if check.regime == ran[0].regime]
        failed = [check for check in ran if check.verdict == "fail"]
        doubtful = [check for check in deciding if check.verdict == "inconclusive"]
        doubtful += [check for check in ran if check.decides and check.regime != ran[0].regime]
        self.status = "wrong" if failed else "inconclusive" if doubtful else "ok" if ran else "skipped"
        errors = [check.error for check in deciding if check.error is not None]
        self.max_error = max(errors) if errors and len(errors) == len(deciding) else None

        if named := [check for check in failed or doubtful if check in checks]:
            first, others = self.first_failure if self.first_failure in named else named[0], len(named) - 1
            assert first is not None
            where = "" if first.regime == "default" else f", in regime {first.regime}"
            self.notes.insert(0, f"{first.tensor} {first.note}{where}" + (f" (and {others} more)" if others else ""))
        self.notes += _not_tried([check for check in checks if not check.minor])

    def flag(self, caveat: Caveat, note: str) -> None:
        self.caveats.append(caveat)
        self.notes += [] if note in self.notes else [note]

    def record_failure(self, error: Exception) -> None:
        self.samples.clear()
        if isinstance(error, Unsupported):
            status, note = "skipped", str(error)
        elif is_out_of_memory(error):
            status, note = "skipped" if self.is_control else "oom", "does not fit in memory"
        else:
            status, note = "error", describe(error, self.runner.source)
            self.traceback = "".join(traceback.format_exception(error))
        # Nothing that happens later excuses a wrong result.
        self.status = "wrong" if self.status == "wrong" else status
        self.notes.append(note)


def _not_tried(checks: list[Check]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for check in checks:
        if check.verdict == "skipped":
            by_reason.setdefault(check.note, []).append(check.regime)
    return [f"not tried in regime {', '.join(regimes)}: {reason}" for reason, regimes in by_reason.items()]
