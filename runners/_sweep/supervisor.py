"""Shares tasks among worker processes, and replaces a worker when a runner kills, breaks or stalls it."""

import collections
import contextlib
import math
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection

from .._data.saved import Record
from .task import Failure, Log, Settings, Task

_POLL_SECONDS = 0.1
_STDERR = 2


def run_workers(tasks: Sequence[Task], supervisors: Sequence["Supervisor"], finished: Callable[[Record], None]) -> None:
    """Each worker takes the next task when it is free.

    `finished` is called by one thread at a time, and never by the main one, where Ctrl-C could cut it short.
    """
    waiting, lock, usable = collections.deque(tasks), threading.Lock(), list(supervisors)

    def work(supervisor: Supervisor) -> None:
        with contextlib.closing(supervisor), contextlib.suppress(CancelledError):
            while not supervisor.stop.is_set():
                with lock:
                    if not waiting:
                        return
                    task = waiting.popleft()
                try:
                    record = supervisor.measure(task)
                except OSError as error:
                    which = "".join(f" with {name}={value}" for name, value in supervisor.variables.items())
                    supervisor.notice(f"no worker can run{which}: {error}")
                    waiting.appendleft(task)
                    usable.remove(supervisor)
                    return
                with lock:
                    finished(record)

    with ThreadPoolExecutor(len(usable)) as threads:
        try:
            while waiting and usable:  # A worker may hand its task back after the others have ended.
                list(threads.map(work, usable.copy()))
        finally:
            for supervisor in supervisors:
                supervisor.stop.set()


def gpu_variables(gpus: Sequence[int]) -> list[dict[str, str]]:
    """Each worker sees its own GPU alone, so that even a runner that names cuda:0 stays off the others'."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [{"CUDA_VISIBLE_DEVICES": visible.split(",")[gpu].strip() if visible else str(gpu)} for gpu in gpus]


def next_attempt(task: Task, failure: Failure, settings: Settings, notice: Log) -> Task:
    """The whole task runs again without the runner that failed, so that all its ratios share one process."""
    if len(task.failed) == len(task.runners):  # It fails with no runner to run, so further tasks would fail alike.
        raise ChildProcessError(failure.note)
    if failure.runner is not None and failure.runner not in task.failed:
        notice(f"{task.label}: {failure.runner}: {failure.note}; going on without it")
        return replace(task, failed={**task.failed, failure.runner: failure})
    if failure.status == "error" and not task.is_retry:
        notice(f"{task.label}: {failure.note}; trying again in a new worker")
        return replace(task, is_retry=True)
    shared = failure._replace(note=f"{failure.note}, in work that the runners share")
    if settings.verified and not task.unverified:
        notice(f"{task.label}: {shared.note}, such as the oracle; going on without verification")
        return replace(task, unverified=f"{shared.note}, such as the oracle")
    return replace(task, failed={**dict.fromkeys(task.runners, shared), **task.failed})


class Heartbeat:
    """Shared memory in which a worker keeps which runner is at work, by its index, and until when it may be.

    It outlasts the worker however that dies, and unlike a message it wakes no other process between two samples.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None and hasattr(os, "memfd_create"):  # which a full disk does not affect
            descriptor = os.memfd_create("fastrnn-heartbeat")
        elif descriptor is None:
            descriptor, name = tempfile.mkstemp()
            os.unlink(name)
        os.ftruncate(descriptor, 16)
        self.descriptor, self._cells = descriptor, memoryview(mmap.mmap(descriptor, 16)).cast("d")

    def beat(self, runner: int | None, seconds: float = math.inf) -> None:
        self._cells[1] = math.inf  # Lest one runner be seen with another's deadline.
        self._cells[0] = -1 if runner is None else runner
        self._cells[1] = time.clock_gettime(time.CLOCK_MONOTONIC) + seconds

    def read(self, runners: Sequence[str]) -> tuple[str | None, bool]:
        """The runner, and whether it is overdue."""
        now, deadline, index = time.clock_gettime(time.CLOCK_MONOTONIC), self._cells[1], int(self._cells[0])
        return None if index < 0 else runners[index], now > deadline == self._cells[1]


@dataclass(eq=False)
class Supervisor:
    """Use it from one thread, which must outlive it: Linux ends a worker with the thread that started it."""

    settings: Settings
    progress: Log
    notice: Log
    variables: Mapping[str, str] = field(default_factory=dict)  # for the worker's environment
    stop: threading.Event = field(default_factory=threading.Event)
    _worker: tuple[subprocess.Popen[bytes], Connection, Heartbeat] | None = None

    def measure(self, task: Task) -> Record:
        """Raises OSError if no worker can run."""
        while isinstance(answer := self._attempt(task), Failure):
            self.close()
            task = next_attempt(task, answer, self.settings, self.notice)
        return answer

    def close(self) -> None:
        if self._worker:
            (process, connection, heartbeat), self._worker = self._worker, None
            # With the compilers that it may have started. macOS refuses to signal a group of zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            connection.close()
            os.close(heartbeat.descriptor)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, Heartbeat]:
        self.progress("starting a worker")
        (ours, theirs), heartbeat = multiprocessing.Pipe(), Heartbeat()
        heartbeat.beat(None)
        ours.send(self.settings)
        descriptors = theirs.fileno(), heartbeat.descriptor
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker", *map(str, descriptors)],
                env={**os.environ, "PYTHONPATH": import_path(), **self.variables},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # What a runner prints stays out of the table and the JSON.
                start_new_session=True,  # Ctrl-C must not reach it, or a runner would be blamed.
            )
        return process, ours, heartbeat

    def _attempt(self, task: Task) -> Record | Failure:
        process, connection, heartbeat = self._worker = self._worker or self._start()
        with contextlib.suppress(EOFError, OSError):
            connection.send(task)
            while True:
                if connection.poll(_POLL_SECONDS):
                    if not isinstance(message := connection.recv(), str):
                        return message
                    self.progress(message)
                elif self.stop.is_set():
                    raise CancelledError
                elif process.poll() is not None:  # A child of its own may be holding the channel open.
                    break
                runner, is_overdue = heartbeat.read(task.runners)
                if is_overdue:
                    return Failure.timeout(runner, self.settings.timeout)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        return Failure(heartbeat.read(task.runners)[0], "error", _death(process.returncode))


def import_path() -> str:
    """For a process that must find the same fastrnn, and the same modules of the user's, as this one."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


def _death(status: int | None) -> str:
    if status is None:
        return "the worker closed its connection"
    if status >= 0:
        return f"the worker exited with status {status}"
    hint = ", as happens when the machine runs out of memory" if -status == signal.SIGKILL else ""
    return f"the worker died of signal {-status} ({signal.strsignal(-status)}){hint}"
