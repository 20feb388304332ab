"""The defaults, keywords and layouts that users' own code is written against."""

import inspect

import pytest
import torch
from torch.nn.functional import logsigmoid

from fastrnn import bench, factory, test
from fastrnn.nn import Hgru1d
from fastrnn.ops.head_first import fused_chunk_gla, fused_recurrent_gla, naive_recurrent_gla
from fastrnn.runners import nn_runners

from ..factory.test_creators import SIZES, shapes

CLASSIC = {"seqLength": 100, "numLayers": 1, "inputSize": 512, "hiddenSize": 512, "miniBatch": 64}


@pytest.mark.parametrize(
    ("function", "defaults"),
    [
        (test.test_rnns, {"check_grad": True, "verbose": False, **CLASSIC, "device": None, "seed": 17}),
        (bench.trainbench, {"nloops": 100, "warmup": 10, **CLASSIC, "device": None, "seed": None}),
    ],
    ids=["test_rnns", "trainbench"],
)
def test_the_order_and_defaults_of_fastrnns(function, defaults):
    _, _, *rest = inspect.signature(function).parameters.values()
    assert [(p.name, p.default) for p in rest if p.kind is p.POSITIONAL_OR_KEYWORD] == list(defaults.items())


def test_a_creator_without_sizes():
    bundle = factory.pytorch_lstm_creator(device="cpu")
    assert bundle._fields == ("inputs", "params", "forward", "backward_setup", "backward")
    assert shapes(bundle.inputs) == [[100, 64, 512], ([1, 64, 512], [1, 64, 512])]


@pytest.mark.parametrize("keyword", ["creator", "rnn_creator"])
def test_trainbench_takes_the_creator_by_either_name(keyword):
    assert bench.trainbench("a", **{keyword: factory.pytorch_lstm_creator}, nloops=1, warmup=0, **SIZES).avg_fwd > 0


def test_the_threshold_holds_inside_lists():
    x = torch.zeros(2)
    test.assertEqual([(x,)], [(x + 0.05,)], threshold=0.1)
    with pytest.raises(AssertionError):
        test.assertEqual([(x,)], [(x + 1e-4,)], threshold=1e-5)


@pytest.mark.parametrize("creator", ["lstm_creator", "lstm_premul_creator", "lstm_premul_bias_creator"])
@pytest.mark.parametrize("keywords", [{}, {"script": False}], ids=["scripted", "eager"])
def test_the_loops_take_their_weights_as_inputs(creator, keywords):
    bundle, control = getattr(factory, creator)(**keywords, **SIZES), factory.pytorch_lstm_creator(**SIZES)
    torch.testing.assert_close(bundle.inputs, [*control.inputs, *control.params], rtol=0, atol=0)
    torch.testing.assert_close(bundle.forward(*bundle.inputs), control.forward(*control.inputs))
    assert hasattr(bundle.forward, "graph_for") == (not keywords)


def test_packed_lengths_between_given_bounds_come_back_padded():
    bundle = factory.varlen_pytorch_lstm_creator(**SIZES | {"miniBatch": 40}, minlen=6, maxlen=7)
    assert {tuple(x.shape) for x in bundle.inputs[0]} == {(6, 3), (7, 3)}
    assert shapes(bundle.forward(*bundle.inputs)) == ([7, 40, 4], ([1, 40, 4], [1, 40, 4]))


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("hgru", {}, [[5, 2, 4]]),
        ("scan", {}, [[5, 2, 4]] * 2),
        ("gla", {"numHeads": 1}, [[2, 5, 1, 4]] * 4),
        ("gla", {"numHeads": 2, "valueSize": 3}, [[2, 5, 2, 2], [2, 5, 2, 2], [2, 5, 2, 3], [2, 5, 2, 2]]),
        ("delta", {"numHeads": 2}, [[2, 5, 2, 2]] * 3 + [[2, 5, 2]] * 2),
        ("delta", {"numHeads": 1, "gate": "none"}, [[2, 5, 1, 4]] * 3 + [[2, 5, 1]]),
        (
            "delta",
            {"numHeads": 1, "gate": "channel", "valueHeads": 2, "valueSize": 3},
            [[2, 5, 1, 4], [2, 5, 1, 4], [2, 5, 2, 3], [2, 5, 2, 4], [2, 5, 2]],
        ),
        ("polynorm", {}, [[2, 5, 4]]),
        ("relshift", {}, [[2, 5, 4]]),
    ],
)
def test_each_familys_axes(name, options, inputs):
    assert shapes(list(nn_runners[name].creator(**SIZES, **options).inputs)) == inputs


def test_options_change_the_function():
    def gates(**options):
        return factory.gla_creator(**SIZES | {"seqLength": 500}, **options).inputs[3]

    torch.testing.assert_close(gates(gateScale=8), gates() * 16 * 8)
    assert gates(gateScale=1).mean().item() == pytest.approx(logsigmoid(torch.randn(4000)).mean().item(), abs=0.05)
    for options in {}, {"causal": False}:
        bundle = factory.hgru_creator(**SIZES, **options)
        x = bundle.inputs[0].requires_grad_()
        sees_ahead = torch.autograd.grad(bundle.forward(x)[0].sum(), x)[0][1:].any()
        assert sees_ahead == bool(options)


def test_hgrus_positional_arguments():
    plain, other = Hgru1d(4, "silu", True, False, False), Hgru1d(4, use_triton=True, bias=False)
    other.load_state_dict(plain.state_dict())
    x = torch.randn(3, 2, 4)
    assert torch.equal(plain(x), other(x))
    assert [name for name in plain.state_dict() if name.endswith("bias")] == ["norm.bias"]


@pytest.mark.parametrize("fused", [fused_recurrent_gla, fused_chunk_gla])
def test_head_first_scale_and_states(fused):
    (q, k, v, g), state = torch.randn(4, 2, 3, 5, 4, dtype=torch.float64), torch.randn(2, 3, 4, 4, dtype=torch.float64)
    inputs = q, k, v, logsigmoid(g)
    o, final = naive_recurrent_gla(*inputs, state)
    torch.testing.assert_close(fused(*inputs, None, 1.0, state, True), (2 * o, final))
    reverse = naive_recurrent_gla(*(x.flip(2) for x in inputs))[0].flip(2)
    torch.testing.assert_close(fused(*inputs, scale=-1, initial_state=state, causal=False), (o, reverse))
    torch.testing.assert_close(naive_recurrent_gla(*inputs, state, causal=False), (o, reverse))
    assert fused(*inputs)[1] is None
