import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

import fastrnn
from fastrnn import test
from fastrnn.factory import ModelDef, simple_backward, simple_backward_setup
from fastrnn.runners import RNNRunner
from tests.planted.forms import convex, decayed, gated, log_gates

CELLS = {"gate": (gated, torch.rand), "log_gate": (decayed, log_gates), "real": (convex, torch.randn)}


def forgetting(cell):
    """Its last step sees only the 60 before it."""
    return lambda *inputs: torch.cat([cell(*inputs)[:-1], cell(*(x[-60:] for x in inputs))[-1:]])


def failed_regimes(verdict):
    return set(verdict.frame.query("verdict == 'fail'")["regime"])


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("domain", CELLS)
def test_forgetting_shows_only_with_long_memory(domain, is_declared):
    cell, draw = CELLS[domain]
    inputs, domains = (draw(70, 2, 3), torch.randn(70, 2, 3)), {0: domain} if is_declared else None
    assert fastrnn.verify(forgetting(cell), cell, inputs, regime="default")
    verdict = fastrnn.verify(forgetting(cell), cell, inputs, domains=domains, regime="long_memory")
    assert failed_regimes(verdict) == {"long_memory"}


def test_a_clamp_shows_only_when_saturated():
    inputs = torch.rand(9, 2, 6) / 2 + 0.25, torch.randn(9, 2, 6)
    assert "saturated" in failed_regimes(fastrnn.verify(lambda a, x: gated(a.clamp(min=1e-3), x), gated, inputs))


@given(st.sampled_from([torch.float32, torch.float16, torch.bfloat16]), st.booleans())
def test_every_call_stays_inside_the_domains(dtype, is_declared):
    def cell(gate, log_gate, key, size):
        outside.append(gate.min() <= 0 or gate.max() > 1 or log_gate.max() > 0 or size.min() <= 0)
        outside.append(((key.float().norm(dim=-1) - 1).abs() > 0.02).any())
        return gate * log_gate + key * size

    outside, shape = [], (3, 2, 4)
    drawn = torch.rand(shape) + 1e-3, log_gates(*shape), F.normalize(torch.randn(shape), dim=-1), torch.rand(shape) + 1
    domains = {"gate": "gate", 1: "log_gate", "key": "unit", -1: "positive"} if is_declared else None
    assert fastrnn.verify(
        cell, cell, [x.clamp(max=1 if x is drawn[0] else 9).to(dtype) for x in drawn], domains=domains
    )
    assert outside and not any(outside)


def test_inference_can_be_refused_or_turned_off():
    def for_small_inputs(x):
        return x.clamp(-5, 5).sin()

    def refusing(x):
        if x.abs().max() > 5:
            raise RuntimeError("too large")
        return for_small_inputs(x)

    x = torch.randn(30, 4)
    assert fastrnn.verify(for_small_inputs, torch.sin, x).status == "fail"
    refused, off = fastrnn.verify(refusing, torch.sin, x), fastrnn.verify(for_small_inputs, torch.sin, x, domains={})
    assert refused.passed and "not tried in regime long_memory, saturated: RuntimeError: too large" in refused.report
    assert off.passed and "not tried in regime long_memory, saturated" in off.report
    assert fastrnn.verify(for_small_inputs, torch.sin, x, domains={0: None})


def test_a_mask_is_left_alone_and_the_verdict_says_so():
    def masked(x, mask):
        assert set(mask.tolist()) <= {0, 1} or mask.max() < 1  # Every regime that is not about domains shrinks it.
        return x * mask

    verdict = fastrnn.verify(masked, masked, (torch.randn(4), torch.tensor([1.0, 0, 1, 1])), regime="saturated")
    assert verdict.passed and "other values of mask" in verdict.report


@pytest.mark.parametrize(
    ("domains", "error", "message"),
    [
        ({"a": "gaet"}, ValueError, "the nearest is 'gate'"),
        ({"aa": "gate"}, ValueError, "unknown input 'aa'; the nearest is 'a'"),
        ({2: "gate"}, ValueError, "argument 2 holds no floating tensor"),
        ({"x": "positive"}, ValueError, "x is declared 'positive', but is not above 0"),
        (["gate"], TypeError, "expected a dict"),
    ],
)
def test_domains_that_do_not_fit(domains, error, message):
    with pytest.raises(error, match=message):
        fastrnn.verify(gated, gated, (torch.rand(3, 8), torch.randn(3, 8)), domains=domains)


def creator_of(forward):
    def creator(seqLength, **others):
        inputs = [torch.rand(seqLength, 2, 2), torch.randn(seqLength, 2, 2)]
        return ModelDef(inputs, [], forward, simple_backward_setup, simple_backward)

    return creator


control = RNNRunner("control", creator_of(gated), domains={"a": "gate"})
forgetful = creator_of(forgetting(gated))


def test_a_controls_domains_serve_its_candidates(capsys):
    runners = "--rnns", f"{__file__}:forgetful", "--control", f"{__file__}:control"
    assert test.main([*runners, "--device", "cpu", "--seqLength", "70", "--regime", "default", "long_memory"]) == 1
    assert "in regime long_memory" in capsys.readouterr().out


@pytest.mark.parametrize("axis", range(3))
def test_forgetting_shows_whichever_axis_is_time(axis):
    def along(cell):
        return lambda a, x: cell(a.movedim(axis, 0), x.movedim(axis, 0))

    inputs = [make(70, 2, 4).movedim(0, axis).contiguous() for make in (torch.rand, torch.randn)]
    assert not fastrnn.verify(along(forgetting(gated)), along(gated), inputs, regime="long_memory").passed


def test_an_inferred_input_is_no_excuse_for_a_crash_on_a_declared_one():
    def candidate(a, x):
        return gated(a, x) if a.max() < 0.99 else x[99]

    inputs = torch.rand(9, 2, 4) / 2, torch.randn(9, 2, 4)
    assert fastrnn.verify(candidate, gated, inputs).passed
    assert failed_regimes(fastrnn.verify(candidate, gated, inputs, domains={0: "gate"})) == {"long_memory"}


def test_small_gradients_must_not_be_flushed():
    def candidate(x):
        y = x.sin()
        if y.requires_grad:
            y.register_hook(lambda gradient: gradient * (gradient.abs() > 1e-8))
        return y

    assert failed_regimes(fastrnn.verify(candidate, torch.sin, torch.randn(20))) == {"tiny"}


def test_an_input_has_one_domain():
    with pytest.raises(ValueError, match="a is declared 'gate' and 'real'"):
        fastrnn.verify(lambda a: a, lambda a: a, torch.rand(9), domains={0: "gate", "a": "real"})
