"""Verifies, warms up and times the runners of a comparison, and verifies them again."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..._defaults import WARM_CALL
from ..._unsupported import Unsupported
from .._core.comparison import Comparison, build, running
from .._core.errors import Unverifiable, is_out_of_memory
from .._core.outcome import Outcome
from .._core.runner import Instance
from .._select.selection import repeat_command
from .._verify.conduct import most_allowed
from .._verify.oracle import Oracle, Oracles
from .._verify.trials import Scope
from .._verify.verdict import verify_runner
from .clocks import DeviceClock, Replay, Sampler, clocks, peak_mib, wall_clock
from .gpu_state import GpuWatch
from .guards import AFTER_TIMING, check_timed_call, replays_all_work, unequal_backward
from .roofline import record_work
from .rounds import Sampling, run_rounds

Progress = Callable[[str], None]
# Told a runner's name before each piece of that runner's work, outside the timed region, and None before shared work.
Watch = Callable[[str | None], None]

_INCOMPLETE_GRAPH = (
    "no device clock, as its CUDA graphs lack some of its work: a replay gives other results than a call"
)


def steps(comparison: Comparison) -> int:
    """How many times `benchmark_comparison` reports progress."""
    return len(comparison.runners) + len(clocks(comparison.case.device))


def benchmark_comparison(
    comparison: Comparison,
    sampling: Sampling,
    inference: bool,
    verified: bool,
    progress: Progress,
    watch: Watch = lambda name: None,
) -> list[Outcome]:
    """A runner that fails gets its status and does not stop the others. A wrong one is still timed."""
    benchmark = _Benchmark(comparison, sampling, Scope(gradients=not inference, inference=inference), watch)
    with running(comparison):
        benchmark.prepare(verified, progress)
        for clock in clocks(comparison.case.device):
            progress(f"timing {comparison.family.name} on the {clock} clock")
            benchmark.time(clock)
        benchmark.verify_again()
        watch(None)
        record_work(comparison, benchmark.outcomes.values())
    return list(benchmark.outcomes.values())


class _Benchmark:
    def __init__(self, comparison: Comparison, sampling: Sampling, scope: Scope, watch: Watch) -> None:
        self._comparison, self._sampling, self._scope, self._watch = comparison, sampling, scope, watch
        self.outcomes = {runner.name: Outcome(runner, runner is comparison.control) for runner in comparison.runners}
        self._instances: dict[str, Instance] = {}
        self._current: str | None = None
        self._fresh = Oracle(comparison.family, comparison.case, AFTER_TIMING, self._shared_work)

    def prepare(self, verified: bool, progress: Progress) -> None:
        oracles = Oracles(self._comparison.family, self._shared_work)
        for name, outcome in self.outcomes.items():
            progress(f"preparing {name}")
            with self._working_on(name):
                instance = build(outcome.runner, self._comparison, **self._scope.overrides)
                if verified:
                    verify_runner(instance, self._comparison, oracles, outcome, self._scope)
                if outcome.first_failure and self._comparison.family.sizes:
                    regime = outcome.first_failure.regime
                    command = repeat_command(self._comparison, outcome.runner, regime, self._scope.flags)
                    outcome.notes.append(f"to repeat it: {command}")
                self._warm_up(instance, outcome)
                self._instances[name] = instance
                control = self._instances.get(self._comparison.control.name)
                if control and outcome.runner.spec and not outcome.is_control and not self._scope.inference:
                    outcome.notes += unequal_backward(instance, control)

    def time(self, clock: str) -> None:
        comparison, sampling = self._comparison, self._sampling
        make_sampler = wall_clock if clock == "wall" else DeviceClock(comparison.case.device)
        samplers: dict[str, Sampler] = {}
        for name in list(self._instances):
            with self._working_on(name):
                try:
                    samplers[name] = make_sampler(self._instances[name], self._scope.inference)
                except Unsupported as reason:
                    self.outcomes[name].clock_notes[clock] = str(reason)

        watched = {name: partial(self._sample, name, sample) for name, sample in samplers.items()}
        gpu, seconds = GpuWatch(comparison.case.device), sampling.budget / len(clocks(comparison.case.device))
        taken = run_rounds(watched, comparison.control.name, sampling.nloops, seconds, self._drop, gpu.look)
        disturbance = gpu.note()
        for name, samples in taken.items():
            outcome = self.outcomes[name]
            outcome.samples[clock] = samples
            if disturbance:
                outcome.clock_notes[clock] = disturbance
            if isinstance(replay := samplers[name], Replay) and self._can_be_verified_again(outcome):
                with self._working_on(name), self._unless_it_does_not_fit(outcome):
                    allowed = most_allowed([check for check in outcome.checks if check.regime == "default"])
                    if not replays_all_work(self._instances[name], replay, self._fresh, self._scope, allowed):
                        del outcome.samples[clock]
                        outcome.clock_notes[clock] = _INCOMPLETE_GRAPH

    def verify_again(self) -> None:
        for name, instance in list(self._instances.items()):
            outcome = self.outcomes[name]
            if self._can_be_verified_again(outcome):
                with self._working_on(name), self._unless_it_does_not_fit(outcome):
                    outcome.record_checks(check_timed_call(instance, self._fresh, self._scope))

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

    def _can_be_verified_again(self, outcome: Outcome) -> bool:
        is_random = not self._scope.inference and self._comparison.family.determinism(self._comparison.case)
        return outcome.status in ("ok", "inconclusive") and outcome.max_error is not None and not is_random

    def _sample(self, name: str, sample: Sampler) -> dict[str, float]:
        self._watch(name)
        return sample()

    def _drop(self, name: str, error: Exception) -> None:
        self.outcomes[name].record_failure(error)
        self._instances.pop(name, None)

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
