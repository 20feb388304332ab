import time
from dataclasses import asdict
from pathlib import Path

import torch

from fastrnn.factory._case import SIZES
from fastrnn.runners._core.contexts import ScriptSettings
from fastrnn.runners._data.saved import read_records
from fastrnn.runners._sweep.plan import make_plan
from fastrnn.runners._sweep.task import CaseSpec, Selection, Settings
from fastrnn.runners._timing.rounds import Sampling

CREATORS = Path(__file__).with_name("creators.py")
QUICK = ["--inputSize", "5", "--hiddenSize", "8", "--miniBatch", "3", "--nloops", "2", "--warmup", "0", "--no-verify"]


class Gate:
    """The test's side of the `gated` creator."""

    def __init__(self, folder):
        self.folder = folder

    def close(self, length):
        (self.folder / f"closed-{length}").touch()

    def open(self, length):
        (self.folder / f"closed-{length}").unlink()

    def visits(self):
        """(seqLength, process id, Slurm job, CUDA_VISIBLE_DEVICES) for each time that the runner was built."""
        path = self.folder / "visits"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [(int(length), int(pid), job, gpu) for length, pid, job, gpu in (line.split(",") for line in lines)]

    def next_visit(self, length, after=0):
        wait_until(lambda: any(visit[0] == length for visit in self.visits()[after:]))
        return next(visit for visit in self.visits()[after:] if visit[0] == length)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "waited five minutes in vain"
        time.sleep(0.05)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def saved_lengths(path):
    return [record["rows"][0]["seqLength"] for record in read_records(path)]


def statuses(frame, clock="wall"):
    """By runner, a list in the order of the cases."""
    rows = frame[(frame["phase"] == "train") & (frame["clock"] == clock)]
    return rows.groupby("name", sort=False)["status"].agg(list).to_dict()


def planned(names, lengths, timeout=None, nloops=2):
    selection = Selection(tuple(names), (), ())
    specs = [
        CaseSpec(dict.fromkeys(SIZES, 1) | {"seqLength": length, "dtype": "fp32", "seed": 17}) for length in lengths
    ]
    sampling = asdict(Sampling(0, nloops))
    settings = Settings(selection, "cpu", sampling, asdict(ScriptSettings()), verified=False, timeout=timeout)
    return make_plan(specs, selection, torch.device("cpu")), settings
