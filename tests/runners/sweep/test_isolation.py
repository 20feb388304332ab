import contextlib
import importlib.util
import json
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from fastrnn import bench
from fastrnn.runners._data.saved import read_records
from fastrnn.runners._sweep import measure
from fastrnn.runners._sweep.supervisor import Heartbeat, Supervisor, gpu_variables, run_workers
from fastrnn.runners._sweep.task import Failure

from .support import CREATORS, QUICK, is_running, planned, statuses


def test_a_hang_a_crash_and_a_lack_of_memory_each_cost_one_row(run, gate):
    names = [f"{CREATORS}:{name}" for name in ("gated", "hangs", "crashes", "hog")]
    lengths = ["--seqLength", "2", "3", "4", "5", "6"]
    result = run(bench, "--rnns", *names, *lengths, *QUICK, "--timeout", "5")
    fine = "unverified"
    assert result.status == 1
    assert statuses(result.frame) == {
        "cudnn": [fine] * 5,
        "gated": [fine] * 5,
        "hangs": [fine, "timeout", fine, fine, fine],
        "crashes": [fine, fine, "error", fine, fine],
        "hog": [fine, fine, fine, "oom", fine],
    }
    assert list(result.frame["speedup"].notna()) == list(result.frame["status"] == fine)
    assert "hangs at seqLength=3 (timeout): ran past --timeout 5" in result.out
    assert "crashes at seqLength=4 (error): the worker died of signal 11" in result.out
    assert "5/5 cases, 00:00 left: finished lstm fp32 seqLength=6" in result.err
    workers = {pid for _, pid, _, _ in gate.visits()}
    assert len(workers) == 3  # one at first, and one after each of the two that it cannot survive
    assert not any(map(is_running, workers))


def test_a_single_case_moves_to_a_worker_when_its_control_breaks_the_context(run, measured, monkeypatch):
    state = SimpleNamespace(is_broken=False)

    def illegal_access(*_):
        state.is_broken = True
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(torch.nn.LSTM, "forward", illegal_access)
    # A worker has a context of its own.
    monkeypatch.setattr(measure, "_synchronize", lambda device: state.is_broken and not measured and illegal_access())
    result = run(bench, "--rnns", "py", "relshift", "--nloops", "2", "--no-verify", "--print-json")
    train = result.frame[result.frame["phase"] == "train"].set_index("name")
    assert (result.status, len(measured)) == (1, 2)
    assert dict(train["status"]) == {"cudnn": "error"} | dict.fromkeys(
        ["py", "relshift_torch", "relshift"], "unverified"
    )
    assert "the CUDA context broke (CUDA error: an illegal memory access" in train.loc["cudnn", "note"]
    assert train.loc["py", "control"] == "cudnn"
    assert list(train["speedup"].notna()) == [False, False, True, True]
    assert list(json.loads(result.out)["lstm"]) == ["py"]


def test_workers_share_the_cases_and_one_that_cannot_start_costs_none(gate, capfd):
    plan, settings = planned([f"{CREATORS}:gated"], range(2, 8))
    workers = [{"CUDA_VISIBLE_DEVICES": "a"}, {"PYTHONIOENCODING": "none"}, {"CUDA_VISIBLE_DEVICES": "b"}]
    records, notices = [], []

    def finished(record):
        records.append(record)
        if len(records) == 4:  # Whoever waits at the first case has had no part in these.
            gate.open(2)

    gate.close(2)
    run_workers(plan.tasks, [Supervisor(settings, lambda text: None, notices.append, own) for own in workers], finished)
    assert sorted(record["case"] for record in records) == [task.label for task in plan.tasks]
    assert {row["status"] for record in records for row in record["rows"]} == {"unverified"}
    assert {gpu for *_, gpu in gate.visits()} == {"a", "b"}
    assert "no worker can run with PYTHONIOENCODING=none: the worker exited with status 1" in notices
    out, err = capfd.readouterr()
    assert (out, "what a runner prints" in err) == ("", True)


def test_what_a_runner_prints_stays_out_of_the_json(run, gate):
    result = run(bench, "--rnns", f"{CREATORS}:gated", *QUICK, "--print-json")
    assert (list(json.loads(result.out)["lstm"]), "what a runner prints" in result.err) == (["cudnn", "gated"], True)


def test_gpus_are_counted_among_the_visible_ones(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4, GPU-5f,7")
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in gpu_variables([2, 1])] == ["7", "GPU-5f"]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert gpu_variables([3]) == [{"CUDA_VISIBLE_DEVICES": "3"}]


KILLED, STALLED = Failure(None, "error", "killed"), Failure(None, "timeout", "stalled")


@pytest.mark.parametrize(
    ("failures", "lost"),
    [
        ([KILLED], {}),
        ([KILLED, KILLED], {"cudnn": "error", "py": "error"}),
        ([STALLED], {"cudnn": "timeout", "py": "timeout"}),
        ([Failure("py", "error", "crashed"), STALLED], {"cudnn": "timeout", "py": "error"}),
        ([KILLED] * 3, None),
        ([Failure("py", "error", "crashed")] * 4, None),
    ],
)
def test_a_failure_with_no_runner_at_work(monkeypatch, failures, lost):
    plan, settings = planned(["py"], [2])
    answers = iter(failures)
    monkeypatch.setattr(Supervisor, "_attempt", lambda self, task: next(answers, task.failed))
    with pytest.raises(ChildProcessError) if lost is None else contextlib.nullcontext():
        left_out = Supervisor(settings, print, print).measure(plan.tasks[0])
        assert {name: failure.status for name, failure in left_out.items()} == lost


def test_a_case_whose_oracle_dies_is_still_timed(run, measured, monkeypatch):
    in_this_process = Supervisor._attempt
    monkeypatch.setattr(
        Supervisor,
        "_attempt",
        lambda self, task: in_this_process(self, task) if task.unverified else KILLED,
    )
    result = run(bench, "--rnns", "relshift", "--nloops", "1", "--timeout", "600")
    assert (result.status, set(result.frame["status"]), result.frame["speedup"].notna().all()) == (
        1,
        {"unverified"},
        True,
    )
    assert "relshift (unverified): not verified: killed, in work that the runners share" in result.out
    assert "going on without verification" in result.err


def test_a_longer_timeout_verifies_what_the_oracle_had_no_time_for(run, measured, monkeypatch, tmp_path):
    in_this_process = Supervisor._attempt

    def attempt(self, task):
        has_time = task.unverified or self.settings.timeout > 600
        return in_this_process(self, task) if has_time else Failure.timeout(None, 600)

    monkeypatch.setattr(Supervisor, "_attempt", attempt)
    flags = ["--rnns", "relshift", "--nloops", "1", "--save", str(tmp_path / "run.jsonl"), "--timeout"]
    results = [run(bench, *flags, timeout) for timeout in ("600", "600", "900")]
    assert [(result.status, *set(result.frame["status"])) for result in results] == [
        *[(1, "unverified")] * 2,
        (0, "ok"),
    ]
    assert len(measured) == 2


@pytest.mark.parametrize(
    ("nloops", "pieces", "is_over"),
    [
        (6, [("py", 4), ("cudnn", 9), (None, 50), ("py", 4)], False),
        (6, [("py", 4), ("cudnn", 9), ("py", 4), ("py", 4)], True),
        (None, [("py", 4), ("py", 4), ("py", 4)], False),  # The budget of 3 s comes on top,
        (None, [("py", 11)], True),  # but not for one call.
    ],
)
def test_the_timeout_adds_up_each_runners_own_work(monkeypatch, nloops, pieces, is_over):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(measure, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    plan, settings = planned(["py"], [2], timeout=10, nloops=nloops)
    watchdog = measure.Watchdog(plan.tasks[0], settings, Heartbeat())
    with contextlib.suppress(measure.Aborted):
        for name, seconds in [*pieces, (None, 0)]:
            watchdog.watch(name)
            clock.now += seconds
    assert watchdog.failure() == (Failure("py", "timeout", "ran past --timeout 10") if is_over else None)


@pytest.mark.gpu
def test_an_illegal_access_and_a_lack_of_memory_on_a_gpu(run, gate, tmp_path):
    names, saved = [f"{CREATORS}:{name}" for name in ("strays", "hog", "gated")], tmp_path / "saved.jsonl"
    flags = ["--rnns", *names, "--seqLength", "4", "5", "--gpus", "0", "--save", str(saved)]
    result, fine = run(bench, *flags, sizes=QUICK), "unverified"
    expected = {"cudnn": [fine, fine], "strays": ["error", fine], "hog": [fine, "oom"], "gated": [fine, fine]}
    assert (result.status, statuses(result.frame)) == (1, expected), result.out + result.err
    assert "strays at seqLength=4 (error): the CUDA context broke" in result.out
    assert list(result.frame["median_ms"].notna()) == list(result.frame["status"] == fine), result.out
    environment = read_records(saved)[0]["environment"]
    assert (environment["hardware"], environment["tf32"]) == (torch.cuda.get_device_name(0), True)
    if importlib.util.find_spec("pynvml"):
        assert environment["driver"]
        assert environment["max_sm_mhz"] > 100

    visits = gate.visits()
    again = run(bench, *flags, sizes=QUICK)
    assert (gate.visits(), again.out) == (visits, result.out), again.err


@pytest.mark.gpu
def test_a_failed_assert_in_a_single_case_on_a_gpu(start, tmp_path):
    flags = ["--rnns", f"{CREATORS}:asserts", "py", "--seqLength", "4", "--csv", str(tmp_path / "out.csv")]
    process = start(*flags, *QUICK)
    out, _ = process.communicate(timeout=300)
    assert process.returncode == 1, out
    expected = {"cudnn": ["unverified"], "asserts": ["error"], "py": ["unverified"]}
    assert statuses(pd.read_csv(tmp_path / "out.csv")) == expected, out
