"""What every operation must survive."""

import subprocess
import sys

import pytest
import torch
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import logsigmoid
from torch.testing._internal.two_tensor import TwoTensor

from fastrnn.nn import Hgru1d, PolyNorm
from fastrnn.ops import delta_rule, gla, linear_scan, relative_shift

from ..helpers import ROOT, assert_close, transposing_saved_tensors


def make_scan(device, T, B):
    return linear_scan, [torch.rand(T, B, 8, device=device), torch.randn(T, B, 8, device=device)]


def make_complex_scan(device, T, B):
    def scan(a, x):
        h = linear_scan(torch.complex(a, a / 2), torch.complex(x, -x))
        return h.real + h.imag

    return scan, [torch.rand(T, B, 8, device=device) * 0.8, torch.randn(T, B, 8, device=device)]


def make_hgru(device, T, B):
    return Hgru1d(8).to(device), [torch.randn(T, B, 8, device=device)]


def make_gla(device, T, B):
    q, k, v, g = torch.randn(4, B, T, 2, 4, device=device)
    return (lambda *inputs: gla(*inputs)[0]), [q, k, v, logsigmoid(g)]


def make_chunked_gla(device, T, B):
    return (lambda *inputs: gla(*inputs, mode="chunk")[0]), make_gla(device, T, B)[1]


def make_delta(device, T, B, **options):
    *inputs, g = make_gla(device, T, B)[1]
    options["normalize_qk"] = True
    return (lambda *inputs: delta_rule(*inputs, **options)[0]), [*inputs, g, torch.rand_like(g[..., 0])]


def make_chunked_delta(device, T, B):
    op, (*inputs, g, beta) = make_delta(device, T, B, mode="chunk")
    return op, [*inputs, g[..., 0].clone(), beta]


def make_poly_norm(device, T, B):
    return PolyNorm().to(device), [torch.randn(T, B, 8, device=device)]


def make_relative_shift(device, T, B):
    return relative_shift, [torch.randn(B, T, 100, device=device)]


@pytest.fixture(
    params=[
        *(make_scan, make_complex_scan, make_hgru, make_gla, make_chunked_gla),
        *(make_delta, make_chunked_delta, make_poly_norm, make_relative_shift),
    ],
    ids=lambda make: make.__name__[5:],
)
def make(request):
    return request.param


def step(op, inputs, cotangent=None):
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = op(*leaves)
    loss = y.sum() if cotangent is None else (y * cotangent).sum()
    return [y.detach(), *torch.autograd.grad(loss, leaves)]


def assert_same(actual, expected, tolerance=2e-6):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)


@pytest.mark.parametrize(
    "restride",
    [lambda x: x.repeat_interleave(2, -1)[..., ::2], lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)],
    ids=["sliced", "transposed"],
)
def test_strided_inputs_and_a_stride_zero_gradient(device, make, restride):
    op, inputs = make(device, 5, 2)
    assert_same(step(op, [restride(x) for x in inputs]), step(op, inputs, torch.ones_like(op(*inputs))))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_is_refused(hardware, make):
    if make is make_complex_scan:
        pytest.skip("it computes with its inputs first")
    op, (first, *others) = make(hardware, 5, 2)
    with pytest.raises(TypeError, match="is a nested tensor"):
        op(torch.nested.nested_tensor(list(first)), *others)


def test_a_saved_tensor_that_changed_is_refused(kernel_device, make):
    if make is make_relative_shift:
        pytest.skip("it saves nothing")
    op, inputs = make(kernel_device, 5, 2)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x[:1] if x.ndim else x):
        y = op(*(x.requires_grad_() for x in inputs))
    ours = next(node for node in ancestors(y.grad_fn) if isinstance(node, torch.autograd.function.BackwardCFunction))
    with torch.no_grad(), pytest.raises(RuntimeError, match="has changed its shape, dtype or device"):
        ours.apply(y)


def test_saved_tensors_may_come_back_with_other_strides(kernel_device, make):
    op, inputs = make(kernel_device, 5, 2)
    expected = step(op, inputs)
    with transposing_saved_tensors():
        assert_same(step(op, inputs), expected)


def test_a_gradient_of_zeros_that_has_no_memory(kernel_device, make):
    op, inputs = make(kernel_device, 5, 2)
    _, *grads = step(lambda *leaves: op(*leaves).sgn(), inputs)
    assert not any(grad.any() for grad in grads)


def test_a_tensor_that_has_outlived_its_transform(kernel_device, make):
    (op, inputs), escaped = make(kernel_device, 3, 2), []
    torch.func.grad(lambda x: escaped.append(x.detach()) or x.sum())(inputs[0])
    for mode in torch.enable_grad, torch.no_grad:
        with mode():
            assert torch.equal(op(escaped[0], *inputs[1:]), op(*inputs))


def test_gradients_switched_on_inside_inference_mode(kernel_device, make):
    op, inputs = make(kernel_device, 3, 2)
    leaves = [x.requires_grad_() for x in inputs]
    with torch.inference_mode(), torch.enable_grad():
        y = op(*leaves)
    assert torch.equal(y, op(*leaves))


def test_a_step_under_a_dispatch_mode(kernel_device, make):
    op, inputs = make(kernel_device, 3, 2)
    with allow_mutation_on_saved_tensors():
        found = step(op, inputs)
    assert_same(found, step(op, inputs))


def test_a_tensor_subclass_without_memory_is_refused(kernel_device):
    x = TwoTensor(*(torch.ones(3, 4, device=kernel_device) for _ in range(2)))
    with pytest.raises(TypeError, match="plain tensors, not a TwoTensor"):
        linear_scan(x, x)


def ancestors(node):
    yield node
    for parent, _ in node.next_functions:
        yield from () if parent is None else ancestors(parent)


def test_make_fx_records_the_kernels(kernel_device, make):
    op, inputs = make(kernel_device, 5, 2)
    traced = make_fx(lambda *leaves: op(*leaves))(*inputs)
    others = [x / 2 for x in inputs]
    assert_same([traced(*others)], [op(*others)])


def test_backward_twice_changes_nothing(device, make):
    op, inputs = make(device, 5, 2)
    leaves = [x.clone().requires_grad_() for x in inputs]
    y = op(*leaves) + leaves[0]
    g = torch.randn_like(y)
    expected, original = step(op, inputs, g)[1:], g.clone()
    expected[0] = expected[0] + g
    op(*(x / 2 for x in leaves))  # A second forward must not disturb what the first one saved.
    for _ in range(2):
        assert_same(torch.autograd.grad(y, leaves, g, retain_graph=True), expected)
    assert_same([g, *leaves], [original, *inputs], 0)


@pytest.mark.parametrize(("T", "B"), [(5, 0), (0, 2)])
def test_empty_input(device, make, T, B):
    op, inputs = make(device, T, B)
    y = op(*(x.requires_grad_() for x in inputs))
    y.sum().backward()
    assert y.shape == inputs[0].shape
    assert inputs[-1].grad.shape == inputs[-1].shape


def test_compiled_whole(hardware, make):
    op, inputs = make(hardware, 40, 2)

    def normed(*leaves):
        return torch.nn.functional.layer_norm(op(*leaves), leaves[0].shape[-1:])

    torch.compiler.reset()
    cotangent = torch.randn_like(inputs[0])
    assert_same(step(torch.compile(normed, fullgraph=True), inputs, cotangent), step(normed, inputs, cotangent), 2e-5)


@pytest.mark.parametrize("attention", [gla, delta_rule])
def test_compiled_with_packed_sequences_and_states(device, attention):
    offsets = torch.tensor([0, 2, 2, 7], device=device)

    def packed(q, k, v, g, state):
        o, final = attention(q, k / 4, v, g, initial_state=state, output_final_state=True, cu_seqlens=offsets)
        return o.sum() + final.square()

    inputs = [*make_gla(device, 7, 1)[1], torch.randn(3, 2, 4, 4, device=device)]
    torch.compiler.reset()
    assert_same(step(torch.compile(packed, fullgraph=True, backend="aot_eager"), inputs), step(packed, inputs))


def test_importing_the_layers_loads_nothing_heavy():
    code = "import sys, fastrnn.nn, fastrnn.ops; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert not {"pandas", "fastrnn.runners", "fastrnn.factory", "torch._dynamo", "triton"} & set(loaded.split())


@pytest.mark.gpu
def test_side_stream_and_default_device(make):
    op, inputs = make("cuda", 70, 2)
    expected = step(op, inputs)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), torch.device("cuda"):
        torch.cuda._sleep(10**7)  # A launch on the wrong stream would run ahead of these copies.
        actual = step(op, [x.clone() for x in inputs])
    stream.synchronize()
    assert_same(actual, expected, 0)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_the_current_one(make):
    op, inputs = make("cuda:1", 70, 2)
    with torch.cuda.device(1):
        expected = step(op, inputs)
    assert_same(step(op, inputs), expected, 0)


@pytest.mark.gpu
def test_cuda_graph_replays_on_new_values(make):
    op, inputs = make("cuda", 70, 2)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(op, inputs)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(op, inputs)
    for x in inputs:
        x.mul_(0.5)
    graph.replay()
    assert_same(replayed, step(op, inputs), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("T", [300, 5000])
def test_repeats_are_identical(make, T):
    op, inputs = make("cuda", T, 3)
    first = step(op, inputs)
    for _ in range(20):
        assert_same(step(op, inputs), first, 0)
