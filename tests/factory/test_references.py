"""A yardstick that computed another function would widen the allowance, so each must be exact in float64."""

import pytest
import torch

from fastrnn.factory._case import Case
from fastrnn.runners import nn_runners
from fastrnn.runners._oracle import Oracle


@pytest.mark.parametrize("name", [name for name, runner in nn_runners.items() if runner.yardsticks])
def test_yardsticks_are_the_reference_but_for_rounding(name):
    case = Case.of(seqLength=7, numLayers=2, inputSize=3, hiddenSize=4, miniBatch=5, dtype=torch.float64, device="cpu")
    runner = nn_runners[name]
    expectation = Oracle(runner.family, case).expect(runner, gradients=True)
    assert max(norms.max for distances in expectation.yardsticks for norms in distances.values()) < 1e-10
