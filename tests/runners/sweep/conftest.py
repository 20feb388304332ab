import gc
import subprocess
import sys

import pytest
import torch

from fastrnn.runners._sweep.supervisor import Heartbeat, Supervisor
from fastrnn.runners._sweep.worker import Worker

from ...cli.conftest import run
from ...helpers import ROOT
from .support import Gate

__all__ = ["run"]


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTRNN_TEST_GATE", str(tmp_path))
    return Gate(tmp_path)


@pytest.fixture
def start():
    """Starts bench as a shell would, in a process group of its own."""
    started = []

    def start(*arguments):
        # The thread count decides what may be resumed, and the tests also resume in their own process.
        code = "import sys, signal, torch; torch.set_num_threads(int(sys.argv.pop(1))); "
        code += "signal.signal(signal.SIGINT, signal.default_int_handler); "
        code += "import runpy; runpy.run_module('fastrnn.bench', run_name='__main__')"
        command = [sys.executable, "-c", code, str(torch.get_num_threads()), *arguments]
        started.append(subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def measured(monkeypatch):
    """Keeps the worker in this process, which saves its start-up, and lists the cases that it is given."""
    labels = []

    def attempt(self, task):
        labels.append(task.label)
        return Worker(self.settings, Heartbeat(), lambda activity: None).answer(task)

    monkeypatch.setattr(Supervisor, "_attempt", attempt)
    monkeypatch.setattr(Worker, "_start_up", lambda self: None)
    monkeypatch.setattr(gc, "collect", lambda: 0)  # which is slow without the start-up's freeze
    return labels
