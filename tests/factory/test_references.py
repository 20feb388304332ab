"""A yardstick that computed another function would widen the allowance, so each must be exact in float64."""

import pytest
import torch

from fastrnn.factory._case import Case
from fastrnn.factory._lstm_reference import to_15_bits
from fastrnn.runners import nn_runners
from fastrnn.runners._oracle import Oracle


@pytest.mark.parametrize(
    "name", [name for name, runner in nn_runners.items() if runner.yardsticks or runner.family.yardsticks]
)
def test_yardsticks_are_the_reference_but_for_rounding(name):
    case = Case.of(seqLength=7, numLayers=2, inputSize=3, hiddenSize=4, miniBatch=5, dtype=torch.float64, device="cpu")
    runner = nn_runners[name]
    expectation = Oracle(runner.family, case).expect(runner, gradients=True)
    assert max(norms.max for distances in expectation.yardsticks for norms in distances.values()) < 1e-10


def test_rounding_to_15_bits():
    x = torch.tensor([0, 1 + 2**-14, 1 + 2**-16, -(2**-40) * (1 + 2**-16), 1e-44], requires_grad=True)
    assert to_15_bits(x)[:4].tolist() == [0, 1 + 2**-14, 1, -(2**-40)]
    assert to_15_bits(x).isfinite().all()
    assert torch.autograd.grad(to_15_bits(x).sum(), x)[0].tolist() == [1] * 5
