"""What one job of a Slurm array does."""

import contextlib
import signal
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from .journal import Journal
from .supervisor import Supervisor
from .task import Settings, Task


def run_share(tasks: Sequence[Task], settings: Settings, path: Path) -> None:
    """Saves each case as it ends, so that a job that is cancelled keeps those, and one that is requeued skips them."""
    # Slurm signals the worker too. If this process lived on, as submitit has it, it would blame a runner for that.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the warning before the time limit; workers inherit this
    log = partial(print, file=sys.stderr)
    with (
        contextlib.closing(Journal(path, log)) as journal,
        contextlib.closing(Supervisor(settings, log, log)) as worker,
    ):
        done = {record["case"] for record in journal.records}
        for task in tasks:
            if task.label not in done:
                journal.append(worker.measure(task))
