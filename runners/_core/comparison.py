"""The runners that are verified and timed together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..._unsupported import Unsupported
from ...factory._case import Case
from ...factory._family import Family
from .contexts import on_device, tf32_switches
from .errors import UserError, defined_at, describe
from .runner import Instance, RNNRunner
from .switches import isolated


@dataclass(frozen=True)
class Comparison:
    """The runners of one family on one case, control first."""

    runners: list[RNNRunner]
    case: Case
    versus: str | None = None  # the runner, of any family, that shares its rounds and that speedups are over

    @property
    def control(self) -> RNNRunner:
        return self.runners[0]

    @property
    def baseline(self) -> str:
        return self.versus or self.control.name

    @property
    def family(self) -> Family:
        return self.control.family


def timed_together(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Each family has rounds of its own, unless all are measured against one runner."""
    return [list(comparisons)] if any(each.versus for each in comparisons) else [[each] for each in comparisons]


@contextmanager
def running(comparison: Comparison) -> Iterator[None]:
    """One device and one precision for all its runners."""
    with isolated(), on_device(comparison.case), tf32_switches(comparison.case.tf32):
        yield


def build(runner: RNNRunner, comparison: Comparison, **overrides: object) -> Instance:
    if objection := comparison.family.objection(comparison.case):
        raise Unsupported(objection)
    try:
        return Instance(runner, comparison.case, **overrides)
    except SystemExit as error:
        raise UserError(f"the creator{defined_at(runner.creator)} raised {describe(error, runner.source)}") from error
    except TypeError as error:
        if "required" not in str(error) or "(at " in describe(error, runner.source):
            raise
        # The call itself failed, so no line of the user's is in the traceback.
        known = ", ".join(comparison.case.keywords())
        raise UserError(f"the creator{defined_at(runner.creator)} is given only {known}: {error}") from error
