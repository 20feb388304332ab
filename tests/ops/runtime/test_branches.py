"""Branches of a CUDA graph."""

import contextlib
import ctypes

import pytest
import torch

from fastrnn.ops._runtime import driver
from fastrnn.ops._runtime.graphs.branches import side_by_side


def count(graph, what):
    found = ctypes.c_size_t()
    driver.call(f"cuGraphGet{what}", ctypes.c_void_p(graph.raw_cuda_graph()), None, ctypes.byref(found))
    return found.value


def test_without_a_graph_they_run_in_turn():
    calls = []
    assert side_by_side(ctypes.c_void_p(), lambda: calls.append(1), lambda: calls.append(2) or "second") == "second"
    assert calls == [1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("is_first", [False, True])
def test_both_follow_earlier_work_and_later_work_follows_both(is_first, fails):
    x, a, b = torch.ones(3, 5, device="cuda")
    graph = torch.cuda.CUDAGraph(keep_graph=True)

    def slow():
        torch.cuda._sleep(10**7)
        torch.mul(x, 2, out=a)

    def quick():
        torch.mul(x, 3, out=b)
        if fails:
            raise KeyError

    with torch.cuda.graph(graph):
        if not is_first:
            torch.cuda._sleep(10**7)
            x.fill_(7)
        with contextlib.suppress(KeyError):
            side_by_side(driver.current_stream(x.device), slow, quick)
        total = a + b
    assert count(graph, "RootNodes") == 1 + is_first
    graph.replay()
    assert total.tolist() == [5 if is_first else 35] * 5
