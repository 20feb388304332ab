"""A yardstick that computed another function would widen the allowance, so each must be exact in float64."""

import dataclasses

import pytest
import torch
from torch import nn

from fastrnn.factory import gru, lstm
from fastrnn.factory._bundle import tensors_in
from fastrnn.factory._case import Case
from fastrnn.factory._rnn_reference import to_15_bits
from fastrnn.runners import nn_runners, reference_of
from fastrnn.runners._verify.oracle import Oracle

from ..helpers import assert_close

SIZES = {"seqLength": 7, "inputSize": 3, "hiddenSize": 4, "miniBatch": 5, "dtype": torch.float64, "device": "cpu"}


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize(
    ("control", "kind", "options"),
    [("cudnn", nn.LSTM, {}), ("cudnn", nn.LSTM, {"proj_size": 2}), ("gru_cudnn", nn.GRU, {})],
)
def test_the_reference_is_torch_nn(control, kind, options, layers, bidirectional):
    case = Case.of(**SIZES, numLayers=layers, bidirectional=bidirectional, **options)
    family = nn_runners[control].family
    tensors = {name: x.requires_grad_() for name, x in family.draw(case).items()}
    state = (tensors["h0"], tensors["c0"]) if kind is nn.LSTM else tensors["h0"]
    module = kind(3, 4, layers, bidirectional=bidirectional, dtype=torch.float64, **options)
    parameters = {name: tensors[name] for name, _ in module.named_parameters()}
    expected = tensors_in(torch.func.functional_call(module, parameters, (tensors["x"], state)))
    cotangents = [torch.randn_like(y) for y in expected]

    def with_gradients(outputs):
        return [*outputs, *torch.autograd.grad(outputs, list(tensors.values()), cotangents)]

    actual = list(family.reference(tensors, case).values())
    for pair in zip(with_gradients(actual), with_gradients(expected), strict=True):
        assert_close(*pair, 1e-12)


@pytest.mark.parametrize(
    ("control", "options"),
    [
        ("scan_naive", {}),
        ("hgru_naive", {}),
        ("hgru_naive", {"causal": False}),
        ("gla_naive", {"valueSize": 3}),
        ("delta_naive", {"valueSize": 3}),
        ("delta_naive", {"gate": "channel", "valueHeads": 2}),
        ("delta_naive", {"gate": "none"}),
    ],
)
@pytest.mark.parametrize("T", [1, 11])
def test_a_written_out_backward_is_autograds(control, options, T):
    runner = nn_runners[control]
    case = Case.of(**SIZES | {"seqLength": T, "dtype": torch.float32}, numHeads=2, seed=0, **options)
    plain = dataclasses.replace(runner.family, may_cast=True)
    assert Oracle(plain, case).disagreement(reference_of(runner.creator))[1] < 1e-12


YARDSTICKS = {}
for runner in nn_runners.values():
    for yardstick in (*runner.family.yardsticks, *(runner.yardsticks or ())):
        YARDSTICKS.setdefault(runner.family, {})[yardstick] = None
for module in lstm, gru:
    YARDSTICKS[module.FAMILY][module.FORMS.narrow] = None


@pytest.mark.parametrize("family", YARDSTICKS, ids=lambda family: family.name)
def test_yardsticks_are_the_reference_but_for_rounding(family):
    case = Case.of(**SIZES | {"dtype": torch.float32}, numLayers=2, bidirectional="bidirectional" in family.options)
    oracle = Oracle(family, case)
    assert max(oracle.disagreement(yardstick)[1] for yardstick in YARDSTICKS[family]) < 1e-10


def test_rounding_to_15_bits():
    x = torch.tensor([0, 1 + 2**-14, 1 + 2**-16, -(2**-40) * (1 + 2**-16), 1e-44], requires_grad=True)
    assert to_15_bits(x)[:4].tolist() == [0, 1 + 2**-14, 1, -(2**-40)]
    assert to_15_bits(x).isfinite().all()
    assert torch.autograd.grad(to_15_bits(x).sum(), x)[0].tolist() == [1] * 5
