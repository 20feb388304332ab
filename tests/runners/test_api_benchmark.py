"""`fastrnn.benchmark`."""

import pandas as pd
import pytest
import torch

import fastrnn
from fastrnn.runners._core.columns import RESULT

from .api_helpers import cumsum, running_sum


@pytest.mark.parametrize(("domain", "status"), [("positive", "ok"), ("real", "wrong")])
def test_benchmark_verifies_within_the_domains(domain, status):
    functions = {"ref": torch.sin, "mine": lambda x: x.abs().sin()}
    frame = fastrnn.benchmark(functions, torch.rand(20, 4) + 0.1, nloops=1, warmup=0, domains={0: domain})
    assert frame["status"].iloc[-1] == status


def test_benchmark_gives_a_wrong_function_a_time_but_no_speedup(hardware):
    functions = {"loop": running_sum, "mine": cumsum, "wrong": lambda x: cumsum(x) + 1}
    frame = fastrnn.benchmark(functions, (torch.randn(20, 4, device=hardware),), nloops=6, warmup=1)
    assert list(frame.columns[: len(RESULT)]) == RESULT
    assert set(frame["clock"]) == ({"wall", "device"} if hardware == "cuda" else {"wall"})
    for _, train in frame.query("phase == 'train'").groupby("clock"):
        assert train["status"].tolist() == ["ok", "ok", "wrong"]
        assert train["samples"].tolist() == [6, 6, 6]
        assert train["speedup"].notna().tolist() == [True, True, False]
        assert train["speedup"].iloc[0] == 1


def test_benchmark_inference_runs_without_autograd():
    def forward_only(x):
        assert not torch.is_grad_enabled()
        return cumsum(x)

    frame = fastrnn.benchmark({"loop": running_sum, "mine": forward_only}, torch.randn(5, 2), inference=True, nloops=2)
    assert (set(frame["phase"]), set(frame["status"])) == ({"inference"}, {"ok"}), frame["note"].tolist()


def test_speedups_over_any_of_the_functions():
    frame = fastrnn.benchmark({"loop": running_sum, "mine": cumsum}, torch.randn(5, 2), nloops=2, versus="mine")
    assert (set(frame["control"]), set(frame["versus"]), set(frame["status"])) == ({"loop"}, {"mine"}, {"ok"})
    assert list(frame["speedup"] == 1) == list(frame["name"] == "mine")


def test_unlike_functions_are_timed_unverified_and_frames_join_by_their_sizes():
    functions = {"lstm": torch.nn.LSTM(2, 3), "gru": torch.nn.GRU(2, 4), "sum": cumsum}
    frames = [
        fastrnn.benchmark(functions, torch.randn(T, 1, 2), nloops=2, verify=False, sizes={"seqLength": T})
        for T in (3, 4)
    ]
    frame = pd.concat(frames).query("phase == 'train'")
    assert (list(frame["seqLength"]), frame["hiddenSize"].isna().all()) == ([3, 3, 3, 4, 4, 4], True)
    assert set(zip(frame["status"], frame["control"], frame["versus"], frame["note"], strict=True)) == {
        ("unverified", "lstm", "", "")
    }
    assert frame["speedup"].notna().all()


def test_versus_a_runner_of_the_commands():
    sizes, x = {"seqLength": 5, "miniBatch": 2, "inputSize": 3, "hiddenSize": 4}, torch.randn(5, 2, 3)
    frame = fastrnn.benchmark({"mine": cumsum}, x, inference=True, nloops=2, versus="cudnn", sizes=sizes)
    assert list(zip(frame["name"], frame["status"], frame["hiddenSize"], strict=True)) == [
        ("cudnn", "ok", 4),
        ("mine", "ok", 4),
    ]
    with pytest.raises(ValueError, match="needs sizes for inputSize, hiddenSize, miniBatch"):
        fastrnn.benchmark({"mine": cumsum}, x, versus="cudnn", sizes={"seqLength": 5})


@pytest.mark.parametrize(("change", "nearest"), [({"versus": "mein"}, "mine"), ({"sizes": {"seqlen": 2}}, "seqLength")])
def test_a_misspelt_name_gets_the_nearest(change, nearest):
    with pytest.raises(ValueError, match=f"the nearest is '{nearest}'"):
        fastrnn.benchmark({"mine": cumsum}, torch.ones(2), **change)


@pytest.mark.parametrize(
    "change",
    [
        {"nloops": 0},
        {"sizes": {"seqLength": 0}},
        {"sizes": [2]},
        {"warmup": -1},
        {"budget": 0},
        {"functions": [cumsum]},
    ],
)
def test_benchmark_refuses_bad_arguments(change):
    with pytest.raises((TypeError, ValueError), match="expected"):
        fastrnn.benchmark(**{"functions": {"a": cumsum}, "inputs": torch.ones(2)} | change)


@pytest.mark.gpu
def test_a_failed_capture_does_not_spoil_the_other_functions():
    def waits(x):
        torch.cuda.synchronize()
        return cumsum(x)

    functions = {"before": cumsum, "waits": waits, "after": running_sum}
    frame = fastrnn.benchmark(functions, torch.randn(20, 4, device="cuda"), nloops=2)
    assert set(frame["status"]) == {"ok"}, frame["note"].tolist()
    assert set(frame.query("clock == 'device' and samples == 2")["name"]) == {"before", "after"}
