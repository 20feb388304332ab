"""Checks a built runner at the requested size. It knows no family by name."""

import time
from dataclasses import dataclass, field, replace

from ..._defaults import WARM_CALL
from ...factory._family import Tensors
from .._core.outcome import Check
from .._core.runner import Instance
from .._core.user_code import defined_at
from .calls import Manner
from .conduct import check_holds, check_not_cached, check_own_backward
from .judging import Judge
from .oracle import Oracle
from .score import has_failure

_POISONED_CALL = 1  # counted from 0
MUTATED = "was changed by the call"


@dataclass(frozen=True)
class Scope:
    """What is verified."""

    gradients: bool = True
    inference: bool = False
    regimes: tuple[str, ...] = ()  # all, if empty
    steps: bool = False  # keeps the error at each time step

    @property
    def overrides(self) -> dict[str, object]:
        return {"training": False} if self.inference else {}


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    results: Tensors = field(default_factory=dict)
    first_call_ms: float | None = None


def check_start(instance: Instance, drawn: Tensors) -> list[Check]:
    checks = check_holds(instance, drawn, "does not start from the control's seeded values")
    place = defined_at(instance.runner.creator)
    return [replace(check, note=f"{check.note}, in the creator{place}") for check in checks] if place else checks


def verify(instance: Instance, oracle: Oracle, scope: Scope) -> Verification:
    """Judges every call up to a warmed-up one; each tensor keeps its worst verdict."""
    if differing := check_start(instance, oracle.tensors):
        return Verification(differing)
    judge = Judge(instance, oracle, scope.gradients, scope.steps)
    rounds: list[list[Check]] = []
    for number in range(WARM_CALL):
        instance.synchronize()
        start = time.perf_counter()
        try:
            called = judge.call(Manner(poisoned=number == _POISONED_CALL))
        except RuntimeError as error:
            if number == 0 or "backward through the graph a second time" not in str(error):
                raise
            return Verification([Check("outputs", "fail", note="come from an earlier call's graph, as if cached")])
        instance.synchronize()
        if number == 0:
            first_call_ms = 1e3 * (time.perf_counter() - start)
        if mutated := check_holds(instance, oracle.tensors, MUTATED):
            return Verification(mutated, called.results, first_call_ms)
        rounds.append(judge.checks(called))
    checks = [_worst(by_call) for by_call in zip(*rounds, strict=True)]
    if not has_failure(checks):
        outputs = [called.results[name].clone() for name in judge.truth.outputs]
        # A function such as a sign or a normalisation rightly ignores the scale of its inputs.
        if (cached := check_not_cached(instance, outputs)) and oracle.depends_on_scale():
            checks += cached
        else:
            checks += own_backward(judge, checks)
    return Verification(checks, called.results, first_call_ms)


def own_backward(judge: Judge, checks: list[Check]) -> list[Check]:
    has_gradients = len(judge.truth.exact) > len(judge.truth.outputs)
    return check_own_backward(judge.instance, most_allowed(checks), judge.cancelling()) if has_gradients else []


def most_allowed(checks: list[Check]) -> float:
    return max((check.allowed or 0 for check in checks), default=0)


def _worst(by_call: tuple[Check, ...]) -> Check:
    worst = max(by_call, key=lambda check: check.severity)
    failed = [number for number, check in enumerate(by_call) if check.verdict == "fail"]
    if len(failed) in (0, WARM_CALL):
        return worst
    if failed == [_POISONED_CALL]:
        when = "when new memory holds NaN, so it leaves some unwritten"
    elif failed == [0]:
        when = "on the first call"
    elif failed == list(range(failed[0], WARM_CALL)):
        when = f"after warming up, from call {failed[0] + 1}"
    else:
        when = f"on calls {', '.join(str(number + 1) for number in failed)} of {WARM_CALL}"
    return replace(worst, note=f"{worst.note}, only {when}")
