"""LSTM and GRU under torch.compile, torch.export and TorchScript."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from fastrnn.nn import GRU, LSTM, convert
from fastrnn.ops._rnn import plan

from .rnn_helpers import FP32, H, I, assert_like_torch, assert_same, call, cells, original, random_state


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(layer, backend="aot_eager", **options):
    """The reference, a torch.nn layer, stays as it is."""
    return torch.compile(layer, fullgraph=True, backend=backend, **options) if type(layer) in (LSTM, GRU) else layer


def call_compiled(layer, *inputs, backend="aot_eager", **options):
    return call(compiled(layer, backend), *inputs, **options)


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


def test_default_compiler(rnn_device):
    layer = LSTM(I, H, batch_first=True, bidirectional=True, device=rnn_device)
    x = torch.randn(2, 4, I, device=rnn_device)
    assert_like_torch(layer, x, *random_state(layer, 2), use=call_compiled, backend="inductor")


@cells
def test_stack_without_biases_or_state(rnn_device, kind):
    layer = kind(I, H, 2, bias=False, device=rnn_device)
    assert_like_torch(layer, torch.randn(4, I, device=rnn_device), use=call_compiled)


@pytest.mark.parametrize(
    ("kind", "lengths", "with_state"),
    [(LSTM, [1, 4, 2], True), (GRU, [1, 4, 2], False), (GRU, [4, 2, 1], True), (LSTM, [4, 2, 1], False)],
    ids=str,
)
def test_packed(rnn_device, kind, lengths, with_state):
    layer = kind(I, H, bidirectional=True, device=rnn_device)
    inputs = torch.randn(4, 3, I, device=rnn_device), *(random_state(layer, 3) if with_state else [])
    assert_like_torch(layer, *inputs, use=call_compiled, lengths=lengths, enforce_sorted=lengths[0] == 4)


@pytest.mark.parametrize("enforce_sorted", [True, False])
def test_packing_inside_a_function_with_graph_breaks(cuda_kernel_device, enforce_sorted):
    layer = GRU(I, H, 2, device=cuda_kernel_device)

    def step(x, lengths):
        y, h = layer(pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted))
        return torch.compiler.disable(pad_packed_sequence)(y)[0], h  # PyTorch 2.11 fails to compile the padding.

    function = torch.compile(step, backend="aot_eager")
    for lengths in torch.tensor([4, 2, 1]), torch.tensor([3, 3]):
        x = torch.randn(4, len(lengths), I, device=cuda_kernel_device, requires_grad=True)
        results = [[out, torch.autograd.grad(out[0].sum(), x)] for out in (function(x, lengths), step(x, lengths))]
        assert_same(*results, FP32)


def test_packed_state_for_another_batch_size(rnn_device):
    layer = GRU(I, H, device=rnn_device)
    packed = pack_padded_sequence(torch.ones(4, 3, I, device=rnn_device), [4, 2, 1])
    with pytest.raises((RuntimeError, ValueError), match=r"batch_sizes|sequences"):
        compiled(layer)(packed, *random_state(layer, 2))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{}, {"proj_size": 4}, {"proj_size": 4, "bias": False}], ids=str)
def test_what_the_kernels_do_not_cover(hardware, options):
    layer = LSTM(I, H, bidirectional=True, device=hardware, dtype=torch.float64, **options)
    assert_like_torch(layer, torch.randn(4, 2, I).to(layer.weight_ih_l0), *random_state(layer, 2), use=call_compiled)


def test_new_sizes_do_not_compile_again(rnn_device):
    layer, counter = GRU(I, H, device=rnn_device), CompileCounterWithBackend("aot_eager")
    function = compiled(layer, counter)
    for T, B in (2, 2), (3, 4), (5, 3), (4, 9), (6, 5):
        x = torch.randn(T, B, I, device=rnn_device)
        assert_same(function(x), layer(x), FP32)
    assert counter.frame_count == 2  # Once for the first size, and once for all sizes.


def test_path_changes_with_the_batch_size(cuda_kernel_device, monkeypatch):
    monkeypatch.setattr(plan, "largest_batch", lambda *_: 3)
    layer, counter = GRU(I, H, device=cuda_kernel_device), CompileCounterWithBackend("aot_eager")
    function = compiled(layer, counter, dynamic=True)
    for B in 2, 3, 4, 5:
        x = torch.randn(6, B, I, device=cuda_kernel_device)
        assert_same(function(x), original(layer)(x), FP32)
    assert ["pytorch_rnn" in graph.code for graph in counter.graphs] == [False, True]


def test_dropout_and_eval_mode(rnn_device):
    layer, x = GRU(I, H, 2, dropout=0.5, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)
    function = compiled(layer)
    assert not torch.equal(function(x)[0], function(x)[0])
    layer.eval()
    with torch.no_grad():
        assert_same(function(x), layer(x), FP32)


def test_autocast(rnn_device):
    layer, x = GRU(I, H, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)
    with torch.autocast(rnn_device, torch.bfloat16):
        y = compiled(layer)(x)[0]
    assert y.dtype == torch.bfloat16
    assert_same(*[[z, torch.autograd.grad(z.sum(), layer.weight_hh_l0)] for z in (y, layer(x)[0])], 2.4e-2)


def test_converted_model_with_changing_reparametrised_weights(rnn_device):
    model = convert(Model(parametrizations.weight_norm(nn.LSTM(I, H, device=rnn_device), "weight_hh_l0")))
    function, x = torch.compile(model, fullgraph=True, backend="aot_eager"), torch.randn(3, 2, I, device=rnn_device)
    for _ in range(2):
        results = [[y, torch.autograd.grad(y.sum(), list(model.parameters()))] for y in (function(x), model(x))]
        assert_same(*results, FP32)
        model.rnn.parametrizations.weight_hh_l0.original0.data *= 2


@cells
def test_compiling_keeps_the_path(cuda_kernel_device, kind):
    layer, counter = kind(I, H, device=cuda_kernel_device), CompileCounterWithBackend("eager")
    compiled(layer, counter)(torch.randn(3, 2, I, device=cuda_kernel_device))
    ours = [str(node.target) for node in counter.graphs[0].graph.nodes if str(node.target).startswith("fastrnn.")]
    assert ours
    assert not any("pytorch" in name for name in ours)


def test_compiled_function_transform():
    layer, x = GRU(I, H), torch.randn(3, 2, I)
    gradient = torch.func.grad(lambda x: layer(x)[0].sum())
    assert_same(torch.compile(gradient, backend="aot_eager")(x), gradient(x), FP32)
    assert_same(torch.compile(torch.vmap(gradient, 1, 1), fullgraph=True, backend="aot_eager")(x), gradient(x), FP32)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("strict", [True, False])
def test_export_uses_only_pytorch_operators(cuda_kernel_device, strict, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")  # Export reads the older, joint switch.
    model, x = Model(LSTM(I, H, device=cuda_kernel_device)), torch.randn(3, 2, I, device=cuda_kernel_device)
    program = torch.export.export(model, (x,), strict=strict)
    assert "torch.ops.fastrnn" not in program.graph_module.code
    assert_same(program.module()(x), model(x), 3e-3)


@cells
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_tracing(cuda_kernel_device, kind):
    layer, (x, other) = kind(I, H, device=cuda_kernel_device), torch.randn(2, 3, 2, I, device=cuda_kernel_device)
    traced = torch.jit.trace(layer, x)
    assert f"aten::{kind.__name__.lower()}" in str(traced.graph)
    assert_same(tree_leaves(traced(other)), layer(other), FP32)


@cells
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_swaps_the_layer_and_says_so(kind):
    model, x = Model(kind(I, H)), torch.randn(3, 2, I)
    expected, weight = model(x), model.rnn.weight_hh_l0
    with pytest.warns(UserWarning, match=f"torch.nn.{kind.__name__} replaces this layer"):
        scripted = torch.jit.script(model)
    assert_same(scripted(x), expected)
    assert type(convert(model).rnn) is kind
    assert model.rnn.weight_hh_l0 is weight


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting_refuses_a_subclass():
    class Custom(GRU):
        pass

    with pytest.raises(TypeError, match="TorchScript cannot compile Custom"):
        torch.jit.script(Model(Custom(I, H)))
