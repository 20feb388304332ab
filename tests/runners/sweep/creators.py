"""A user's file of LSTM creators. Each misbehaves at one seqLength."""

import ctypes
import os
import resource
import time
from pathlib import Path

import torch

from fastrnn.factory import lstm_creator


def at(length, fault):
    def creator(**keywords):
        bundle = lstm_creator(script=False, **keywords)

        def forward(*inputs):
            if len(inputs[0]) == length:
                fault(inputs[0])
            return bundle.forward(*inputs)

        return bundle._replace(forward=forward)

    return creator


def read_null(x):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def write_stray(x):
    nowhere = torch._C._construct_storage_from_data_pointer(256, x.device, 64)
    x.new_empty(0).set_(nowhere).fill_(1)


hangs = at(3, lambda x: time.sleep(3600))
crashes = at(4, read_null)
hog = at(5, lambda x: x.new_empty(2**46))
strays = at(4, write_stray)
asserts = at(4, lambda x: x[torch.full((1,), 99, device=x.device)])


def gated(**keywords):
    """Says where it runs, and waits while the test holds its seqLength back."""
    folder, length = Path(os.environ["FASTRNN_TEST_GATE"]), keywords["seqLength"]
    job = "_".join(os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK"))
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ")
    print("what a runner prints")
    with (folder / "visits").open("a") as visits:
        visits.write(f"{length},{os.getpid()},{job},{gpu}\n")
    deadline = time.monotonic() + 120  # so that a test that has gone wrong ends
    while (folder / f"closed-{length}").exists():
        assert time.monotonic() < deadline, "the gate stayed closed"
        time.sleep(0.05)
    return lstm_creator(script=False, **keywords)
