"""Carries out a plan: in this process, in workers on this machine, or on Slurm."""

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from .._data.saved import Record
from .._timing.benchmark import steps
from .cluster import Cluster
from .guard import Abandoned, Guard
from .journal import Journal
from .measure import measure
from .plan import Plan
from .pool import gpu_variables, run_pool
from .progress import BAR, SweepProgress
from .resume import conditions, reusable
from .slurm import JobArray
from .supervisor import CannotWork, Supervisor
from .task import Loss, Settings, Tell


class Run:
    def __init__(
        self,
        plan: Plan,
        settings: Settings,
        notice: Tell,
        saved: Path | None = None,
        gpus: Sequence[int] = (),
        cluster: Cluster | None = None,
    ) -> None:
        """Takes over the cases that `saved` already has. Raises ValueError if that file will not do."""
        self._plan, self._settings, self._notice, self._gpus = plan, settings, notice, gpus
        self._done: dict[str, Record] = {}
        self._array = JobArray(cluster, saved, notice) if cluster else None
        self._journal = Journal(saved, notice) if saved else None
        if self._journal:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(self._journal.close)
                self._resume(self._journal)
                on_failure.pop_all()

    @property
    def records(self) -> dict[str, Record]:
        """The finished cases by label, in the plan's order."""
        return {task.label: self._done[task.label] for task in self._plan.tasks if task.label in self._done}

    @property
    def unfinished(self) -> int:
        return len(self._plan.tasks) - len(self._done)

    @property
    def unsaved(self) -> int:
        return len(self._journal.unsaved) if self._journal else 0

    def in_this_process(self) -> None:
        """For a single case, which need not wait for a worker to start. One takes over if a runner breaks CUDA."""
        plan, settings = self._plan, self._settings
        total, started = sum(map(steps, plan.comparisons.values())), itertools.count()
        bar = tqdm(total=total, leave=False, disable=None, bar_format=BAR)

        def progress(activity: str) -> None:
            bar.n = min(next(started), total)
            bar.set_description_str(activity)

        # What a runner prints stays out of the table and the JSON.
        with bar, contextlib.redirect_stdout(sys.stderr), _libraries_left_uncollected():
            for task in plan.tasks:
                guard = Guard(task, settings)
                watch = (lambda name: None) if plan.script_runners else guard.watch
                try:
                    self._done[task.label] = measure(plan.comparisons[task.family], settings, {}, progress, watch)
                except (Abandoned, Exception):
                    if plan.script_runners or not (loss := guard.loss()):
                        raise
                    self._hand_over(loss, progress)
                    return

    def _hand_over(self, loss: Loss, progress: Tell) -> None:
        """`loss` befell the first of the tasks that are left."""
        with contextlib.closing(Supervisor(self._settings, progress, self._notice)) as supervisor:
            try:
                for place, task in enumerate(self._plan.tasks[len(self._done) :]):
                    self._done[task.label] = supervisor.measure(task, None if place else loss)
            except CannotWork as error:
                self._notice(f"no worker can run: {error}")

    def in_workers(self) -> None:
        """Raises Refused if Slurm does not take the jobs."""
        tasks = [task for task in self._plan.tasks if task.label not in self._done]
        progress = SweepProgress(len(self._plan.tasks), len(self._done))
        digests: dict[str, str] = {}

        def finished(record: Record) -> None:
            for path, digest in record["imports"].items():
                if digests.get(path, digest) != digest:
                    self._notice(f"{path} was edited during the sweep, so earlier cases ran its old code")
                digests[path] = digest
            if record["case"] not in self._done:
                self._done[record["case"]] = record
                if self._journal:
                    self._journal.append(record)
                progress.finished(record["case"])

        try:
            if self._array is None:
                workers = gpu_variables(self._gpus) or [{}]
                run_pool(tasks, self._settings, workers, finished, progress.activity, self._notice)
                return
            if tasks:
                self._array.run(tasks, self._settings, finished, progress.activity)
            if self.unfinished:
                self._notice(f"Slurm jobs were cancelled or failed; their logs are in {self._array.folder / 'logs'}")
            elif not self.unsaved:
                self._array.remove_folder()
        finally:
            progress.close()
            if self._journal:
                self._journal.close()

    def _resume(self, journal: Journal) -> None:
        plan, settings = self._plan, self._settings
        if self._array:
            known = {(record.get("case"), record.get("finished")) for record in journal.records}
            for record in self._array.leftovers():
                if (record["case"], record["finished"]) not in known:
                    journal.append(record)
        devices = [torch.device("cuda", gpu) for gpu in self._gpus] or [torch.device(settings.device)]
        accepted = {
            family: [conditions(comparison, settings, device) for device in devices]
            for family, comparison in plan.comparisons.items()
        }
        self._done = reusable(journal.records, plan.tasks, accepted, settings.timeout, self._notice)
        if self._done:
            self._notice(f"resuming: {journal.path} has {len(self._done)} of the {len(plan.tasks)} cases")


@contextlib.contextmanager
def _libraries_left_uncollected() -> Iterator[None]:
    """As in a worker. Each capture collects garbage, and would walk every imported module to do so."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
