"""`fastrnn.benchmark`."""

import pytest
import torch

import fastrnn
from fastrnn.runners._core.columns import RESULT

from .api_helpers import cumsum, running_sum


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


@pytest.mark.parametrize("change", [{"nloops": 0}, {"warmup": -1}, {"budget": 0}, {"functions": [cumsum]}])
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
