"""LSTM and GRU with streams, CUDA graphs and sizes that the emulator cannot reach."""

import subprocess
import sys

import pytest
import torch
import torch.cuda.green_contexts

from fastrnn.nn import GRU, LSTM, Recurrent
from fastrnn.ops._runtime import cublas

from ..helpers import ROOT
from .rnn_helpers import FP32, assert_same, call, cells, random_state

pytestmark = pytest.mark.gpu


def make(kind, device="cuda", **options):
    layer = kind(32, 200, 2, bidirectional=True, device=device, **options)
    inputs = [torch.randn(30, 5, 32, device=device), *random_state(layer, 5)]
    assert not layer.backend(inputs[0]).startswith("pytorch")
    return layer, inputs


def step(layer, inputs, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = call(layer, *leaves, **options)
    grads = torch.autograd.grad(sum(y.square().sum() for y in results), [*leaves, *layer.parameters()])
    return [*[y.detach() for y in results], *grads]


def captured(function):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


@cells
@pytest.mark.parametrize("lengths", [None, [7, 30, 1, 30, 12]], ids=["dense", "packed"])
def test_side_stream_and_default_device(kind, lengths):
    layer, inputs = make(kind)
    expected, stream = step(layer, inputs, lengths=lengths), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.device("cuda"):
        torch.cuda._sleep(10**7)  # A launch on the wrong stream would run ahead of these copies.
        actual = step(layer, [x.clone() for x in inputs], lengths=lengths)
    stream.synchronize()
    assert_same(actual, expected)


def test_two_streams_at_once():
    jobs, streams = [make(LSTM), make(GRU)], [torch.cuda.Stream(), torch.cuda.Stream()]
    expected, actual = [step(*job) for job in jobs], []
    torch.cuda.synchronize()
    for _ in range(10):
        for job, stream in zip(jobs, streams, strict=True):
            with torch.cuda.stream(stream):
                actual.append(step(*job))
    torch.cuda.synchronize()
    assert_same(actual, expected * 10)


@cells
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_the_current_one(kind):
    layer, inputs = make(kind, "cuda:1")
    with torch.cuda.device(1):
        expected = step(layer, inputs)
    assert_same(step(layer, inputs), expected)


@cells
def test_cuda_graph_replays_on_new_inputs_and_weights(kind):
    layer, inputs = make(kind)
    graph, replayed = captured(lambda: step(layer, inputs))
    for _ in range(3):
        for tensor in *inputs, *layer.parameters():
            tensor.detach().mul_(0.9)
        graph.replay()
        assert_same(replayed, step(layer, inputs))


def test_cuda_graph_of_packed_input():
    layer, (x, *_) = make(LSTM)
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [7, 30, 1, 30, 12], enforce_sorted=False)
    with torch.no_grad():
        graph, replayed = captured(lambda: layer(packed)[1])
        call(layer, x, lengths=[30, 2, 2, 9, 5])  # Other lengths must not reach the graph.
        packed.data.mul_(0.5)
        graph.replay()
        assert_same(replayed, layer(packed)[1])


def test_cuda_graph_draws_new_dropout_masks():
    layer, inputs = make(GRU, dropout=0.5)
    graph, (y, *_) = captured(lambda: step(layer, inputs))
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(y, first)


@pytest.mark.parametrize("in_graph", [False, True])
def test_products_with_a_workspace_of_their_own(monkeypatch, in_graph):
    layer, inputs = make(LSTM)
    expected = step(layer, inputs)
    monkeypatch.setattr(cublas, "_HANDLE_HAS_WORKSPACE", False)
    for _ in range(4):
        graph, actual = captured(lambda: step(layer, inputs)) if in_graph else (None, step(layer, inputs))
        if graph:
            graph.replay()
        assert_same(actual, expected, FP32)


@cells
@pytest.mark.parametrize(("batch", "dtype"), [(2, torch.float32), (56, torch.float32), (300, torch.float16)])
def test_a_single_steps_products_overlap_in_a_graph(kind, batch, dtype):
    layer = kind(1024, 1152, 2, bidirectional=True, device="cuda", dtype=dtype)
    inputs = [x.to(dtype) for x in (torch.randn(1, batch, 1024, device="cuda"), *random_state(layer, batch))]
    graph, actual = captured(lambda: step(layer, inputs))
    for _ in range(10):
        for x in inputs:
            x.normal_()
        graph.replay()
        torch.testing.assert_close(actual, step(layer, inputs), rtol=0, atol=0)


def on_a_share_of_the_gpu():
    layer, cell = LSTM(32, 1024, device="cuda"), Recurrent(torch.nn.GRUCell(32, 1024, device="cuda"))
    x, h = torch.randn(9, 5, 32, device="cuda"), torch.randn(5, 1024, device="cuda")
    runs = [lambda: step(layer, [x]), lambda: step(cell, [x, h])]
    for _ in range(4):  # Until they are replayed
        expected = [run() for run in runs]
    assert layer.backend(x).startswith("cuda") and cell.backend(x, h).startswith("cuda")
    torch.cuda.synchronize()
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    with torch.cuda.stream(context.Stream()):
        assert "green context" in layer.backend(x) and "green context" in cell.backend(x, h)
        for _ in range(3):
            assert_same([run() for run in runs], expected, 5e-3)
    context.set_context()  # Autograd's thread does not follow, so even torch.nn's backward races with its forward.
    assert "green context" in layer.backend(x) and "green context" in cell.backend(x, h)


def test_a_green_context_takes_another_path():
    if not torch.cuda.green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    command = [sys.executable, "-c", f"import {__name__} as tests; tests.on_a_share_of_the_gpu()"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr


@cells
def test_mixed_devices_raise_what_torch_raises(kind):
    layer, (x, *state) = make(kind)
    for inputs in [x.cpu()], [x, *[part.cpu() for part in state]]:
        with pytest.raises(RuntimeError, match="same device"):
            call(layer, *inputs)
