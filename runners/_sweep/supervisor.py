"""Keeps a worker process, and replaces it when a runner kills, breaks or stalls it."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import replace
from multiprocessing.connection import Connection

from .._data.saved import Record
from .beacon import Beacon
from .task import Loss, Settings, Task, Tell

_POLL_SECONDS = 0.1
_STDERR = 2
_SHARED = "in work that the runners share"


class CannotWork(Exception):
    """Workers fail even with no runner to run, so further tasks would fail alike."""


class Stopped(Exception):
    pass


class Supervisor:
    """Use it from one thread, which must outlive it: Linux ends a worker with the thread that started it."""

    def __init__(
        self,
        settings: Settings,
        progress: Tell,
        notice: Tell,
        variables: Mapping[str, str] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        self._settings, self._progress, self._notice = settings, progress, notice
        self._variables, self._stop = variables or {}, stop or threading.Event()
        self._worker: tuple[subprocess.Popen[bytes], Connection, Beacon] | None = None

    def measure(self, task: Task, known: Loss | None = None) -> Record:
        """After each loss the whole task runs again without the culprit, so that all its ratios share one process."""
        lost: dict[str, Loss] = {}
        has_retried = False
        answer = known or self._attempt(task, lost)
        while isinstance(answer, Loss):
            self.close()
            if len(lost) == len(task.runners):
                raise CannotWork(answer.note)
            if answer.culprit is not None and answer.culprit not in lost:
                self._notice(f"{task.label}: {answer.culprit}: {answer.note}; going on without it")
                lost[answer.culprit] = answer
            elif answer.status == "error" and not has_retried:
                self._notice(f"{task.label}: {answer.note}; trying again in a new worker")
                has_retried = True
            elif self._settings.verified and not task.unverified:
                task = replace(task, unverified=f"{answer.note}, {_SHARED}, such as the oracle")
                self._notice(f"{task.label}: {task.unverified}; going on without verification")
            else:
                shared = answer._replace(note=f"{answer.note}, {_SHARED}")
                lost = dict.fromkeys(task.runners, shared) | lost
            answer = self._attempt(task, lost)
        return answer

    def close(self) -> None:
        if self._worker:
            process, connection, beacon = self._worker
            self._worker = None
            # With the compilers that it may have started. macOS refuses to signal a group of zombies.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            connection.close()
            os.close(beacon.descriptor)

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection, Beacon]:
        (ours, theirs), beacon = multiprocessing.Pipe(), Beacon.create()
        beacon.show(None)
        ours.send(self._settings)
        descriptors = theirs.fileno(), beacon.descriptor
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{__package__}.worker_main", *map(str, descriptors)],
                env={**os.environ, "PYTHONPATH": import_path(), **self._variables},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,  # What a runner prints stays out of the table and the JSON.
                start_new_session=True,  # Ctrl-C must not reach it, or a runner would be blamed.
            )
        return process, ours, beacon

    def _attempt(self, task: Task, lost: Mapping[str, Loss]) -> Record | Loss:
        if self._worker is None:
            self._progress("starting a worker")
            self._worker = self._start()
        process, connection, beacon = self._worker

        def name(place: int | None) -> str | None:
            return None if place is None else task.runners[place]

        with contextlib.suppress(EOFError, OSError):
            connection.send((task, lost))
            while True:
                if connection.poll(_POLL_SECONDS):
                    if not isinstance(message := connection.recv(), str):
                        return message
                    self._progress(message)
                elif self._stop.is_set():
                    raise Stopped
                elif process.poll() is not None:  # A child of its own may be holding the channel open.
                    break
                place, is_overdue = beacon.read()
                if is_overdue:
                    return Loss.to_timeout(name(place), self._settings.timeout)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        return Loss(name(beacon.read()[0]), "error", _death(process.returncode))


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
