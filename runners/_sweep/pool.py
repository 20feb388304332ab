"""Shares tasks among workers on this machine. Each takes the next task when it is free."""

import collections
import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from .._data.saved import Record
from .supervisor import CannotWork, Stopped, Supervisor
from .task import Settings, Task, Tell


def gpu_variables(gpus: Sequence[int]) -> list[dict[str, str]]:
    """Each worker sees its own GPU alone, so that even a runner that names cuda:0 stays off the others'."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [{"CUDA_VISIBLE_DEVICES": visible.split(",")[gpu].strip() if visible else str(gpu)} for gpu in gpus]


def run_pool(
    tasks: Sequence[Task],
    settings: Settings,
    workers: Sequence[Mapping[str, str]],
    finished: Callable[[Record], None],
    progress: Tell,
    notice: Tell,
) -> None:
    """`workers` holds each one's environment variables.

    `finished` is called by one thread at a time, and never by the main one, where Ctrl-C could cut it short.
    """
    waiting, stop, lock = collections.deque(tasks), threading.Event(), threading.Lock()

    def work(variables: Mapping[str, str]) -> bool:
        """False if this worker is of no use."""
        supervisor = Supervisor(settings, progress, notice, variables, stop)
        with contextlib.closing(supervisor), contextlib.suppress(Stopped):
            while not stop.is_set():
                with lock:
                    if not waiting:
                        break
                    task = waiting.popleft()
                try:
                    record = supervisor.measure(task)
                except (CannotWork, OSError) as error:
                    which = "".join(f" with {name}={value}" for name, value in variables.items())
                    notice(f"no worker can run{which}: {error}")
                    waiting.appendleft(task)
                    return False
                with lock:
                    finished(record)
        return True

    with ThreadPoolExecutor(len(workers)) as threads:
        try:
            # A worker may hand its task back after the others have ended.
            while waiting and workers:
                are_useful = list(threads.map(work, workers))
                workers = [worker for worker, is_useful in zip(workers, are_useful, strict=True) if is_useful]
        finally:
            stop.set()
