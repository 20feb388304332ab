"""A replay gives what a plain call gives, bit for bit."""

import contextlib
import functools
import itertools
import logging
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

from examples import cells
from fastrnn import nn
from fastrnn.ops import delta_rule, gla, linear_scan
from fastrnn.ops._runtime import graphs, private
from fastrnn.ops._runtime.graphs import capture, observer
from fastrnn.ops._runtime.graphs.plan import Plan

from ...emulator import graphs as emulated
from ...helpers import ROOT


@pytest.fixture
def replays(monkeypatch, cuda_kernel_device, kernel_device):
    """Gains an entry at each replay."""
    if cuda_kernel_device == "cpu":
        emulated.install(monkeypatch)
    made, results = [], Plan.results
    monkeypatch.setattr(Plan, "results", lambda *args: made.append(None) or results(*args))
    return made


def without_graphs(function, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "_place", lambda x: None)
        return function(*args)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class Step:
    """A training step on tensors that are refilled in place. Its results go to the CPU, as nothing stays of a step."""

    def __init__(self, device, call, inputs, module=None, dtype=torch.float32):
        self.call = call
        self.inputs = tree_map(
            lambda x: x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device), inputs
        )
        self.leaves = [x for x in tree_leaves(self.inputs) if x.requires_grad]
        self.leaves += module.to(device, dtype).parameters() if module else []
        self.start = [x.detach().clone() for x in self.leaves]

    def __call__(self, turn):
        with torch.no_grad():
            for x, start in zip(self.leaves, self.start, strict=True):
                torch.mul(start, 1 - turn % 7 / 32, out=x)
        ys = [y for y in tree_leaves(self.call(*self.inputs)) if isinstance(y, torch.Tensor) and y.is_floating_point()]
        grads = torch.autograd.grad(ys, self.leaves, [y.detach().cos() for y in ys]) if ys[0].requires_grad else ()
        return [x.detach().cpu() for x in (*ys, *grads)]


def layer_step(device, kind=nn.LSTM, wrap=lambda layer: layer, dtype=torch.float32, steps=3, **options):
    layer = kind(8, 16, **options)
    return Step(device, wrap(layer), [torch.randn(steps, 3, 8)], layer, dtype)


def with_state(device):
    layer = nn.LSTM(8, 16, 2, bidirectional=True, batch_first=True)
    return Step(device, layer, [torch.randn(3, 2, 8), (torch.randn(4, 3, 16), torch.randn(4, 3, 16))], layer)


def single_step(device):
    layer = nn.GRU(8, 16, 2, bidirectional=True)
    step = Step(device, layer, [torch.randn(1, 9, 8), torch.randn(4, 9, 16)], layer)
    return mock.patch("fastrnn.ops._rnn.stepwise.tiling.operands", lambda *_: "multiplied")(step.__call__)


def cell_step(name, device):
    cell = getattr(cells, name)(16)
    return Step(device, nn.Recurrent(cell, backend="persistent"), cell.example(3, 2), cell)


def gla_step(mode, device):
    inputs = [*torch.randn(3, 1, 20, 2, 16), -torch.rand(1, 20, 2, 16)]
    return Step(device, functools.partial(gla, mode=mode, output_final_state=True), inputs)


def delta_step(mode, device):
    inputs = [*torch.randn(3, 1, 20, 2, 16), -torch.rand(1, 20, 2), torch.rand(1, 20, 2)]
    return Step(device, functools.partial(delta_rule, mode=mode, normalize_qk=True, output_final_state=True), inputs)


def borrowing_step(device):
    inputs = [*torch.randn(3, 1, 140, 1, 32), -torch.rand(1, 140, 1)]
    step = Step(device, functools.partial(delta_rule, mode="chunk", normalize_qk=True), inputs)
    return mock.patch("fastrnn.ops._delta.borrowing._LEAST_BYTES", 0)(step.__call__)


def hgru_step(device):
    layer = nn.BiHgru1d(8)
    return Step(device, layer, [torch.randn(5, 2, 8)], layer)


def scan_step(T, cast, device):
    inputs = [torch.rand(T, 3, 2) / 2, torch.randn(T, 3, 2), torch.randn(3, 2)]
    return Step(device, lambda *x: linear_scan(*map(cast, x)).abs(), inputs)


STEPS = {
    "stack": with_state,
    "single step": single_step,
    "gru": functools.partial(layer_step, kind=nn.GRU, dtype=torch.float16, num_layers=3, bias=False),
    "autocast": lambda device: layer_step(device, wrap=torch.autocast(device, torch.bfloat16), num_layers=2),
    "inference": functools.partial(layer_step, wrap=torch.inference_mode(), num_layers=2),
    "packed": functools.partial(layer_step, wrap=lambda layer: lambda x: layer(pack_padded_sequence(x, [3, 2, 2]))),
    "projected": functools.partial(layer_step, proj_size=8, bidirectional=True),
    **{name: functools.partial(cell_step, name) for name in ("LayerNormLstm", "ResetLstm", "SLstm", "Spiking")},
    **{mode: functools.partial(gla_step, mode) for mode in ("chunk", "recurrent")},
    **{f"{mode} delta": functools.partial(delta_step, mode) for mode in ("chunk", "recurrent")},
    "borrowing delta": borrowing_step,
    "hgru": hgru_step,
    "scan": functools.partial(scan_step, 9, torch.view_as_complex),
    "chained scan": functools.partial(scan_step, 300, torch.Tensor.float),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_loop_comes_to_replay_both_passes(name, replays, cuda_kernel_device, caplog):
    step, counts = STEPS[name](cuda_kernel_device), []
    turns = range(4 if cuda_kernel_device == "cpu" else 20)
    with caplog.at_level(logging.DEBUG, "fastrnn.graphs"):
        found = [(step(turn), counts.append(len(replays)))[0] for turn in turns]
    assert not [record.message for record in caplog.records if record.name == "fastrnn.graphs"]
    # On a GPU a pass may meet new addresses at any step.
    assert max(b - a for a, b in itertools.pairwise(counts[len(counts) // 2 :])) >= (1 if name == "inference" else 2)
    assert_equal(found[-2:], without_graphs(lambda: [step(turn) for turn in turns[-2:]]))


def test_two_forwards_before_a_backward(replays, cuda_kernel_device):
    step = layer_step(cuda_kernel_device, wrap=lambda layer: lambda x: [layer(x), layer(2 * x)])
    assert_equal([step(turn) for turn in range(8)], without_graphs(lambda: [step(turn) for turn in range(8)]))
    assert len(replays) > 8


def test_other_lengths_with_the_same_sizes(replays, cuda_kernel_device):
    lengths = [3, 3, 1]
    step = layer_step(cuda_kernel_device, wrap=lambda layer: lambda x: layer(pack_padded_sequence(x, lengths)))
    for turn in range(8):
        lengths[1:] = [3, 1] if turn % 2 else [2, 2]
        assert_equal(step(turn), without_graphs(step, turn))
    assert replays


@given(st.randoms(use_true_random=False))
def test_any_order_of_lifetimes(replays, cuda_kernel_device, draw):
    seed = draw.random()

    def function(x):
        draw, live = random.Random(seed), [x[1:]]
        for _ in range(20):
            a, b = draw.choice(live), draw.choice(live)
            size = draw.choice([1, 50, 200, 700])
            made = [
                lambda a=a, b=b: torch.cat([a, b])[:999],
                lambda a=a, b=b: a * b[0] + 1,
                lambda a=a, size=size: a.new_zeros(size).add_(a[0]),
                lambda a=a: a.double().float().flip(0).clamp(-2, 2),
                lambda a=a: a[:9].cummax(0).values,
            ]
            live.append(draw.choice(made)())
            if draw.random() < 0.7:
                live.pop(draw.randrange(len(live)))
        return live

    replayed, x, before = graphs.Replayed(function), torch.empty(300, device=cuda_kernel_device), len(replays)
    for _ in range(4):
        assert_equal(replayed(x.uniform_(-1, 1)), function(x))
    assert len(replays) > before


def test_what_is_freed_first_lies_in_a_later_result(replays, cuda_kernel_device):
    _, record = observer.observe(lambda x: [(x + 1).sum(0) * x], [torch.ones(1000, device=cuda_kernel_device)])
    assert [layout.shape for layout in Plan(record).buffers] == [(1000,), (4,)]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: [x + torch.rand_like(x)], "rand_like"),
        (lambda x: [x * x[0].item()], "_local_scalar_dense"),
        (lambda x: [x[x > 0]], "index"),
        (lambda x: [x.clone().view(torch.int32)], "unknown origin"),
    ],
)
def test_what_a_graph_would_get_wrong_is_called(function, reason, replays, cuda_kernel_device, caplog):
    replayed, x = graphs.Replayed(function), torch.empty(9, device=cuda_kernel_device)
    with caplog.at_level(logging.DEBUG, "fastrnn.graphs"):
        for turn in range(5):
            x.normal_()
            assert_equal(*[(torch.manual_seed(turn), call(x))[1] for call in (replayed, function)])
    assert reason in caplog.text and not replays


def test_the_same_address_with_another_meaning(replays, cuda_kernel_device):
    replayed, x = graphs.Replayed(lambda x, n: [x.clone() * n]), torch.randn(4, 4, device=cuda_kernel_device)
    for _ in range(4):
        for given_x, n in (x, 2), (x, 3), (x.t(), 2), (x[:2], 2), (x.view(torch.int32), 2), (x._neg_view(), 2):
            assert_equal(replayed(given_x, n), [given_x * n])
    assert replays


def test_other_threads_wait_to_synchronize(monkeypatch):
    events = []
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", lambda: events.append("synchronized"))
    with private.holding_back_synchronize() as is_clear:
        thread = threading.Thread(target=torch._C._accelerator_synchronizeDevice)
        thread.start()
        thread.join(0.1)
        assert is_clear() and not events
    with private.holding_back_synchronize() as is_clear:  # The thread has most likely not woken yet.
        before = None if not is_clear() else len(events)
        thread.join(0.1)
        assert before in (None, len(events))
    thread.join()
    assert events


def test_no_capture_starts_while_a_thread_synchronizes(monkeypatch):
    inside, leave = threading.Lock(), threading.Lock()
    leave.acquire()
    monkeypatch.setattr(torch._C, "_accelerator_synchronizeDevice", leave.acquire)
    monkeypatch.setattr(torch.accelerator, "_get_device_index", lambda *_, **__: inside.acquire())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.accelerator.synchronize)
        while not inside.locked():
            time.sleep(0.01)
        time.sleep(0.05)
        with capture.undisturbed(waits=False) as is_clear:
            leave.release()
    assert not is_clear


@pytest.mark.gpu
def test_threads_and_streams(replays):
    steps = [make("cuda") for make in [with_state, STEPS["LayerNormLstm"], STEPS["chunk"]] * 2]
    expected = [without_graphs(lambda step=step: [step(turn) for turn in range(7)]) for step in steps]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream() if index < 3 else None):
            for turn in range(70):
                assert_equal(steps[index](turn), expected[index][turn % 7])
                torch.rand(1, device="cuda")
                if turn % 5 == 0:
                    torch.cuda.synchronize()

    with ThreadPoolExecutor(len(steps)) as pool:
        list(pool.map(work, range(len(steps))))
    assert replays


@pytest.mark.gpu
def test_inside_the_callers_graph_or_pool(replays):
    layer, x, pool = nn.LSTM(8, 16).cuda(), torch.randn(3, 3, 8, device="cuda"), torch.cuda.MemPool()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad(), torch.cuda.stream(stream):
        for context in contextlib.nullcontext(), torch.cuda.use_mem_pool(pool):
            with context:
                for _ in range(6):
                    assert_equal(layer(x.normal_()), without_graphs(layer, x))
        with torch.cuda.graph(graph, stream=stream):
            y = layer(x)
        x.normal_()
        graph.replay()
        assert_equal(y, layer(x))


@pytest.mark.gpu
def test_memory_stops_growing_when_lengths_keep_changing(replays, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 16)
    layer, used = nn.LSTM(8, 16).cuda(), []
    for steps in range(1, 61):
        x = torch.randn(steps, 3, 8, device="cuda")
        for _ in range(5):
            layer(x)[0].sum().backward()
        del x
        torch.cuda.empty_cache()
        used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert used[-1] == used[20] and len(graphs._graphs) == 16 and len(replays) > 100


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variable", "is_replayed"),
    [
        ("PYTORCH_ALLOC_CONF=expandable_segments:True", True),
        ("PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync", False),
        ("PYTORCH_NO_CUDA_MEMORY_CACHING=1", False),
        ("FASTRNN_GRAPHS=0", False),
    ],
)
def test_other_allocators(variable, is_replayed):
    command = ["env", variable, sys.executable, "-m", __name__]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=200).strip() == str(is_replayed)


def assert_after_emptying_the_cache(step):
    """The same addresses then come from new allocations."""
    clone, x = graphs.Replayed(lambda x: [x.clone(), x.new_zeros(1 << 23)]), torch.empty(1 << 23, device="cuda")
    for turn in range(24):
        if turn % 6 == 0:
            torch.cuda.empty_cache()
        assert_equal(step(turn), without_graphs(step, turn))
        assert [y[-1].item() for y in clone(x.fill_(turn))] == [turn, 0]


if __name__ == "__main__":
    step = with_state("cuda")
    assert_equal([step(turn) for turn in range(9)], without_graphs(lambda: [step(turn) for turn in range(9)]))
    assert_after_emptying_the_cache(step)
    print(any(graphs._graphs.values()))
    time.sleep(1)  # Autograd's thread aborts the process if it is still releasing Python objects when Python ends.
