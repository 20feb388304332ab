"""The inputs, outputs, parameters and buffers that `fastrnn.verify` takes, and checks."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrnn

from .api_helpers import Swapped, failures


def test_nested_inputs_and_outputs_with_whole_numbers():
    def reference(pair, options):
        x, (rows, factor) = pair
        return {"picked": x[rows] * factor * options["gain"], "largest": x.argmax()}

    def reordered(pair, options):
        return dict(reversed(reference(pair, options).items()))

    inputs = [torch.randn(5, 3), (torch.tensor([4, 0]), 2.5)], {"gain": torch.randn(3)}
    verdict = fastrnn.verify(reordered, reference, inputs)
    assert verdict.passed, verdict
    assert {"grad pair[0]", "grad options['gain']", "output['largest']"} <= set(verdict.frame["tensor"])
    wrong = fastrnn.verify(lambda *a: reference(*a) | {"largest": a[0][0].argmin()}, reference, inputs)
    assert failures(wrong) == {"output['largest']"}


def test_parameters_are_matched_by_name_and_have_their_gradients_checked():
    reference, x = nn.Linear(3, 4), torch.randn(6, 3)
    verdict = fastrnn.verify(Swapped(), reference, (x,))
    assert verdict.passed
    assert "given the reference's parameter values" in str(verdict)
    assert failures(fastrnn.verify(Swapped(bias_gradient=False), reference, (x,))) == {"grad bias"}


def test_the_callers_objects_are_left_as_they_were():
    def mutating(x):
        return x.detach().mul_(2) + x

    reference = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    candidate, x = copy.deepcopy(reference), torch.randn(6, 3)
    before, state = copy.deepcopy([x, reference.state_dict(), candidate.state_dict()]), torch.get_rng_state()
    assert fastrnn.verify(candidate, reference, (x,)).passed
    assert set(fastrnn.benchmark({"a": reference, "b": candidate}, (x,), nloops=2)["status"]) == {"ok"}
    assert "x was changed by the call" in str(fastrnn.verify(mutating, lambda x: 4 * x, (x,)))
    torch.testing.assert_close([x, reference.state_dict(), candidate.state_dict()], before, rtol=0, atol=0)
    assert not x.requires_grad
    assert all(p.grad is None for p in [*reference.parameters(), *candidate.parameters()])
    assert torch.equal(torch.get_rng_state(), state)


def test_our_lstm_against_torchs(hardware):
    from fastrnn.nn import LSTM

    x = torch.randn(9, 3, 16, device=hardware)
    layers = (kind(16, 256, device=hardware) for kind in (LSTM, nn.LSTM))
    fastrnn.assert_matches(*layers, (x,), precision="tf32" if hardware == "cuda" else None)


@pytest.mark.filterwarnings("error:RNN module weights")
def test_torchs_rnns_have_their_gradients_checked_in_eval_mode(hardware):
    reference = nn.GRU(16, 256, 2, dropout=0.5, device=hardware).eval()
    fastrnn.assert_matches(copy.deepcopy(reference), reference, torch.randn(5, 3, 16, device=hardware))
    assert (reference.training, reference.dropout) == (False, 0.5)


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (lambda x: (None, x.sin()), lambda x: (x.sin(), None)),
        (lambda x: {"state": x.sin()}, lambda x: {"y": x.sin()}),
        (lambda x: (x.sin(), 3.0), lambda x: (x.sin(), x.max().item())),
        (lambda x: (x.sin(), 10**9 + 1), lambda x: (x.sin(), 10**9)),
        (lambda x: (x.sin(), SimpleNamespace(h=3 * x)), lambda x: (x.sin(), SimpleNamespace(h=2 * x))),
    ],
)
def test_every_part_of_the_output_counts(candidate, reference):
    x = torch.randn(9)
    fastrnn.assert_matches(reference, reference, x)
    assert fastrnn.verify(candidate, reference, x).status == "fail"


def test_outputs_may_be_nested_otherwise():
    fastrnn.assert_matches(lambda x: (x.sin(), [x.cos(), None]), lambda x: {"a": x.sin(), "b": x.cos()}, torch.ones(9))


def test_gradients_are_checked_inside_objects_modules_and_partials():
    x, layer = torch.randn(6, 3), nn.Linear(3, 4)
    inputs = SimpleNamespace(gain=torch.randn(3)), x
    verdict = fastrnn.verify(lambda p, x: p.gain.detach() * x, lambda p, x: p.gain * x, inputs)
    assert failures(verdict) == {"grad p.gain"}
    verdict = fastrnn.verify(lambda m, x: F.linear(x, m.weight, m.bias.detach()), lambda m, x: m(x), (layer, x))
    assert failures(verdict) == {"grad m.bias"}
    assert fastrnn.verify(partial(Swapped(bias_gradient=False)), partial(layer), x).status == "fail"
    assert "the gradients of layer are neither checked" in str(fastrnn.verify(lambda x: layer(x), torch.sin, x))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_unusual_modules_and_inputs_pass():
    x, layer = torch.randn(6, 3), nn.Linear(3, 4)
    fastrnn.assert_matches(torch.jit.script(layer), layer, x)
    fastrnn.assert_matches(layer, torch.jit.trace(layer, x), x)
    with torch.autocast("cpu", torch.bfloat16):
        fastrnn.assert_matches(layer, layer, x)
    for module, inputs in (
        (nn.utils.weight_norm(layer), x),
        (nn.Embedding(9, 4, sparse=True), torch.randint(9, (5,))),
        (nn.GRU(3, 4), nn.utils.rnn.pack_sequence([x, x[:2]])),
    ):
        fastrnn.assert_matches(module, module, inputs)


def test_what_a_call_leaves_in_the_buffers_is_judged(hardware):
    def norm(momentum):
        return nn.BatchNorm1d(4, momentum=momentum, device=hardware)

    x = torch.randn(16, 4, device=hardware)
    assert failures(fastrnn.verify(norm(0.9), norm(0.1), x)) == {"buffer['running_mean']", "buffer['running_var']"}
    frame = fastrnn.benchmark({"a": norm(0.1), "b": norm(0.1), "c": norm(0.9)}, x, nloops=2)
    train = frame.query("phase == 'train' and clock == 'wall'")
    assert (train["status"].tolist(), train["speedup"].notna().sum()) == (["ok", "ok", "wrong"], 2)


def test_every_call_starts_from_the_same_buffers():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    layer.parametrizations.weight.original.data.normal_()
    fastrnn.assert_matches(layer, layer, torch.randn(6, 8))


def test_buffers_follow_into_a_declared_precision():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()
    fastrnn.assert_matches(reference, reference, torch.randn(16, 3), precision="bf16")
    with pytest.raises(ValueError, match="ran in the declared bf16"):
        fastrnn.verify(torch.sin, torch.ones(3, 3).matmul, torch.randn(3, 3), precision="bf16")
