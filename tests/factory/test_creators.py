import pytest
import torch
from torch import nn

import fastrnn.nn
from fastrnn import factory
from fastrnn._unsupported import Unsupported
from fastrnn.factory._bundle import tensors_in
from fastrnn.runner import get_nn_runners, nn_runners

from ..helpers import assert_close

SIZES = {"seqLength": 5, "inputSize": 3, "hiddenSize": 4, "miniBatch": 2, "device": "cpu", "seed": 0}
LSTMS = ["cudnn", "py", "jit", "jit_premul", "jit_premul_bias", "jit_multilayer", "jit_dropout", "fused"]
DERIVED = ("lstm_dropout", "lstm_layernorm", "vl_lstm")
ONE_WAY = ["jit_simple", *(name for name, runner in nn_runners.items() if runner.family.name in DERIVED)]
# LSTM(1, 1) with weights 0.5, biases 0 and a zero state, on three ones.
Y, C_N, DC_DX = [0.1742697187, 0.3090589306, 0.4071906551], 0.7230616145, [0.2181280599, 0.2884628359, 0.3439763101]


def shapes(nested):
    return list(nested.shape) if isinstance(nested, torch.Tensor) else type(nested)(map(shapes, nested))


def halves(name, **keywords):
    ((_, creator, _),) = get_nn_runners(name)
    bundle = creator(**{"seqLength": 3, "inputSize": 1, "hiddenSize": 1, "miniBatch": 1, "device": "cpu"} | keywords)
    with torch.no_grad():
        for x in tensors_in(bundle.inputs[1]):
            x.zero_()
        for x in tensors_in(bundle.inputs[0]):
            x.fill_(1)
        for parameter in bundle.params:
            parameter.fill_(0.5 if parameter.ndim == 2 else 0)
    return bundle


def test_draw_order():
    torch.manual_seed(0)
    expected = [torch.randn(5, 2, 3), torch.randn(2, 2, 4), torch.randn(2, 2, 4), *nn.LSTM(3, 4, 2).parameters()]
    x, state, weights, module = factory.lstm_inputs(numLayers=2, **SIZES)
    assert module is None
    torch.testing.assert_close([x, *state, *factory.flatten_list(weights)], expected, rtol=0, atol=0)
    assert torch.equal(factory.lstm_inputs(**SIZES, dtype=torch.bfloat16)[0], x.bfloat16())


@pytest.mark.parametrize("creator", [factory.pytorch_gru_creator, factory.gru_creator, factory.fused_gru_creator])
def test_gru_draw_order(creator):
    torch.manual_seed(0)
    expected = [torch.randn(5, 2, 3), torch.randn(4, 2, 4), *nn.GRU(3, 4, 2, bidirectional=True).parameters()]
    bundle = creator(numLayers=2, bidirectional=True, **SIZES)
    torch.testing.assert_close([*bundle.inputs[:2], *bundle.params], expected, rtol=0, atol=0)
    assert shapes(bundle.forward(*bundle.inputs)) == ([5, 2, 8], [4, 2, 4])


def test_the_fused_runners_hold_our_layers():
    lstm, packing, gru = (nn_runners[name].creator(**SIZES).forward for name in ("fused", "vl_fused", "gru_fused"))
    assert [type(lstm), type(packing.layer), type(gru)] == [fastrnn.nn.LSTM, fastrnn.nn.LSTM, fastrnn.nn.GRU]


@pytest.mark.parametrize("name", ONE_WAY)
def test_a_creator_with_one_direction_refuses_two(name):
    with pytest.raises(Unsupported, match="it has one direction"):
        nn_runners[name].creator(**SIZES, bidirectional=True)


@pytest.mark.parametrize("name", [name for name, runner in nn_runners.items() if runner.family.name == "lstm"])
def test_a_creator_has_the_projection_or_refuses_it(name):
    if name in ("cudnn", "aten", "fused"):
        assert nn_runners[name].creator(**SIZES, proj_size=2).forward.proj_size == 2
    else:
        with pytest.raises(Unsupported, match="it has no projection"):
            nn_runners[name].creator(**SIZES, proj_size=2)


def test_bundle_layouts():
    x, state, params = [5, 2, 3], ([1, 2, 4], [1, 2, 4]), [[16, 3], [16, 4], [16], [16]]
    flat, y = ([2, 4], [2, 4]), [5, 2, 4]
    for creator, inputs, output in [
        (factory.pytorch_lstm_creator, [x, state], (y, state)),
        (factory.lstm_creator, [x, state, *params], (y, state)),
        (factory.lstm_simple_creator, [x, *flat, *params], flat),
        (factory.lstm_multilayer_creator, [x, state, params], (y, state)),
        (factory.lnlstm_creator, [x, [flat]], (y, [flat])),
        (factory.dropoutlstm_creator, [x, [flat]], (y, [flat])),
    ]:
        bundle = creator(**SIZES, unheard_of=1)
        out = bundle.forward(*bundle.inputs)
        assert (shapes(bundle.inputs), shapes(out)) == (inputs, output)
        bundle.backward(*bundle.backward_setup(out, 3))
        assert all(parameter.grad.any() for parameter in bundle.params)


def test_variable_lengths():
    sequences, lengths, *_ = factory.varlen_lstm_inputs(**SIZES | {"seqLength": 10, "miniBatch": 200})
    assert [len(x) for x in sequences] == lengths.tolist()
    assert set(lengths.tolist()) == set(range(3, 11))
    bundle = factory.varlen_lstm_creator(**SIZES, numLayers=2)
    ys = [[len(x), 1, 4] for x in bundle.inputs[0]]
    assert shapes(bundle.forward(*bundle.inputs)) == (ys, ([[2, 1, 4]] * 2, [[2, 1, 4]] * 2))


@pytest.mark.parametrize("name", LSTMS)
def test_known_lstm(name):
    bundle = halves(name)
    x = bundle.inputs[0].requires_grad_()
    y, _, c = tensors_in(bundle.forward(*bundle.inputs))
    assert y.flatten().tolist() == pytest.approx(Y, abs=1e-6)
    assert c.item() == pytest.approx(C_N, abs=1e-6)
    assert torch.autograd.grad(c.sum(), x)[0].flatten().tolist() == pytest.approx(DC_DX, abs=1e-6)
    bundle = halves(name, dtype=torch.bfloat16)
    assert bundle.forward(*bundle.inputs)[0].flatten().tolist() == pytest.approx(Y, abs=5e-3)


@pytest.mark.parametrize("name", ["vl_cudnn", "vl_py", "vl_jit", "vl_fused"])
def test_known_lstm_with_unsorted_lengths(name):
    bundle = halves(name, miniBatch=3)
    _, (h, _) = bundle.forward([torch.ones(length, 1) for length in (1, 3, 2)], *bundle.inputs[1:])
    assert torch.cat(tensors_in(h), 1).flatten().tolist() == pytest.approx([Y[0], Y[2], Y[1]], abs=1e-6)


@pytest.mark.parametrize("name", ["cudnn_dropout", "jit_dropout"])
def test_dropout(name):
    bundle = halves(name, numLayers=2, dropout=1.0)
    assert not bundle.forward(*bundle.inputs)[0].any()
    expected = [0.0236458695, 0.0613642765, 0.1058952771]
    assert bundle.forward.eval()(*bundle.inputs)[0].flatten().tolist() == pytest.approx(expected, abs=1e-6)

    def dropped(seed):
        bundle = halves(name, numLayers=2, seqLength=1, miniBatch=4000, seed=seed)
        return bundle.forward(*bundle.inputs)[0] == 0

    assert dropped(1).float().mean().item() == pytest.approx(0.4, abs=0.03)
    assert torch.equal(dropped(1), dropped(1))
    assert not torch.equal(dropped(1), dropped(2))


@pytest.mark.parametrize("layers", [2, 3])
def test_multilayer_returns_every_step_on_every_call(hardware, layers):
    keywords = SIZES | {"numLayers": layers, "device": hardware, "dtype": torch.float64}
    bundle, control = factory.lstm_multilayer_creator(**keywords), factory.pytorch_lstm_creator(**keywords)
    for _ in range(6):
        assert_close(bundle.forward(*bundle.inputs)[0], control.forward(*control.inputs)[0], 1e-12)


@pytest.mark.parametrize(
    "name", ["jit", "jit_premul", "jit_simple", "jit_multilayer", "jit_layernorm", "vl_jit", "gru_jit", "hgru_jit"]
)
def test_scripted_runners_have_their_loop_in_the_graph(name):
    bundle = get_nn_runners(name)[0].creator(**SIZES)
    assert "prim::Loop" in str(bundle.forward.graph_for(*bundle.inputs))


def test_an_eager_fallback_is_never_called_compiled():
    bundle = factory.lstm_compile_creator(**SIZES)
    with torch.compiler.set_stance("force_eager"), pytest.raises(Unsupported, match="switched off"):
        bundle.forward(*bundle.inputs)


def test_bad_size():
    with pytest.raises(ValueError, match="hiddenSize is 0"):
        factory.hgru_creator(hiddenSize=0)
