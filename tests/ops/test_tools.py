"""PyTorch's tools work on every operation: torch.func, second derivatives, traces, export and ONNX."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence

from fastrnn import nn as ours
from fastrnn.ops import delta_rule, gla, linear_scan, relative_shift

from ..helpers import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


class Calling(nn.Module):
    def __init__(self, function, layer=None):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, x):
        return self.function(x) if self.layer is None else self.function(self.layer, x)


def complex_scan(x):
    h = linear_scan(torch.complex(x.sin(), x.cos()) * 0.9, torch.complex(x, x.flip(2)), x[0].cos())
    return h.real + 2 * h.imag


def attention(x, **options):
    x = x[None]
    state = x[:, :1].transpose(1, 2) * x[:, :1].permute(0, 2, 3, 1)
    o, final = gla(x, x.cos(), x.sin(), -x.sigmoid() / 9, initial_state=state, output_final_state=True, **options)
    return o + final.sum(-1)


def packed_attention(x):
    x, offsets = x[None], torch.tensor([0, 2, 2, 5], device=x.device)
    o, final = gla(x, x.cos(), x.sin(), None, -x.sigmoid(), cu_seqlens=offsets, reverse=True, output_final_state=True)
    return o + final[0].sum(-1) - final[2].sum(-2)


def delta(x, by_head=False, **options):
    x = x[None]
    g, keys = -x.sigmoid() / 9, x[:, :, :1]
    inputs = keys, keys.cos(), x.sin(), g[..., 0] if by_head else g, x[..., 1].sigmoid()
    o, final = delta_rule(*inputs, normalize_qk=True, output_final_state=True, **options)
    return o + final.sum((0, -1))


def hgru_with_state(layer, x):
    y, (real, imaginary) = layer(x, 0.1, initial_state=[x[0], x[0].cos()], output_final_state=True)
    return y + real - imaginary


MODELS = {
    "scan": lambda: Calling(lambda x: linear_scan(x[0].sigmoid(), x, x[1], reverse=True)),
    "complex scan": lambda: Calling(complex_scan),
    "gla": lambda: Calling(attention),
    "chunked gla": lambda: Calling(lambda x: attention(x, mode="chunk", reverse=True, state_v_first=True)),
    "packed gla": lambda: Calling(packed_attention),
    "delta": lambda: Calling(delta),
    "packed delta": lambda: Calling(lambda x: delta(x, True, mode="chunk", cu_seqlens=torch.tensor([0, 2, 2, 5]))),
    "shift": lambda: Calling(relative_shift),
    "PolyNorm": ours.PolyNorm,
    "BiHgru1d": lambda: ours.BiHgru1d(4),
    "HgruReal1d": lambda: Calling(lambda layer, x: layer(x, x[0, 0].sigmoid()), ours.HgruReal1d(4)),
    "Hgru1d": lambda: Calling(hgru_with_state, ours.Hgru1d(4)),
}
LAYERS = {
    "stack": lambda: Calling(lambda layer, x: layer(x, (x[:4], x[1:]))[1][1], ours.LSTM(4, 4, 2, bidirectional=True)),
    "packed": lambda: Calling(
        lambda layer, x: layer(pack_padded_sequence(x, [2, 5], enforce_sorted=False), x[:1])[0].data, ours.GRU(4, 4)
    ),
    "projected": lambda: Calling(lambda layer, x: layer(x)[0], ours.LSTM(4, 4, proj_size=2, bidirectional=True)),
    "reset": lambda: Calling(lambda layer, x: layer(x, reset=x[..., 0] > 0.5)[0], ours.RNN(4, 4, bias=False)),
}
every_model = pytest.mark.parametrize("name", MODELS)


def sample(device="cpu", steps=5):
    return torch.randn(steps, 2, 4, device=device)


def gradients(model, x, **options):
    return torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()], **options)


def assert_all_close(actual, expected, tolerance=2e-4):
    for found, truth in zip(actual, expected, strict=True):
        assert_close(found.cpu(), truth.cpu(), tolerance)


def assert_penalty(model, x, tolerance=2e-4, context=None):
    """Half the gradients' square has the gradient that their differences, along themselves, give in float64."""
    leaves, exact = [x.requires_grad_(), *model.parameters()], []
    first = gradients(
        model if context is None else Calling(context(lambda model, x: model(x)), model), x, create_graph=True
    )
    second = torch.autograd.grad(sum(g.square().sum() for g in first) / 2, leaves, materialize_grads=True)
    for step in 1e-7, -1e-7:
        moved, at = copy.deepcopy(model).double(), x.detach().double().requires_grad_()
        for leaf, g in zip([at, *moved.parameters()], first, strict=True):
            leaf.detach().add_(step * g.detach().double())
        exact.append(gradients(moved, at))
    assert_all_close(second, [(ahead - behind) / 2e-7 for ahead, behind in zip(*exact, strict=True)], tolerance)


@every_model
def test_a_gradient_penalty(device, name):
    assert_penalty(MODELS[name]().to(device), sample(device))


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_through_a_layer(cuda_kernel_device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    model, x = LAYERS[name]().to(cuda_kernel_device), sample(cuda_kernel_device)
    assert model.layer.backend(x).startswith("cuda")
    assert_penalty(model, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert_penalty(model, x.detach())


def test_a_gradient_penalty_reaches_weights_that_autocast_cast(cuda_kernel_device):
    model, x = LAYERS["packed"]().to(cuda_kernel_device), sample(cuda_kernel_device)
    assert_penalty(model, x, 2e-2, torch.autocast(cuda_kernel_device, torch.float16))


@every_model
def test_func(device, name):
    model, x, tangent = MODELS[name]().to(device), sample(device).requires_grad_(), sample(device)
    expected = gradients(model, x)[0]
    assert_all_close([torch.func.grad(lambda x: model(x).sin().sum())(x)], [expected])
    assert_all_close(torch.vmap(model)(torch.stack([x, tangent])), [model(x), model(tangent)])
    slope = torch.func.jvp(lambda x: model(x).sin().sum(), (x,), (tangent,))[1]
    torch.testing.assert_close(slope, (expected * tangent).sum(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", [*MODELS, *LAYERS])
def test_forward_mode_and_batched_gradients(kernel_device, cuda_kernel_device, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "ieee")
    model, x = (MODELS | LAYERS)[name]().to(kernel_device), sample(kernel_device).requires_grad_()
    y = model(x)
    cotangents, tangent = torch.randn(2, *y.shape, device=y.device), torch.randn_like(x)
    expected = [torch.autograd.grad(y, x, g, retain_graph=True)[0] for g in cotangents]
    assert_all_close(torch.autograd.grad(y, x, cotangents, is_grads_batched=True)[0], expected)
    if name != "packed":  # PyTorch cannot pack a dual tensor.
        with forward_ad.dual_level():
            slopes = forward_ad.unpack_dual(model(forward_ad.make_dual(x, tangent))).tangent
        torch.testing.assert_close((slopes * cotangents[0]).sum(), (expected[0] * tangent).sum(), rtol=1e-3, atol=1e-4)


def other_sample(name, device="cpu"):
    return sample(device, 5 if name.startswith("packed") else 150)


@every_model
def test_a_saved_trace_takes_another_length(hardware, name):
    model, x, file = MODELS[name]().to(hardware), other_sample(name, hardware), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, sample(hardware)), file)
    with torch.jit.optimized_execution(False):
        assert_all_close([torch.jit.load(io.BytesIO(file.getvalue()))(x)], [model(x)])


@pytest.mark.parametrize("strict", [False, True])
@every_model
def test_export_needs_no_fastrnn(hardware, name, strict):
    model, x = MODELS[name]().to(hardware), sample(hardware)
    program = torch.export.export(model, (sample(hardware),), strict=strict)
    assert not [node for node in program.graph.nodes if "fastrnn" in str(node.target)]
    assert_all_close([program.module()(x)], [model(x)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["scan", "gla", "delta", "shift", "Hgru1d"])
def test_export_with_any_length(name, strict):
    model, length = MODELS[name](), torch.export.Dim("T", min=2)
    exported = torch.export.export(model, (sample(),), dynamic_shapes=[{0: length}], strict=strict).module()
    for x in sample(steps=2), sample(steps=64), other_sample(name):
        assert_all_close([exported(x)], [model(x)])


@pytest.mark.parametrize("attention", [gla, delta_rule])
def test_export_with_any_packing(attention):
    class Packed(nn.Module):
        def forward(self, x, offsets):
            return attention(x, x.cos() / 2, x, -x.sigmoid(), cu_seqlens=offsets, output_final_state=True)

    sizes = [{1: torch.export.Dim("T")}, {0: torch.export.Dim("offsets", min=3)}]
    program = torch.export.export(Packed(), (sample()[None], torch.tensor([0, 1, 1, 3, 5])), dynamic_shapes=sizes)
    inputs = sample(steps=70)[None], torch.tensor([0, 66, 69, 70])
    assert_all_close(program.module()(*inputs), Packed()(*inputs))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "complex scan"])
def test_onnx(name):
    pytest.importorskip("onnxscript")
    model, x = MODELS[name]().eval(), sample()
    proto = torch.onnx.export(model, (sample(),), dynamo=True, verbose=False).model_proto
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator(proto)
    assert_all_close([torch.tensor(evaluator.run(None, {proto.graph.input[0].name: x.numpy()})[0])], [model(x)])


def test_offsets_are_an_input_of_a_trace():
    def attend(x, offsets):
        return gla(x, x, x, -x.sigmoid(), cu_seqlens=offsets)[0]

    x, offsets = sample()[None], torch.tensor([0, 4, 5])
    assert_all_close([torch.jit.trace(attend, (x, torch.tensor([0, 1, 5])))(x, offsets)], [attend(x, offsets)])


def test_backend_names_the_tool(kernel_device):
    labels, layers = [], [ours.Hgru1d(4).to(kernel_device), ours.PolyNorm()]
    torch.func.grad(lambda x: labels.extend(layer.backend(x) for layer in layers) or x.sum())(sample(kernel_device))
    assert labels == ["pytorch (inside a torch.func transform)"] * 2


@pytest.mark.parametrize("kind", [ours.Hgru1d, ours.BiHgru1d, ours.HgruReal1d, lambda _: ours.PolyNorm()])
def test_a_layer_built_on_the_meta_device_can_be_initialised(kind):
    with torch.device("meta"):
        layer = kind(4)
    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.detach().fill_(torch.nan)
    for module in layer.modules():
        module.reset_parameters()
    assert not any(parameter.isnan().any() for parameter in layer.parameters())
    assert all(torch.equal(x, layer.get_parameter(name)) for name, x in kind(4).named_parameters() if "theta" in name)


@pytest.mark.parametrize("name", ["scan", "shift", "PolyNorm", "BiHgru1d"])
def test_a_graph_is_created_on_the_meta_device(name):
    x = sample("meta").requires_grad_()
    assert gradients(MODELS[name]().to("meta"), x, create_graph=True)[0].shape == x.shape


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_traced_cell_takes_other_packed_sequences(is_sorted):
    def run(x, lengths):
        ys, h = layer(pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return ys.data, h

    layer = ours.Recurrent(nn.GRUCell(4, 4), reverse=True).requires_grad_(False)
    traced = torch.jit.trace(run, (sample(), torch.tensor([5, 2])))
    for lengths in [5, 4], [3, 2, 2], [4]:
        arguments = torch.randn(5, len(lengths), 4), torch.tensor(lengths)
        assert_all_close(traced(*arguments), run(*arguments))


def test_a_trace_with_reset_takes_other_packed_sequences():
    layer, x = ours.GRU(4, 4, bidirectional=True).requires_grad_(False), torch.randn(5, 3, 4)

    def run(x, lengths):
        y, h = layer(pack_padded_sequence(x, lengths, enforce_sorted=False), reset=x[..., 0] > 0.5)
        return y.data, h

    traced = torch.jit.trace(run, (x, torch.tensor([5, 2, 3])))
    for lengths in torch.tensor([[1, 5, 4], [5, 5, 3]]):
        torch.testing.assert_close(traced(x, lengths), run(x, lengths))


@pytest.mark.parametrize("attention", [attention, delta])
def test_attention_on_the_meta_device_and_in_the_older_onnx_exporter(attention):
    x = torch.randn(5, 2, 4)
    assert attention(x.to("meta")).shape == attention(x).shape
    reference, file = pytest.importorskip("onnx.reference"), io.BytesIO()
    torch.onnx.export(Calling(attention), (x,), file, dynamo=False, input_names=["x"])
    (found,) = reference.ReferenceEvaluator(file.getvalue()).run(None, {"x": x.cos().numpy()})
    torch.testing.assert_close(torch.tensor(found), attention(x.cos()))
