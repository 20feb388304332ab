"""The worker process: measures the tasks that it is sent, until one of them breaks it."""

import datetime
import gc
import importlib
import os
from collections.abc import Mapping
from multiprocessing.connection import Connection

import torch

from ...ops._runtime.tf32 import has_tf32, why_no_tf32
from .._core.comparison import Comparison
from .._data.environment import environment, gpu_details, software
from .._data.saved import Record
from .._select.registry import BUILT_IN
from .._timing.statistics import estimate
from .beacon import Beacon
from .guard import Guard
from .measure import measure
from .plan import comparisons_at, moved
from .resume import Conditions, conditions
from .task import Loss, Settings, Task, Tell
from .user_files import Imports, combined


def serve(channel: int, beacon: int) -> None:
    """Takes Settings, then (task, lost) pairs. Answers each with texts for the progress bar, then a Record or Loss."""
    os.set_inheritable(channel, False)
    connection = Connection(channel)
    try:
        worker = _Worker(connection.recv(), Beacon(beacon), connection.send)
        while True:
            connection.send(worker.answer(*connection.recv()))
    except (EOFError, ConnectionError):
        return


class _Worker:
    def __init__(self, settings: Settings, beacon: Beacon, progress: Tell) -> None:
        self._settings, self._beacon, self._progress = settings, beacon, progress
        self._device = torch.device(settings.device)
        # By options and family. Conditions are taken as a user's file is loaded, since it may be edited mid-sweep.
        self._loaded: dict[tuple[tuple[str, ...], str], tuple[Comparison, Conditions]] = {}
        self._imports = Imports()

    def answer(self, task: Task, lost: Mapping[str, Loss]) -> Record | Loss:
        guard = Guard(task, self._settings, self._beacon)
        try:
            comparison, met = self._load(task)
            guard.watch(None)
            comparison = moved(comparison, task.point)
            record = measure(comparison, self._settings, lost, self._progress, guard.watch, task.unverified)
            is_built_in = all(runner is BUILT_IN.get(runner.name) for runner in comparison.runners)
            imports = {} if is_built_in else self._imports.look()
            record = {"case": task.label, **record, "conditions": met, "imports": imports}
            record |= self._circumstances(task, combined([*met["files"].values(), *imports.values()]))
            # The next case starts with all the memory that a fresh process would have.
            gc.collect()
            torch.cuda.empty_cache()
            self._beacon.show(None)
            return record
        except BaseException as error:
            return guard.blame(error)

    def _load(self, task: Task) -> tuple[Comparison, Conditions]:
        if not self._loaded:
            self._start_up()
        if task.point.dtype == "tf32" and not has_tf32(self._device):
            raise ValueError(f"--dtype tf32 {why_no_tf32()}; use --dtype fp32")
        key = task.point.options, task.family
        if key not in self._loaded:
            for comparison in comparisons_at(task.point, self._settings.selection, self._device):
                met = conditions(comparison, self._settings, self._device)
                self._loaded[task.point.options, comparison.family.name] = comparison, met
            self._imports.look()
        return self._loaded[key]

    def _start_up(self) -> None:
        if self._settings.threads and self._settings.threads != torch.get_num_threads():
            torch.set_num_threads(self._settings.threads)
        if self._device.index is not None:
            torch.cuda.set_device(self._device)
        if self._settings.timeout:
            self._load_libraries()
        gc.freeze()  # Collections then skip the libraries' objects, and take milliseconds.

    def _load_libraries(self) -> None:
        """They take seconds on first use, which would count against the timeout of whichever runner came first."""
        estimate([1.0])
        x = torch.ones(8, 8, device=self._device, requires_grad=True)
        (x @ x).backward(torch.ones_like(x))
        if self._settings.verified:
            importlib.import_module("torch._dynamo")  # for torch.compile, and the oracle of a user's reference

    def _circumstances(self, task: Task, user_code: str | None) -> Record:
        settings = self._settings
        switches = {"tf32": task.point.dtype == "tf32", **settings.script}
        # Reports part two runs of a case by the first entry that differs, so the incidental ones come last.
        telling = environment(self._device) | switches | software() | {"user_code": user_code, **settings.provenance}
        return {
            "environment": telling | {"host": os.uname().nodename} | gpu_details(self._device),
            "timeout": settings.timeout,
            "finished": datetime.datetime.now(datetime.UTC).isoformat(),
        }
