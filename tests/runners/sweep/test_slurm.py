import os
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastrnn import bench
from fastrnn.runners._sweep.slurm import Cluster, JobArray, find_cluster, run_job
from fastrnn.runners._sweep.supervisor import Supervisor

from .support import CREATORS, QUICK, planned, saved_lengths, statuses, wait_until

# Never whichever cluster happens to be at hand.
PARTITION = os.environ.get("FASTRNN_TEST_PARTITION")
needs_slurm = pytest.mark.skipif(not PARTITION, reason="needs the Slurm that scripts/with-slurm starts")


# Each of these alone would lose a job, hide it, or overrule an option.
MISLEADING = {
    "SBATCH_JOB_NAME": "other",
    "SBATCH_PARTITION": "other",
    "SBATCH_ARRAY_INX": "7",
    "SBATCH_CLUSTERS": "other",
    "SBATCH_OUTPUT": "/missing/log",
    "SBATCH_ERROR": "/missing/log",
    "SBATCH_EXPORT": "NONE",
    "SBATCH_SIGNAL": "KILL@60000",
    "SBATCH_WAIT": "1",
    "SBATCH_TIMELIMIT": "7",
    "SLURM_CLUSTERS": "other",
    "SINFO_PARTITION": "other",
    "SQUEUE_PARTITION": "other",
    "SQUEUE_STATES": "SUSPENDED",
    "SCANCEL_PARTITION": "other",
    "SCANCEL_STATE": "SUSPENDED",
}


def slurm(*command):
    plain = {name: value for name, value in os.environ.items() if name not in MISLEADING}
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=120, env=plain).stdout


@needs_slurm
def test_a_cancelled_job_and_a_killed_sweep_lose_no_finished_case(run, start, gate, tmp_path, monkeypatch):
    for name, value in MISLEADING.items():
        monkeypatch.setenv(name, value)
    saved, comment = tmp_path / "my results.jsonl", "a b; $(touch x)"
    flags = ["--rnns", f"{CREATORS}:gated", "--seqLength", "2", "3", "4", "5", "6", "--save", str(saved), *QUICK]
    flags += ["--device", "cpu", "--slurm", PARTITION, "--slurm-option", "time=30", f"comment={comment}"]

    def cancel_part_way():
        _, _, job, _ = gate.next_visit(4)
        described = slurm("scontrol", "show", "job", job)
        slurm("scancel", job)
        return described

    gate.close(4)
    gate.close(6)
    with ThreadPoolExecutor() as threads:
        described = threads.submit(cancel_part_way)
        first = run(bench, *flags, "--slurm-jobs", "2")
    assert all(part in described.result() for part in ("ArrayTaskId=0", "TimeLimit=00:30:00", f"Comment={comment}"))
    assert (first.status, sorted(saved_lengths(saved))) == (1, [2, 3, 5]), first.err
    assert statuses(first.frame) == {"cudnn": ["unverified"] * 3, "gated": ["unverified"] * 3}
    assert "2 of the 5 cases did not finish" in first.err

    # Its job lives on, finishes a case that nobody collects, and is still running when the next run starts.
    second = start(*flags, "--slurm-jobs", "1")
    gate.next_visit(4, after=len(gate.visits()))
    second.kill()
    second.wait()
    gate.open(4)
    _, _, orphan, _ = gate.next_visit(6)
    visits = len(gate.visits())

    def open_for_its_successor():
        wait_until(lambda: len(gate.visits()) > visits)
        gate.open(6)

    with ThreadPoolExecutor() as threads:
        threads.submit(open_for_its_successor)
        third = run(bench, *flags)
    assert (third.status, sorted(saved_lengths(saved))) == (0, [2, 3, 4, 5, 6]), third.err
    assert list(third.frame["seqLength"].unique()) == [2, 3, 4, 5, 6]
    assert sorted(length for length, *_ in gate.visits()) == [2, 3, 4, 4, 5, 6, 6]
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", orphan)
    assert (slurm("squeue", "--noheader"), list(tmp_path.glob("*.slurm"))) == ("", [])


@needs_slurm
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--slurm", f"{PARTITION}x"], f"unknown Slurm partition '{PARTITION}x'; the nearest is '{PARTITION}'"),
        (["--slurm", PARTITION, "--slurm-option", "tiem=5"], "--tiem"),
        (["--slurm", PARTITION, "--device", "cuda"], "(gres)"),
    ],
)
def test_what_slurm_refuses_gets_one_line(run, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    result = run(bench, "--rnns", "py", *flags)
    (line,) = result.err.splitlines()
    assert (result.status, list(tmp_path.iterdir())) == (2, [])
    assert message in line


def test_a_job_writes_again_what_is_deleted_and_the_users_files_stay(measured, monkeypatch, tmp_path):
    plan, settings = planned(["relshift"], [2, 3, 4])
    array, in_this_process = JobArray(Cluster("a", {}, 1, False), tmp_path / "run", print), Supervisor._attempt

    def attempt(self, task):
        if len(measured) == 2:
            shutil.rmtree(array.folder)
        return in_this_process(self, task)

    monkeypatch.setattr(Supervisor, "_attempt", attempt)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for _ in range(2):  # The second is a requeued one.
        run_job(plan.tasks, settings, array.folder / "fastrnn-0")
    (array.folder / "job-name").touch()
    assert [record["case"] for record in array.leftovers()] == measured == [task.label for task in plan.tasks]
    (array.folder / "notes.txt").touch()
    array.remove_folder()
    assert sorted(path.name for path in array.folder.iterdir()) == ["job-name", "notes.txt"]


@pytest.fixture
def environments(monkeypatch, tmp_path):
    """Stands in for Slurm's commands, and gives the environment that each last had."""
    answers = {"sinfo": "a gpu:4", "sbatch": "Submitted batch job 1", "srun": "", "squeue": "", "scancel": ""}
    for name, answer in answers.items():
        (tmp_path / name).write_text(f"#!/bin/sh\nenv > '{tmp_path / name}.env'\nprintf '{answer}'\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    pytest.importorskip("submitit")
    return lambda name: dict(re.findall(r"^(\w+)=(.*)", (tmp_path / f"{name}.env").read_text(), re.MULTILINE))


def test_variables_give_defaults_and_overrule_nothing(environments, monkeypatch, tmp_path):
    for name, value in {**MISLEADING, "SBATCH_ACCOUNT": "lab", "SBATCH_MEM_PER_CPU": "1G"}.items():
        monkeypatch.setenv(name, value)
    plan, settings = planned(["relshift"], [2])
    array = JobArray(find_cluster("a", ["time=30", "mem=2G"], 1), tmp_path / "run", print)
    array.run(plan.tasks, settings, print, print)
    assert [name for name in environments("sbatch") if name.startswith("SBATCH_")] == ["SBATCH_ACCOUNT"]
    for command in "sinfo", "squeue":
        assert not [name for name in environments(command) if name in MISLEADING and "SBATCH" not in name]
    assert MISLEADING.items() <= os.environ.items()


def test_variables_that_select_hardware_count_as_options(environments, monkeypatch):
    monkeypatch.setenv("SBATCH_GPUS", "h100:1")
    monkeypatch.setenv("SBATCH_CONSTRAINT", "big")
    assert find_cluster("a", [], 1).sbatch_options(True) == {"gpus": "h100:1", "constraint": "big"}
    assert find_cluster("a", ["gres=gpu:2"], 1).hardware == {"partition": "a", "gres": "gpu:2", "constraint": "big"}


def test_a_job_asks_for_one_gpu_unless_the_user_chooses():
    plain, chosen = (Cluster("a", options, 1, True) for options in ({"time": "5"}, {"gpus": "h100:1", "mem": "9G"}))
    assert (plain.sbatch_options(True), plain.sbatch_options(False)) == ({"gres": "gpu:1", "time": "5"}, {"time": "5"})
    assert chosen.sbatch_options(True) == chosen.options
    assert (plain.hardware, chosen.hardware) == ({"partition": "a"}, {"partition": "a", "gpus": "h100:1"})
