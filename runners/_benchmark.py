"""Verifies, warms up and times the runners of a contest."""

import time
from collections.abc import Callable
from functools import partial

import torch

from .._unsupported import Unsupported
from ._checking import build, check, running
from ._clocks import DeviceClock, Sampler, peak_mib, wall_clock
from ._gpu_state import GpuWatch
from ._oracle import Oracle
from ._outcome import Outcome
from ._roofline import record_work
from ._rounds import Sampling, run_rounds
from ._runner import Instance
from ._selection import Contest
from ._verification import WARM_CALL

Progress = Callable[[str], None]
# Told a runner's name before each piece of that runner's work, outside the timed region, and None before shared work.
Watch = Callable[[str | None], None]


def clocks(device: torch.device) -> tuple[str, ...]:
    return ("wall", "device") if device.type == "cuda" else ("wall",)


def steps(contest: Contest) -> int:
    """How many times `benchmark_contest` reports progress."""
    return len(contest.runners) + len(clocks(contest.case.device))


def benchmark_contest(
    contest: Contest,
    sampling: Sampling,
    inference: bool,
    verified: bool,
    progress: Progress,
    watch: Watch = lambda name: None,
) -> list[Outcome]:
    """A runner that fails gets its status and does not stop the others. A wrong one is still timed."""
    outcomes = {runner.name: Outcome(runner, runner is contest.control) for runner in contest.runners}
    instances: dict[str, Instance] = {}

    def drop(name: str, error: Exception) -> None:
        outcomes[name].record_failure(error)
        instances.pop(name, None)

    with running(contest):
        oracle = Oracle(contest.family, contest.case) if verified else None
        for name, outcome in outcomes.items():
            progress(f"preparing {name}")
            watch(name)
            try:
                instances[name] = _prepare(contest, oracle, outcome, sampling.warmup, inference)
            except Exception as error:
                drop(name, error)
        del oracle

        names = clocks(contest.case.device)
        for clock in names:
            progress(f"timing {contest.family.name} on the {clock} clock")
            samplers: dict[str, Sampler] = {}
            make_sampler = wall_clock if clock == "wall" else DeviceClock(contest.case.device)
            for name in list(instances):
                watch(name)
                try:
                    samplers[name] = _watched(make_sampler(instances[name], inference), partial(watch, name))
                except Unsupported as reason:
                    outcomes[name].clock_notes[clock] = str(reason)
                except Exception as error:
                    drop(name, error)
            gpu, seconds = GpuWatch(contest.case.device), sampling.budget / len(names)
            taken = run_rounds(samplers, contest.control.name, sampling.nloops, seconds, drop, gpu.look)
            disturbance = gpu.note()
            for name, samples in taken.items():
                outcomes[name].samples[clock] = samples
                if disturbance:
                    outcomes[name].clock_notes[clock] = disturbance
        watch(None)
        record_work(contest, outcomes.values())
    return list(outcomes.values())


def _watched(sample: Sampler, announce: Callable[[], None]) -> Sampler:
    def announced() -> dict[str, float]:
        announce()
        return sample()

    return announced


def _prepare(contest: Contest, oracle: Oracle | None, outcome: Outcome, warmup: int, inference: bool) -> Instance:
    instance = build(outcome.runner, contest, **({"training": False} if inference else {}))
    if oracle is not None:
        check(instance, contest, oracle, outcome, gradients=not inference, inference=inference)
    if not (instance.has_backward or inference):
        outcome.notes.append("forward only")

    # Whatever `warmup` is, one call stays out of the samples: it is the one that compiles.
    sample = wall_clock(instance, inference)
    start = time.perf_counter()
    sample()
    outcome.first_call_ms = outcome.first_call_ms or 1e3 * (time.perf_counter() - start)
    for _ in range(warmup):
        sample()

    with instance.context(), torch.set_grad_enabled(not inference):
        outcome.backend = outcome.runner.backend(instance.bundle, contest.case)
    if warmup + 1 < WARM_CALL and outcome.backend.startswith("TorchScript"):
        outcome.notes.append(f"warning: with --warmup {warmup}, TorchScript's compile time may be in the samples")
    if contest.case.device.type == "cuda":
        outcome.peak_mib = peak_mib(instance, inference)
    return instance
