"""Runs each runner under torch.profiler, and keeps its trace."""

import json
import re
import statistics
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from .._core.comparison import Comparison, build, running
from .._core.outcome import Outcome
from .._core.runner import Instance
from .._verify.trials import Scope
from .clocks import phases, run_step, wall_clock
from .trace import MARK, Event, PhaseProfile, summarize

_LONGEST_FILE_STEM = 100


@dataclass
class Profile:
    comparison: Comparison
    outcome: Outcome
    phases: dict[str, PhaseProfile] = field(default_factory=dict)
    untraced_ms: dict[str, float] = field(default_factory=dict)  # the wall clock's median, by phase
    trace: Path | None = None

    @property
    def on_gpu(self) -> bool:
        return self.comparison.case.device.type == "cuda"


class TraceFolder:
    """Gives each runner a file of its own inside the folder, whatever its name holds."""

    def __init__(self, path: Path) -> None:
        """Raises ValueError with the cause if files cannot be made there."""
        try:
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise ValueError(f"cannot write traces to {path}: {cause}") from error
        self._path = path
        self._taken: set[str] = set()

    def save(self, name: str, trace: bytes) -> Path:
        """Replaces an older file whole or not at all."""
        stem = plain = re.sub(r"^-|[^A-Za-z0-9_-]", "_", name)[:_LONGEST_FILE_STEM]
        copies = 1
        while stem.lower() in self._taken:  # Some file systems ignore case.
            copies += 1
            stem = f"{plain}-{copies}"
        self._taken.add(stem.lower())
        with tempfile.TemporaryDirectory(dir=self._path, prefix=".fastrnn-") as drafts:
            draft = Path(drafts, "trace")
            draft.write_bytes(trace)
            return draft.replace(self._path / f"{stem}.json")


def profile_comparison(
    comparison: Comparison, warmup: int, nloops: int, inference: bool, folder: TraceFolder
) -> Iterator[Profile]:
    """Yields each runner's profile as soon as it is known. One that fails does not stop the others."""

    def fill(profile: Profile) -> None:
        runner, on_gpu = profile.outcome.runner, profile.on_gpu
        instance = build(runner, comparison, **Scope(inference=inference).overrides)
        sample = wall_clock(instance, inference)
        # Whatever `warmup` is, one call stays out of the figures: it is the one that compiles.
        samples = [sample() for _ in range(1 + warmup + nloops)][-nloops:]
        profile.untraced_ms = {phase: statistics.median(times[phase] for times in samples) for phase in samples[0]}
        profile.outcome.backend = instance.backend(inference)
        trace = record_trace(partial(_marked_step, instance, inference), nloops, on_gpu)
        profile.trace = folder.save(runner.name, trace)
        by_phase = summarize(events_of(trace), on_gpu)
        if on_gpu and not any(phase.activities for phase in by_phase.values()):
            raise RuntimeError("the profiler saw no kernel: either none ran, or CUPTI cannot trace this GPU")
        profile.phases = by_phase

    for runner in comparison.runners:
        profile = Profile(comparison, Outcome(runner, runner is comparison.control))
        try:
            with running(comparison):
                fill(profile)
        except Exception as error:
            profile.outcome.record_failure(error)
        yield profile


def record_trace(step: Callable[[], object], steps: int, on_gpu: bool) -> bytes:
    """One step more runs first and is not recorded, since the profiler is slow to start."""
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as scratch:
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        with torch.profiler.profile(activities=activities, schedule=schedule) as profiler:
            step()
            profiler.step()
            for _ in range(steps):
                step()
        path = Path(scratch, "trace.json")
        profiler.export_chrome_trace(str(path))
        return path.read_bytes()


def events_of(trace: bytes) -> list[Event]:
    # The profiler writes names as they come, with any control characters.
    return list(json.loads(trace.decode(errors="replace"), strict=False)["traceEvents"])


def _marked_step(instance: Instance, inference: bool) -> None:
    """The wall clock's step, with a span around each part that it times."""
    names = iter(phases(inference))

    def marked(part: Callable[[], Any]) -> Any:
        instance.synchronize()
        with record_function(MARK + next(names)):
            result = part()
            instance.synchronize()
        return result

    run_step(instance, inference, marked)
