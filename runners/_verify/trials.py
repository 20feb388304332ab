"""Checks a runner in its family's regimes, and in those that every family has. All start from the small case."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ..._defaults import WARM_CALL
from ..._unsupported import Unsupported
from ..._values import unknown_name
from ...factory._case import Case
from ...factory._family import Family, Tensors
from ...factory._regimes import ODD, RAGGED, Regime, shrunk
from .._core.contexts import tf32_switches
from .._core.errors import ReferenceFailed, describe, gist, is_from_triton, is_out_of_memory
from .._core.outcome import Check
from .._core.runner import Instance
from .calls import Call, Manner, call
from .conduct import check_holds, check_randomness
from .judging import Judge
from .oracle import DEFAULT, Distances, Oracles, View
from .placing import assign, move_inputs
from .score import has_failure, malformed, norms
from .verification import MUTATED, Scope, check_start, own_backward


def _other_values(tensors: Tensors, case: Case) -> Tensors:
    return shrunk(tensors, 1 / 4, case.seed or 0)


_POISONED = Manner(poisoned=True)
# The gradients change too, or a linear function could remember its backward's result.
FRESH = Regime("fresh", _other_values, gradient_scale=-1)
# How code says on purpose that it cannot take some input. Any other error is a fault.
_REFUSALS = (Unsupported, NotImplementedError, ValueError, AssertionError)


@dataclass(frozen=True)
class _Trial:
    regime: Regime
    manner: Manner = _POISONED
    in_fp32: bool = False
    # What it asks for is a courtesy, so any error counts as a refusal.
    optional: bool = False
    moves: int | None = None  # how many of the inputs are put among NaNs; None is all

    @property
    def rearranges(self) -> bool:
        return self.manner.arrangement != "contiguous"


_FOR_EVERY_FAMILY = (
    _Trial(FRESH),
    _Trial(Regime("second_forward"), Manner(poisoned=True, second_forward=True)),
    _Trial(Regime("second_backward"), Manner(poisoned=True, second_backward=True), optional=True),
    _Trial(Regime("strided"), Manner(poisoned=True, arrangement="strided"), optional=True),
    _Trial(Regime("transposed"), Manner(poisoned=True, arrangement="transposed"), optional=True),
    _Trial(Regime("fp32"), in_fp32=True, optional=True),
)


def check_regime_names(names: Iterable[str], families: Iterable[Family]) -> None:
    known = dict.fromkeys([DEFAULT.name, *(trial.regime.name for family in families for trial in _trials(family))])
    for name in names:
        if name not in known:
            raise ValueError(f"{unknown_name('regime', name, known)} (of {', '.join(known)})")


def _trials(family: Family) -> list[_Trial]:
    return [*map(_Trial, family.regimes), *_FOR_EVERY_FAMILY]


class Trials:
    """Builds its own bundles, so the one that gets timed stays as it is."""

    def __init__(self, requested: Instance, oracles: Oracles, scope: Scope) -> None:
        self._requested, self._oracles, self._scope = requested, oracles, scope
        self._runner, self._small = requested.runner, oracles.family.small(requested.case)

    def checks(self) -> Iterator[Check]:
        took_odd_sizes = False
        for trial in filter(self._applies, _trials(self._oracles.family)):
            if trial.regime is RAGGED and took_odd_sizes:
                continue
            checks = self._attempt(trial)
            took_odd_sizes |= trial.regime.name == ODD.name and checks[0].verdict != "skipped"
            if any(check.verdict in ("fail", "skipped") for check in checks):
                self.__dict__.pop("_warm", None)  # It may be spoilt.
            yield from (replace(check, regime=trial.regime.name) for check in checks)

    def _applies(self, trial: _Trial) -> bool:
        scope = self._scope
        return not (
            (scope.regimes and trial.regime.name not in scope.regimes)
            or (trial.in_fp32 and self._small.dtype.itemsize != 2)
            or (trial.manner.second_backward and not scope.gradients)
            or (trial.regime.reveal and scope.inference)
        )

    def _attempt(self, trial: _Trial) -> list[Check]:
        try:
            with tf32_switches(trial.in_fp32 or self._small.tf32):
                return self._run(trial)
        except Exception as error:
            self._requested.synchronize()  # Raises if the runner broke CUDA.
            if trial.rearranges and trial.moves is None:
                return self._attempt(replace(trial, moves=1))  # cuDNN takes a strided input, but no such states.
            reason = gist(error) if isinstance(error, Unsupported) else describe(error, self._runner.source)
            is_refusal = isinstance(error, (*_REFUSALS, ReferenceFailed)) or is_from_triton(error)
            if trial.optional or is_refusal or is_out_of_memory(error):
                return [Check("", "skipped", note=reason)]
            return [Check("the call", "fail", note=f"raises {reason}")]

    def _run(self, trial: _Trial) -> list[Check]:
        regime, case = trial.regime, trial.regime.case(self._small)
        # A kernel for 16 bits may use tf32 products and approximate activations on fp32 too.
        case = replace(case, dtype=torch.float32, tf32=True) if trial.in_fp32 else case
        oracle = self._oracles.get(case, regime)
        is_shared = case == self._small and not trial.rearranges and not regime.reveal
        instance = self._warm if is_shared else self._build(case, trial)
        assign(instance, oracle.tensors)
        judge = Judge(instance, oracle, self._scope.gradients, self._scope.steps)
        called = judge.call(trial.manner)
        if mutated := check_holds(instance, oracle.tensors, MUTATED):
            return mutated
        if regime.reveal:
            return self._judge_random(judge, called)
        checks = judge.checks(called)
        if trial.in_fp32:
            return self._judge_in_fp32(judge, called, checks)
        if has_failure(checks) and any(one.max == math.inf for one in judge.yardsticks()[0].values()):
            raise Unsupported("the reference itself overflows there")
        return checks

    @cached_property
    def _warm(self) -> Instance:
        """Warmed up on the seeded values, so that one regime alone repeats what it finds among the others."""
        instance = self._build(self._small, _Trial(DEFAULT))
        judge = Judge(instance, self._oracles.get(self._small), self._scope.gradients)
        for _ in range(WARM_CALL - 1):
            judge.call(_POISONED)
        return instance

    def _build(self, case: Case, trial: _Trial) -> Instance:
        if objection := self._oracles.family.objection(case):
            raise Unsupported(objection)
        overrides = {} if trial.regime.reveal else self._requested.overrides
        instance = Instance(self._runner, case, **overrides)
        if differing := check_start(instance, self._oracles.get(case).tensors):
            raise Unsupported(f"its creator does not follow the sizes: {differing[0].tensor} {differing[0].note}")
        # Another layout may be the only one that the runner takes.
        if trial.rearranges or all(x.is_contiguous() for x in instance.leaves):
            move_inputs(instance, trial.manner.arrangement, trial.moves)
        return instance

    def _judge_random(self, judge: Judge, called: Call) -> list[Check]:
        instance, oracle = judge.instance, judge.oracle
        if called.faults or any(
            malformed(called.results[name], judge.truth.exact[name]) for name in judge.truth.outputs
        ):
            return [check for check in judge.checks(called) if check.error is None]
        assert oracle.regime.reveal is not None
        try:
            drawn = oracle.regime.reveal(called.results)
        except ValueError as error:
            return [Check("outputs", "fail", note=str(error))]
        checks = Judge(instance, oracle.given(drawn), self._scope.gradients, self._scope.steps).checks(called)
        return checks + check_randomness(instance)

    def _judge_in_fp32(self, judge: Judge, called: Call, checks: list[Check]) -> list[Check]:
        """This looks for faults that 16 bits would hide, not for fp32's accuracy."""
        if any(x.dtype != judge.truth.exact[name].dtype for name, x in called.results.items()):
            raise Unsupported("it does not return fp32")
        if has_failure(checks) and all(check.error is not None for check in checks):
            checks = judge.checks(called, self._own_noise(judge, called))
        return checks if has_failure(checks) else checks + own_backward(judge, checks)

    def _own_noise(self, judge: Judge, called: Call) -> Distances:
        """A kernel may round to 16 bits whatever it is given. Such an error changes with any change of the values.

        A fault's error hardly changes.
        """
        nearby = judge.oracle.redrawn(1, "tf32")
        truth = nearby.truth(View(self._runner.layout.omits, self._scope.gradients))
        assign(judge.instance, nearby.tensors)
        results = call(judge.instance, nearby, truth, _POISONED).results
        assign(judge.instance, judge.oracle.tensors)
        return {
            name: norms(exact.error_of(called.results[name]) - truth.exact[name].error_of(results[name]))
            for name, exact in judge.truth.exact.items()
        }
