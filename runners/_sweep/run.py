"""Runs a plan: in this process, in workers on this machine, or on Slurm."""

import contextlib
import gc
import itertools
import sys
import time
from collections.abc import Sequence

import torch
from tqdm import tqdm

from .._data.saved import Record
from .._timing.benchmark import steps
from .measure import Aborted, Watchdog, measure
from .plan import Plan
from .resume import conditions, reusable
from .save_file import SaveFile, identity
from .slurm import JobArray
from .supervisor import Supervisor, gpu_variables, next_attempt, run_workers
from .task import Log, Settings, Task

_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} "
_COUNT = "{n}/{total} cases, {remaining} left"


class Run:
    def __init__(
        self, plan: Plan, settings: Settings, notice: Log, gpus: Sequence[int] = (), jobs: JobArray | None = None
    ) -> None:
        self._plan, self._settings, self._notice, self._gpus, self._jobs = plan, settings, notice, gpus, jobs
        self._done: dict[str, Record] = {}
        self._file: SaveFile | None = None

    @property
    def records(self) -> dict[str, Record]:
        """The finished cases by label, in the plan's order."""
        return {task.label: self._done[task.label] for task in self._plan.tasks if task.label in self._done}

    @property
    def unfinished(self) -> list[Task]:
        return [task for task in self._plan.tasks if task.label not in self._done]

    @property
    def unsaved(self) -> int:
        """How many finished cases the file of --save lacks."""
        return len(self._file.records if self._file.is_rescued else self._file.unsaved) if self._file else 0

    def resume(self, file: SaveFile) -> None:
        """Takes over the cases that `file` already has, and saves the others to it. Raises ValueError."""
        plan, settings, self._file = self._plan, self._settings, file
        known = set(map(identity, file.records))
        for record in self._jobs.leftovers() if self._jobs else ():
            if identity(record) not in known:
                file.append(record)
        devices = [torch.device("cuda", gpu) for gpu in self._gpus] or [torch.device(settings.device)]
        groups = {task.families: plan.group_of(task) for task in plan.tasks}
        wanted = {names: [conditions(group, settings, device) for device in devices] for names, group in groups.items()}
        accepted = {task.label: wanted[task.families] for task in plan.tasks}
        self._done = reusable(file.records, accepted, settings.timeout, self._notice)
        if self._done:
            self._notice(f"resuming: {file.path} has {len(self._done)} of the {len(plan.tasks)} cases")

    def in_this_process(self) -> None:
        """For a single case, which need not wait for a worker to start. One takes over if a runner breaks CUDA."""
        plan, settings, failure = self._plan, self._settings, None
        total, started = sum(map(steps, plan.comparisons.values())), itertools.count()
        bar = tqdm(total=total, leave=False, disable=None, bar_format=_BAR + "{desc}")

        def progress(activity: str) -> None:
            bar.n = min(next(started), total)
            bar.set_description_str(activity)

        gc.freeze()  # Each capture collects garbage, and would walk every imported module to do so.
        try:
            with bar, contextlib.redirect_stdout(sys.stderr):  # What a runner prints stays out of the results.
                for task in plan.tasks:
                    watchdog = Watchdog(task, settings)
                    watch = (lambda name: None) if plan.script_runners else watchdog.watch
                    self._done[task.label] = measure(plan.group_of(task), task, settings, progress, watch)
        except (Aborted, Exception):
            if plan.script_runners or not (failure := watchdog.failure()):
                raise
        finally:
            gc.unfreeze()
        if failure:
            self.in_workers([next_attempt(task, failure, settings, self._notice), *self.unfinished[1:]])

    def in_workers(self, tasks: Sequence[Task]) -> None:
        """Shows a bar on a terminal, and a line for each case in a log. Raises SlurmError if the jobs are refused."""
        total, resumed, start, shape = len(self._plan.tasks), len(self._done), time.monotonic(), _BAR + _COUNT
        bar = tqdm(total=total, initial=resumed, leave=False, disable=None, smoothing=0, bar_format=shape + ", {desc}")
        digests: dict[str, str] = {}

        def finished(record: Record) -> None:
            for path, digest in record["imports"].items():
                if digests.get(path, digest) != digest:
                    self._notice(f"{path} was edited during the sweep, so earlier cases ran its old code")
                digests[path] = digest
            self._done[record["case"]] = record
            if self._file:
                self._file.append(record)
            bar.update()
            if bar.disable:
                elapsed = time.monotonic() - start
                count = tqdm.format_meter(len(self._done), total, elapsed, initial=resumed, bar_format=_COUNT)
                print(f"{count}: finished {record['case']}", file=sys.stderr, flush=True)

        with bar, contextlib.ExitStack() as at_the_end:
            if self._file:
                at_the_end.callback(self._file.flush, reread=True)
            if self._jobs is None:
                variables = gpu_variables(self._gpus) or [{}]
                workers = [Supervisor(self._settings, bar.set_description_str, self._notice, own) for own in variables]
                run_workers(tasks, workers, finished)
            elif tasks:
                self._jobs.run(tasks, self._settings, finished, bar.set_description_str)
        if self._jobs and self.unfinished:
            self._notice(f"Slurm jobs were cancelled or failed; their logs are in {self._jobs.folder / 'logs'}")
        elif self._jobs and not self.unsaved:
            self._jobs.remove_folder()
