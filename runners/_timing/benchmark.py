"""Verifies, warms up and times the runners of some comparisons in shared rounds, and verifies them again."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ..._defaults import WARM_CALL
from ..._unsupported import Unsupported
from ...factory._bundle import tensors_in
from .._core.columns import Caveat
from .._core.comparison import Comparison, build, running
from .._core.errors import Unverifiable, is_out_of_memory
from .._core.outcome import Outcome
from .._core.runner import Instance
from .._core.switches import isolated
from .._select.registry import BUILT_IN
from .._select.selection import repeat_command
from .._verify.conduct import is_pair, most_allowed
from .._verify.oracle import Oracle, Oracles
from .._verify.trials import Scope
from .._verify.verdict import verify_runner
from .clocks import DeviceClock, Replay, Sampler, clocks, peak_mib, wall_clock
from .fresh_values import FreshValues, changing_in_use, is_writable
from .gpu_state import GpuWatch
from .guards import AFTER_TIMING, check_timed_call, replays_all_work, unequal_backward
from .roofline import record_work
from .rounds import Sampling, run_rounds
from .untimed import WatchedClock, backward_ignores_gradients, writes_after_returning

Progress = Callable[[str], None]
# Told a runner's name before each piece of that runner's work, outside the timed region, and None before shared work.
Watch = Callable[[str | None], None]

_INCOMPLETE_GRAPH = (
    "no device clock, as its CUDA graphs lack some of its work: a replay gives other results than a call"
)


def steps(comparison: Comparison) -> int:
    """How many times at most `benchmark_together` reports progress for it."""
    return len(comparison.runners) + len(clocks(comparison.case.device))


def benchmark_together(
    comparisons: Sequence[Comparison],
    sampling: Sampling,
    inference: bool,
    verified: bool,
    progress: Progress = lambda activity: None,
    watch: Watch = lambda name: None,
) -> list[tuple[Comparison, list[Outcome]]]:
    """They share a device and a dtype. A runner that fails does not stop the others, and a wrong one is still timed."""
    benchmark = _Benchmark(comparisons, sampling, Scope(gradients=not inference, inference=inference), watch)
    with running(comparisons[0]):
        for comparison in comparisons:
            benchmark.prepare(comparison, verified, progress)
        for clock in clocks(comparisons[0].case.device):
            progress(f"timing {', '.join(each.family.name for each in comparisons)} on the {clock} clock")
            benchmark.time(clock)
        benchmark.verify_again()
        watch(None)
        results = [(each, [benchmark.outcomes[runner.name] for runner in each.runners]) for each in comparisons]
        for comparison, outcomes in results:
            record_work(comparison, outcomes)
    return results


class _Benchmark:
    def __init__(self, comparisons: Sequence[Comparison], sampling: Sampling, scope: Scope, watch: Watch) -> None:
        self._sampling, self._scope, self._watch = sampling, scope, watch
        self._device, self._baseline = comparisons[0].case.device, comparisons[0].baseline
        self._budget = sampling.budget * len(comparisons)
        # The rest is by runner.
        self.outcomes: dict[str, Outcome] = {}
        self._comparisons = {runner.name: each for each in comparisons for runner in each.runners}
        self._instances: dict[str, Instance] = {}
        self._oracles_after: dict[str, Oracle] = {}
        self._values = FreshValues()
        self._current: str | None = None

    def prepare(self, comparison: Comparison, verified: bool, progress: Progress) -> None:
        family = self._scope.form_of(comparison.family)
        oracles = Oracles(family, self._shared_work)
        oracle_after = Oracle(family, comparison.case, AFTER_TIMING, self._shared_work)
        for runner in comparison.runners:
            progress(f"preparing {runner.name}")
            outcome = self.outcomes[runner.name] = Outcome(runner, runner is comparison.control)
            with self._working_on(runner.name):
                instance = build(runner, comparison, **self._scope.overrides)
                outcome.notes += filter(None, [runner.note(instance.case)])
                if verified:
                    verify_runner(instance, comparison, oracles, outcome, self._scope)
                if outcome.first_failure and comparison.family.sizes:
                    command = repeat_command(comparison, runner, outcome.first_failure.regime, self._scope.flags)
                    outcome.notes.append(f"to repeat it: {command}")
                self._warm_up(instance, outcome)
                self._instances[runner.name], self._oracles_after[runner.name] = instance, oracle_after
                control = self._instances.get(comparison.control.name)
                if control and runner.spec and not outcome.is_control and not self._scope.inference:
                    for warning in unequal_backward(instance, control):
                        outcome.flag(Caveat.UNEQUAL_BACKWARD, warning)

    def time(self, clock: str) -> None:
        make_sampler = WatchedClock if clock == "wall" else DeviceClock(self._device)
        samplers: dict[str, Sampler] = {}
        for name, instance in list(self._instances.items()):
            with self._working_on(name):
                try:
                    samplers[name] = make_sampler(instance, self._scope.inference)
                    self._keep_values(name, samplers[name])
                except Unsupported as reason:
                    self.outcomes[name].clock_notes[clock] = str(reason)
        gpu = GpuWatch(self._device)

        def before_round() -> None:
            gpu.look()
            self._values.next_round()
            self._for_each(self._values.write)

        watched = {name: partial(self._sample, name, sample) for name, sample in samplers.items()}
        seconds = self._budget / len(clocks(self._device))
        taken = run_rounds(watched, self._baseline, self._sampling.nloops, seconds, self._drop, before_round)
        disturbances = gpu.disturbances()
        self._for_each(self._values.restore)
        for name in [name for name in taken if name in self._instances]:
            outcome = self.outcomes[name]
            outcome.samples[clock], outcome.clock_caveats[clock] = taken[name], list(disturbances)
            outcome.clock_notes[clock] = "; ".join(disturbances.values())
            with self._working_on(name), self._unless_it_does_not_fit(outcome):
                self._check_samples(outcome, samplers)

    def verify_again(self) -> None:
        walls = (outcome.samples.get("wall", {}) for outcome in self.outcomes.values())
        slowest_ms = max((min(times) for samples in walls for times in samples.values()), default=0)
        for name, instance in list(self._instances.items()):
            outcome, inference = self.outcomes[name], self._scope.inference
            with self._working_on(name), self._unless_it_does_not_fit(outcome):
                if self._can_be_verified_again(outcome):
                    outcome.record_checks(check_timed_call(instance, self._oracles_after[name], self._scope))
                if outcome.status in ("ok", "inconclusive") and outcome.runner is not BUILT_IN.get(name):
                    if writes_after_returning(instance, inference, slowest_ms):
                        outcome.flag(Caveat.UNTIMED_WORK, "its results still change after the timed call has returned")
                    if not inference and backward_ignores_gradients(instance):
                        outcome.flag(Caveat.UNTIMED_WORK, "its gradients are found before the timed backward starts")
            if changed := ", ".join(sorted(instance.changed_switches)):
                outcome.notes.append(f"it changes global switches ({changed}), which are put back for the others")

    def _warm_up(self, instance: Instance, outcome: Outcome) -> None:
        inference, warmup = self._scope.inference, self._sampling.warmup
        if not (instance.has_backward or inference):
            outcome.notes.append("forward only")

        # Whatever `warmup` is, one call stays out of the samples: it is the one that compiles.
        sample = wall_clock(instance, inference)
        start = time.perf_counter()
        sample()
        outcome.first_call_ms = outcome.first_call_ms or 1e3 * (time.perf_counter() - start)
        for _ in range(warmup):
            sample()

        outcome.backend = instance.backend(inference)
        if warmup + 1 < WARM_CALL and outcome.backend.startswith("TorchScript"):
            outcome.notes.append(f"warning: with --warmup {warmup}, TorchScript's compile time may be in the samples")
        if instance.case.device.type == "cuda":
            outcome.peak_mib = peak_mib(instance, inference)

    def _keep_values(self, name: str, sampler: Sampler) -> None:
        # A graph would otherwise read the same gradients in every round.
        gradients = sampler.arguments[1] if isinstance(sampler, Replay) and is_pair(sampler.arguments) else ()
        try:
            self._values.add(name, changing_in_use(self._instances[name], self._scope.inference))
            self._values.add(name, filter(is_writable, tensors_in(gradients)))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self._values.restore(name)
            self.outcomes[name].flag(Caveat.SAME_VALUES, "timed on the same values each round, for lack of memory")

    def _sample(self, name: str, sample: Sampler) -> dict[str, float]:
        self._watch(name)
        try:
            return sample()
        except Exception:
            if not _raises(sample):  # Then it was not the values that it refused.
                raise
        self._values.restore(name)
        times = sample()
        self.outcomes[name].flag(Caveat.SAME_VALUES, "timed on the same values each round, as it refuses others")
        return times

    def _check_samples(self, outcome: Outcome, samplers: dict[str, Sampler]) -> None:
        name = outcome.runner.name
        sampler, control = samplers[name], samplers.get(self._comparisons[name].control.name)
        if isinstance(sampler, WatchedClock):
            other = control if isinstance(control, WatchedClock) and control is not sampler else None
            for finding in sampler.findings(other):
                outcome.flag(Caveat.UNTIMED_WORK, f"{finding}, which is not timed")
        elif isinstance(sampler, Replay) and self._can_be_verified_again(outcome):
            allowed = most_allowed([check for check in outcome.checks if check.regime == "default"])
            if not replays_all_work(self._instances[name], sampler, self._oracles_after[name], self._scope, allowed):
                del outcome.samples["device"]
                outcome.clock_notes["device"] = _INCOMPLETE_GRAPH

    def _can_be_verified_again(self, outcome: Outcome) -> bool:
        comparison = self._comparisons[outcome.runner.name]
        is_random = not self._scope.inference and comparison.family.determinism(comparison.case)
        return outcome.status in ("ok", "inconclusive") and outcome.max_error is not None and not is_random

    def _for_each(self, work: Callable[[str], None]) -> None:
        for name in list(self._instances):
            with self._working_on(name):
                work(name)

    def _drop(self, name: str, error: Exception) -> None:
        self.outcomes[name].record_failure(error)
        self._instances.pop(name, None)
        self._values.forget(name)

    @contextmanager
    def _working_on(self, name: str) -> Iterator[None]:
        self._current = name
        self._watch(name)
        try:
            yield
        except Exception as error:
            self._drop(name, error)

    @contextmanager
    def _shared_work(self) -> Iterator[None]:
        self._watch(None)
        try:
            with isolated():  # The oracle may run a user's control.
                yield
        finally:
            self._watch(self._current)

    @contextmanager
    def _unless_it_does_not_fit(self, outcome: Outcome) -> Iterator[None]:
        """All the bundles are in memory by now, and that is no fault of this runner's."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, Unverifiable) or is_out_of_memory(error)):
                raise
            outcome.notes.append("not verified again after the timing, for lack of memory")


def _raises(sample: Sampler) -> bool:
    try:
        sample()
    except Exception:
        return True
    return False
