"""Plain layers on the generated kernels for wide batches, on a GPU or else in the emulator."""

import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fastrnn import nn
from fastrnn.ops._rnn import chip, choice, stack, wide
from fastrnn.ops._rnn.generated import plan
from fastrnn.ops._runtime import graphs

from .test_rnn_kernels import CELLS, Layer, cudnn_precision


@pytest.fixture
def passes():
    """Whether each is backward."""
    return {False, True}


@pytest.fixture
def device(monkeypatch, cuda_kernel_device, kernel_device, passes, poisoned):
    """Every batch counts as wide."""
    if chip.describe(torch.empty(0, device=cuda_kernel_device).device).architecture != 90:
        pytest.skip("wgmma is Hopper's")
    layout = wide.layout
    monkeypatch.setattr(wide, "layout", lambda a, b, sizes, c: layout(a, b, sizes._replace(sequences=1024), c))
    monkeypatch.setattr(choice, "kind", lambda *given: "wide" if given[-1] in passes else "persistent")
    monkeypatch.setattr(stack, "prepared", stack.prepared.__wrapped__)
    monkeypatch.setattr(graphs, "_place", lambda x: None)
    return cuda_kernel_device


@pytest.mark.parametrize("passes", [{False}, {True}], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("cell", "precision", "hidden"), [("lstm", "tf32", 37), ("lstm", "fp16", 200), ("gru", "tf32", 140)]
)
def test_either_pass_goes_with_the_other_kernels(device, cell, precision, hidden):
    Layer(device, cell, precision, hidden, steps=3, batch=19, directions=2, inputs=13).check()


@pytest.mark.parametrize("cell", CELLS)
def test_a_gradient_may_start_at_any_address(device, cell):
    layer = Layer(device, cell, "bf16", hidden=32, steps=3, batch=5, directions=2)
    layer.cotangents, layer.state = (
        [x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in tensors]
        for tensors in (layer.cotangents, layer.state)
    )
    layer.check()


@pytest.mark.parametrize(("kind", "bias", "used"), [("LSTM", False, 2), ("LSTM", True, 0), ("GRU", True, 1)])
def test_a_stack_without_a_state_or_with_unused_results(device, kind, bias, used):
    layer, peer = (getattr(home, kind)(5, 6, 2, bias, bidirectional=True, device=device) for home in (nn, torch.nn))
    peer.double().load_state_dict(layer.state_dict())
    x, found = torch.randn(3, 4, 5, device=device), []
    for module in layer, peer:
        given = x.to(module.weight_hh_l0).requires_grad_()
        with cudnn_precision("tf32"):
            outputs = tree_leaves(module(given))
            grads = torch.autograd.grad(
                outputs[used].sin().sum(), [given, *module.parameters()], materialize_grads=True
            )
            with torch.no_grad():
                found.append([t.double() for t in (*outputs, *grads, *tree_leaves(module(given)))])
    torch.testing.assert_close(*found, rtol=4e-3, atol=4e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "precision"), [("lstm", "tf32"), ("gru", "fp16")])
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(30, 1030, 200), (24, 1024, 256), (99, 512, 384)])
def test_real_sizes_repeat_bit_for_bit(device, cell, precision, steps, batch, hidden):
    layer = Layer(device, cell, precision, hidden, steps, batch, directions=2, inputs=47)
    layer.check()
    layer.check_repeats()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "hidden"), [("fp16", 64), ("bf16", 512), ("tf32", 256)])
def test_many_layouts(device, monkeypatch, precision, hidden):
    """ptxas once packed 16-bit values wrongly in about one in six."""
    layer, layout = Layer(device, "lstm", precision, hidden, steps=4, batch=300), wide.layout
    for seed in range(8):

        def drawn(found, problem, sizes, is_backward, seed=seed):
            schedule = layout(found, problem, sizes, is_backward).schedule
            return random.Random(seed).choice([*plan.wide_layouts(found, schedule, precision, 1024)])

        monkeypatch.setattr(wide, "layout", drawn)
        layer.check()
