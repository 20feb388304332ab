"""Takes one runner through its calls at the requested size, and then through the trials."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from ..._defaults import WARM_CALL
from ..._torchscript import has_run_torchscript
from ..._unsupported import Unsupported
from ...factory._bundle import is_floating
from ...factory._case import Case
from ...factory._regimes import ODD, RAGGED, Tensors
from .._core.comparison import Comparison, build
from .._core.contents import module_of
from .._core.contexts import tf32_switches
from .._core.errors import Unverifiable, describe, gist, is_from_torchscript, is_from_triton, is_out_of_memory
from .._core.outcome import Check
from .._core.runner import Instance
from .calls import Call
from .conduct import (
    check_expanded,
    check_expanded_inputs,
    check_not_cached,
    check_own_backward,
    check_randomness,
    check_start,
    check_unchanged,
)
from .domains import DomainError, in_domains, with_domain_trials
from .inputs import among_nans, arranged, assign, inputs_of
from .judge import Judge
from .oracle import Oracles
from .rounding import explained, noise_of
from .score import has_failure, malformed
from .trials import PLAIN, WARM_UP, Scope, Trial, trials_of, with_each_frozen

# How code says on purpose that it cannot take some input. Any other error is a fault.
_REFUSALS = (Unsupported, NotImplementedError, ValueError, AssertionError)
_ON_CUDNN = (nn.RNN, nn.LSTM, nn.GRU)  # which has no backward in eval mode


class Verification:
    def __init__(self, requested: Instance, oracles: Oracles, scope: Scope) -> None:
        self._requested, self._oracles, self._scope = requested, oracles, scope
        self._runner, self._small = requested.runner, oracles.family.small(requested.case)
        self._bundles: dict[tuple[str, bool], Instance] = {}  # by case, and whether compilers may work on it
        self.results: Tensors = {}
        self.first_call_ms: float | None = None

    def at_requested_size(self) -> list[Check]:
        instance, oracle = self._requested, self._oracles.get(self._requested.case)
        try:
            differing = check_start(instance, oracle.tensors)
            if differing or not self._scope.covers(PLAIN, instance.case):
                return differing
            judge = Judge(instance, oracle, self._scope.gradients, self._scope.steps)
            checks = self._warm_up(judge)
            if has_failure(checks):
                return checks
            outputs = [self.results[name].clone() for name in judge.truth.outputs]
            return checks + (check_not_cached(instance, oracle, outputs) or check_own_backward(judge, checks))
        except Unverifiable as reason:
            return [Check("outputs", "inconclusive", note=f"cannot be judged: {reason}")]

    def in_trials(self) -> Iterator[Check]:
        """On bundles of their own, so that the one that gets timed stays as it is."""
        took_odd_sizes = False
        for trial in with_domain_trials(trials_of(self._oracles.family), self._runner):
            if not self._scope.covers(trial, self._small) or (trial.regime is RAGGED and took_odd_sizes):
                continue
            variants = self._each_frozen(trial) if trial.frozen == "each" else [trial]
            checks = [check for variant in variants for check in self._attempt(variant)]
            took_odd_sizes |= trial.regime.name == ODD.name and checks[0].verdict != "skipped"
            yield from (replace(check, regime=trial.regime.name) for check in _worst_of_each(checks))

    def _warm_up(self, judge: Judge) -> list[Check]:
        """Each tensor keeps its worst verdict."""
        instance, by_call, failing = judge.instance, [], []
        for number, trial in enumerate(WARM_UP):
            instance.synchronize()
            start = time.perf_counter()
            try:
                called = judge.call(trial)
            except RuntimeError as error:
                if number == 0 or "backward through the graph a second time" not in str(error):
                    raise
                return [Check("outputs", "fail", note="come from an earlier call's graph, as if cached")]
            instance.synchronize()
            self.first_call_ms = self.first_call_ms or 1e3 * (time.perf_counter() - start)
            self.results = called.results
            if mutated := check_unchanged(instance, judge.oracle.tensors):
                return mutated
            by_call.append(judge.scores(called))
            if has_failure(by_call[-1]):
                failing.append((by_call[-1], called))
        if failing:
            # Only now, since it makes further calls.
            scores, called = max(failing, key=lambda one: max(check.severity for check in one[0]))
            if not has_failure(checks := explained(judge, called, scores)):
                return checks
        return list(map(_worst, zip(*by_call, strict=True)))

    def _attempt(self, planned: Trial, infers: bool = True) -> list[Check]:
        """A trial that the runner refuses is skipped."""
        trial, untried = planned, list[Check]()
        try:
            if trial.regime.inferred:
                trial, untried = in_domains(trial, self._requested, self._oracles.get(self._requested.case), infers)
                if trial.regime.values is None:
                    return untried
            with tf32_switches(trial.in_fp32 or self._small.tf32):
                checks = self._run(trial)
        except DomainError:
            raise
        except Exception as error:
            self._requested.synchronize()  # Raises if the runner broke CUDA.
            self._bundles.clear()  # They may be spoilt.
            if trial.arrangement != "contiguous" and trial.moves is None:
                return self._attempt(replace(trial, moves=1))  # cuDNN takes a strided input, but no such states.
            reason = gist(error) if isinstance(error, Unsupported) else describe(error, self._runner.source)
            is_refusal = isinstance(error, _REFUSALS) or is_from_triton(error)
            # Once TorchScript has optimised a function, it raises in inference mode and on some unused outputs.
            is_torchscript = not trial.compiles and is_from_torchscript(error)
            if trial.optional or is_refusal or is_torchscript or is_out_of_memory(error):
                # What is inferred may be refused, but that is no excuse for what is declared.
                declared = self._attempt(planned, infers=False) if trial.regime.inferred and infers else []
                return [*declared, Check("", "skipped", note=reason, minor=trial.minor or is_torchscript)]
            checks = [Check("the call", "fail", note=f"raises {reason}")]
        if has_failure(checks):
            self._bundles.clear()
            about = trial.about and ", " + trial.about.format(frozen=self._frozen_names(trial))
            checks = [replace(one, note=one.note + about) if one.verdict == "fail" else one for one in checks]
        return checks + untried

    def _run(self, trial: Trial) -> list[Check]:
        case = trial.regime.case(self._small)
        # A kernel for 16 bits may use tf32 products and approximate activations on fp32 too.
        case = replace(case, dtype=torch.float32, tf32=True) if trial.in_fp32 else case
        if self._is_pointless(trial, case):
            return []
        # Most references give the same in every mode, and then one oracle serves all of those trials.
        has_grad_mode = trial.mode is nullcontext
        is_usual = has_grad_mode and (case.training or case == self._small)
        is_shared = not is_usual and self._oracles.get(self._small, trial.regime).ignores_modes
        oracle = self._oracles.get(self._small if is_shared else case, trial.regime)
        if objection := self._runner.objection(oracle.tensors, case):
            raise Unsupported(objection)
        instance = self._bundle(case, trial)
        judge = Judge(instance, oracle, self._scope.gradients and (has_grad_mode or is_shared), self._scope.steps)
        if trial.expanded == "inputs":
            return check_expanded_inputs(judge, trial)
        if trial.outputs_apart and len(judge.truth.outputs) - len(judge.truth.unconnected) < 2:
            return []
        with arranged(instance, trial.arrangement, trial.moves):
            self._give_values(judge, trial)
            if trial.expanded:
                return check_expanded(judge, trial)
            called = judge.call(trial)
            if mutated := check_unchanged(instance, oracle.tensors):
                return mutated
            if trial.regime.reveal:
                return self._judge_random(judge, called, trial.regime.reveal)
            checks = _judge_in_fp32(judge, called) if trial.in_fp32 else judge.checks(called)
        if has_failure(checks) and any(one.max == math.inf for one in judge.yardsticks()[0].values()):
            raise Unsupported("the reference itself overflows there")
        return checks

    def _is_pointless(self, trial: Trial, case: Case) -> bool:
        """A function loads nothing and has no eval mode, though a creator may make another one for inference."""
        if (module := module_of(self._requested.bundle.forward)) is not None:
            calls_cudnn = case.device.type == "cuda" and any(type(one) in _ON_CUDNN for one in module.modules())
            return calls_cudnn and trial.backward and not case.training
        if trial.backward:
            return trial.update == "load" or not case.training
        return not case.training and not self._oracles.family.sizes

    def _give_values(self, judge: Judge, trial: Trial) -> None:
        """Where the way that they arrive is on trial, a forward on other values first fills any cache."""
        instance, update = judge.instance, trial.update
        if update == "load" or (update == "step" and not trial.backward):
            assign(instance, self._oracles.get(self._small).tensors, "load")
            judge.call(replace(trial, backward=False))
        if update == "step" and self._scope.inference:
            update = "load"  # No optimiser steps there.
        elif update == "step" and not trial.backward:
            Judge(instance, self._oracles.get(self._small), self._scope.gradients).call(replace(PLAIN, compiles=False))
        assign(instance, judge.oracle.tensors, update)

    def _each_frozen(self, trial: Trial) -> list[Trial]:
        try:
            return with_each_frozen(trial, self._bundle(self._small, trial))
        except Exception:  # Any one of them will meet the same error, and report it.
            return [replace(trial, frozen=(0,))]

    def _frozen_names(self, trial: Trial) -> str:
        names = [name for name, x in self._oracles.get(self._small).tensors.items() if is_floating(x)]
        if isinstance(trial.frozen, str) or len(names) != len(self._requested.leaves):
            return "some tensors"
        return ", ".join(names[place] for place in trial.frozen) if trial.backward else "everything"

    def _bundle(self, case: Case, trial: Trial) -> Instance:
        """The small case's is warmed up on the seeded values, so that one regime alone repeats what it finds."""
        if trial.compiles and (case != self._small or trial.regime.reveal or trial.arrangement != "contiguous"):
            return self._build(case, trial)
        if (key := (repr(case), trial.compiles)) not in self._bundles:
            instance = self._build(case, trial)
            for _ in range(0 if not trial.compiles else WARM_CALL - 1 if has_run_torchscript() else 1):
                Judge(instance, self._oracles.get(case), self._scope.gradients).call(PLAIN)
            self._bundles[key] = instance
        return self._bundles[key]

    def _build(self, case: Case, trial: Trial) -> Instance:
        overrides = {} if trial.regime.reveal else self._requested.overrides
        instance = build(self._runner, Comparison([self._runner], case), **overrides)
        if differing := check_start(instance, self._oracles.get(case).tensors):
            raise Unsupported(f"its creator does not follow the sizes: {differing[0].tensor} {differing[0].note}")
        if all(x.is_contiguous() for x in instance.leaves):  # Another layout may be the only one that it takes.
            for x in inputs_of(instance):
                x.data = among_nans(x, "contiguous")
        return instance

    def _judge_random(self, judge: Judge, called: Call, reveal: Callable[[Tensors], Tensors]) -> list[Check]:
        """The oracle is given what the runner's outputs show it to have drawn."""
        exact = judge.truth.exact
        if called.faults or any(malformed(called.results[name], exact[name]) for name in judge.truth.outputs):
            return [check for check in judge.checks(called) if check.error is None]
        try:
            oracle = judge.oracle.given(reveal(called.results))
        except ValueError as error:
            return [Check("outputs", "fail", note=str(error))]
        checks = Judge(judge.instance, oracle, self._scope.gradients, self._scope.steps).checks(called)
        return checks + check_randomness(judge.instance)


def _judge_in_fp32(judge: Judge, called: Call) -> list[Check]:
    """This looks for faults that 16 bits would hide, and a kernel may round to 16 bits whatever it is given."""
    if any(x.dtype != judge.truth.exact[name].dtype for name, x in called.results.items()):
        raise Unsupported("it does not return fp32")
    checks = judge.scores(called)
    if has_failure(checks) and all(check.error is not None for check in checks):
        checks = judge.scores(called, noise_of(judge, called, precision="tf32"))
    return checks if has_failure(checks) else checks + check_own_backward(judge, checks)


def _worst_of_each(checks: list[Check]) -> list[Check]:
    worst = {check.tensor: check for check in sorted(checks, key=lambda check: check.severity)}
    return [worst[tensor] for tensor in dict.fromkeys(check.tensor for check in checks)]


def _worst(by_call: tuple[Check, ...]) -> Check:
    worst = max(by_call, key=lambda check: check.severity)
    failed = [number for number, check in enumerate(by_call) if check.verdict == "fail"]
    if len(failed) in (0, WARM_CALL):
        return worst
    if all(WARM_UP[number].poisoned for number in failed):
        when = "when new memory holds NaN, so it leaves some unwritten"
    elif failed == [0]:
        when = "on the first call"
    elif failed == list(range(failed[0], WARM_CALL)):
        when = f"after warming up, from call {failed[0] + 1}"
    else:
        when = f"on calls {', '.join(str(number + 1) for number in failed)} of {WARM_CALL}"
    return replace(worst, note=f"{worst.note}, only {when}")
