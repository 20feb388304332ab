"""The worker process: measures the tasks that it is sent, until one of them breaks it."""

import contextlib
import ctypes
import datetime
import gc
import os
import signal
import sys
from multiprocessing.connection import Connection

import torch

from ...ops._runtime.private import import_compiler
from ...ops._runtime.tf32 import has_tf32, why_no_tf32
from .._core.comparison import Comparison, timed_together
from .._data.environment import environment, short_hash, software
from .._data.saved import Record
from .._select.registry import BUILT_IN
from .._timing.gpu_state import gpu_details
from .._timing.statistics import estimate
from .measure import Watchdog, measure
from .plan import comparisons_at, resized
from .resume import Conditions, UserImports, conditions
from .supervisor import Heartbeat
from .task import Failure, Log, Settings, Task

_PR_SET_PDEATHSIG = 1


def serve(channel: int, heartbeat: int) -> None:
    """Takes Settings, then tasks. Answers each with texts for the progress bar, then a Record or a Failure."""
    if sys.platform == "linux":  # Even a worker that hangs in a kernel must free its GPU when the sweep is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    os.set_inheritable(channel, False)
    with Connection(channel) as connection, contextlib.suppress(EOFError, ConnectionError):
        connection.send("loading the runners")  # Raises if the sweep was killed before the signal was asked for.
        worker = Worker(connection.recv(), Heartbeat(heartbeat), connection.send)
        while True:
            connection.send(worker.answer(connection.recv()))


class Worker:
    def __init__(self, settings: Settings, heartbeat: Heartbeat, progress: Log) -> None:
        self._settings, self._heartbeat, self._progress = settings, heartbeat, progress
        self._device, self._imports = torch.device(settings.device), UserImports()
        # By options and families. Conditions are taken as a user's file is loaded, since it may be edited mid-sweep.
        self._loaded: dict[tuple[tuple[str, ...], ...], tuple[list[Comparison], Conditions]] = {}

    def answer(self, task: Task) -> Record | Failure:
        watchdog = Watchdog(task, self._settings, self._heartbeat)
        try:
            group, met = self._load(task)
            watchdog.watch(None)
            group = [resized(comparison, task.spec) for comparison in group]
            record = measure(group, task, self._settings, self._progress, watchdog.watch)
            record |= self._circumstances(task, group, met)
            # The next case starts with all the memory that a fresh process would have.
            gc.collect()
            torch.cuda.empty_cache()
            self._heartbeat.beat(None)
            return record
        except BaseException as error:
            return watchdog.blame(error)

    def _load(self, task: Task) -> tuple[list[Comparison], Conditions]:
        if not self._loaded:
            self._start_up()
        if task.spec.values["dtype"] == "tf32" and not has_tf32(self._device):
            raise ValueError(f"--dtype tf32 {why_no_tf32()}; use --dtype fp32")
        if (task.spec.options, task.families) not in self._loaded:
            for group in timed_together(comparisons_at(task.spec, self._settings.selection, self._device)):
                met = conditions(group, self._settings, self._device)
                self._loaded[task.spec.options, tuple(each.family.name for each in group)] = group, met
            self._imports.digests()
        return self._loaded[task.spec.options, task.families]

    def _start_up(self) -> None:
        if self._settings.threads and self._settings.threads != torch.get_num_threads():
            torch.set_num_threads(self._settings.threads)
        if self._device.index is not None:
            torch.cuda.set_device(self._device)
        if self._settings.timeout:  # Libraries take seconds on first use, which would count against the first runner.
            estimate([1.0])
            x = torch.ones(8, 8, device=self._device, requires_grad=True)
            (x @ x).backward(torch.ones_like(x))
            if self._settings.verified:
                import_compiler()  # for torch.compile, and the oracle of a user's reference
        gc.freeze()  # Collections then skip the libraries' objects, and take milliseconds.

    def _circumstances(self, task: Task, group: list[Comparison], met: Conditions) -> Record:
        settings, device = self._settings, self._device
        is_built_in = all(runner is BUILT_IN.get(runner.name) for each in group for runner in each.runners)
        imports = {} if is_built_in else self._imports.digests()
        digests = " ".join(sorted(set(map(str, [*met["files"].values(), *imports.values()]))))
        # Reports part two runs of a case by the first entry that differs, so the incidental ones come last.
        about = environment(device) | {"tf32": task.spec.values["dtype"] == "tf32", **settings.script} | software()
        about |= {"user_code": short_hash(digests.encode()) if digests else None, **settings.provenance}
        return {
            "conditions": met,
            "imports": imports,
            "environment": about | {"host": os.uname().nodename} | gpu_details(device),
            "timeout": settings.timeout,
            "finished": datetime.datetime.now(datetime.UTC).isoformat(),
        }


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))  # two descriptors, inherited from the supervisor
