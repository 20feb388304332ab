"""Lengths in CPU memory count as they were at the call, whatever the caller does with that memory afterwards."""

from functools import partial

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from fastrnn.nn import GRU, LSTM
from fastrnn.ops import delta_rule, gla
from fastrnn.ops._runtime import nvrtc

from ...nn.rnn_helpers import FP32, H, I, assert_same

OFFSETS, OTHER_OFFSETS = [0, 5, 33, 40], [0, 20, 21, 40]
modes = pytest.mark.parametrize("mode", ["recurrent", "chunk"])
compilers = pytest.mark.parametrize("compiler", [None, "aot_eager"])


def in_place(x, values):
    x.copy_(torch.tensor(values))


def through_numpy(x, values):
    x.numpy()[:] = values


def leave(x, values):
    pass


def compiled(function, compiler, **options):
    torch.compiler.reset()
    return function if compiler is None else torch.compile(function, fullgraph=True, backend=compiler, **options)


def draw(device, T=40):
    q, k, v = (torch.randn(1, T, 1, width) for width in (8, 8, 3))
    return [x.to(device, torch.float16) for x in (q, k, v, -torch.rand_like(k) / 16)]


def attend(mode, offsets, *inputs):
    return gla(*inputs, cu_seqlens=offsets, output_final_state=True, mode=mode)


def step(function, inputs, after_forward=lambda: None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*leaves)
    after_forward()
    detached = [y.detach() for y in outputs]
    return [*detached, *torch.autograd.grad(outputs, leaves, detached)]


def assert_gla_ignores_refills(device, mode, compiler):
    function, inputs = compiled(partial(attend, mode), compiler), draw(device)
    expected = step(partial(function, torch.tensor(OFFSETS)), inputs)
    for refill in through_numpy, in_place:
        offsets = torch.tensor(OFFSETS)
        assert_same(step(partial(function, offsets), inputs, partial(refill, offsets, OTHER_OFFSETS)), expected)
    # The next call does see them.
    assert_same(function(offsets, *inputs), attend(mode, torch.tensor(OTHER_OFFSETS, device=device), *inputs))


@modes
@compilers
def test_gla_offsets_refilled_before_backward(device, mode, compiler):
    assert_gla_ignores_refills(device, mode, compiler)


@modes
@compilers
def test_delta_offsets_refilled_before_backward(device, mode, compiler):
    def attend(offsets, *inputs):
        return delta_rule(*inputs, cu_seqlens=offsets, normalize_qk=True, output_final_state=True, mode=mode)

    function, inputs, offsets = compiled(attend, compiler), draw(device, T=6), torch.tensor([0, 1, 6])
    expected = step(partial(function, offsets), inputs)
    assert_same(step(partial(function, offsets), inputs, partial(through_numpy, offsets, [0, 5, 6])), expected)


def test_inductor_keeps_the_copy(hardware):
    assert_gla_ignores_refills(hardware, "recurrent", "inductor")


@compilers
@pytest.mark.parametrize(("kind", "order"), [(LSTM, None), (GRU, [2, 0, 1])], ids=["sorted", "unsorted"])
def test_a_packed_sequence_refilled_before_backward(rnn_device, kind, order, compiler):
    layer, data = kind(I, H, device=rnn_device), torch.randn(7, I, device=rnn_device)
    function = compiled(layer, compiler)

    def results(refill):
        sizes, indices = torch.tensor([3, 2, 1, 1]), order and torch.tensor(order, device=rnn_device)

        def after_forward():
            refill(sizes, [2, 2, 2, 1])
            # On the CPU, an eager call is torch.nn's own, which reads the indices again.
            if order and indices.is_cpu and (compiler or layer.backend(data).startswith("cuda")):
                refill(indices, [0, 1, 2])

        def run(x):
            y, final = function(PackedSequence(x, sizes, indices))
            return y.data, final[0]

        return step(run, [data], after_forward)

    expected = results(leave)
    for refill in through_numpy, in_place:
        assert_same(results(refill), expected, FP32)


@pytest.mark.gpu
@modes
@pytest.mark.parametrize("way", ["eager", "compiled", "without NVRTC"])
def test_pinned_offsets_refilled_while_the_gpu_is_busy(mode, way, monkeypatch):
    if way == "without NVRTC":
        monkeypatch.setattr(nvrtc, "obstacle", lambda _: "cuda-bindings is not installed")
    function, inputs = compiled(partial(attend, mode), "aot_eager" if way == "compiled" else None), draw("cuda")
    expected = step(partial(attend, mode, torch.tensor(OFFSETS, device="cuda")), inputs)
    offsets = torch.tensor(OFFSETS).pin_memory()
    refill = partial(through_numpy, offsets, OTHER_OFFSETS)
    for after_forward in refill, lambda: None:
        through_numpy(offsets, OFFSETS)
        step(partial(function, offsets), inputs)  # Compiling and allocating would let the GPU catch up.
        torch.cuda.synchronize()
        torch.cuda._sleep(2 * 10**9)
        awake = torch.cuda.current_stream().record_event()
        actual = step(partial(function, offsets), inputs, after_forward)
        refill()
        assert not awake.query(), "the call waited for the GPU"
        assert_same(actual, expected)


@pytest.mark.gpu
@modes
def test_a_cuda_graph_keeps_the_offsets_of_its_capture(mode):
    inputs, offsets = draw("cuda"), torch.tensor(OFFSETS, dtype=torch.int32).pin_memory()
    run, stream, graph = (
        partial(step, partial(attend, mode, offsets), inputs),
        torch.cuda.Stream(),
        torch.cuda.CUDAGraph(),
    )
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        replayed = run()
    through_numpy(offsets, OTHER_OFFSETS)
    run()
    inputs[2].mul_(0.5)
    graph.replay()
    assert_same(replayed, step(partial(attend, mode, torch.tensor(OFFSETS, dtype=torch.int32).cuda()), inputs))


@pytest.mark.gpu
def test_the_compilers_cuda_graphs_take_new_offsets():
    torch.compiler.reset()
    function, inputs = torch.compile(partial(attend, "recurrent"), fullgraph=True, mode="reduce-overhead"), draw("cuda")
    for border in range(1, 7):
        offsets = torch.tensor([0, border, 5 * border, 40])
        expected = step(partial(attend, "recurrent", offsets.cuda()), inputs)
        assert_same(step(partial(function, offsets), inputs), expected)


@pytest.mark.gpu
def test_more_offsets_than_one_upload_holds():
    inputs, offsets = draw("cuda", T=2400), torch.arange(2401)[::2]
    assert_same(attend("recurrent", offsets, *inputs), attend("recurrent", offsets.cuda(), *inputs))
