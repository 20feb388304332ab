import pytest
import torch

from examples import min_gru
from fastrnn import factory
from fastrnn.bench import main, trainbench
from fastrnn.runners import nn_runners
from fastrnn.test import assertEqual, test_rnns, test_vl_py

from .faulty import OTHERS, WRONG

SIZES = {"seqLength": 5, "inputSize": 3, "hiddenSize": 4, "miniBatch": 2, "device": "cpu"}


@pytest.mark.parametrize("creator", [factory.lstm_premul_creator, factory.lstm_simple_creator, OTHERS["=1+1"]])
def test_honest_creators_pass(creator, capsys):
    test_rnns(creator, factory.pytorch_lstm_creator, verbose=True, **SIZES)
    assert "experiment: pass" in capsys.readouterr().out


def test_a_new_gru_creator_takes_after_its_control(capsys):
    def creator(**keywords):
        return factory.gru_creator(script=False, **keywords)

    test_rnns(creator, factory.fused_gru_creator, verbose=True, bidirectional=True, **SIZES)
    assert "experiment: pass" in capsys.readouterr().out


def test_creators_of_another_cell_are_judged_by_the_control(capsys):
    class Detached(min_gru.Scan):
        def forward(self, x, h):
            return super().forward(x, h.detach())

    test_rnns(min_gru.scan, min_gru.loop, **SIZES)
    assert "control is no LSTM" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="experiment does not match the control oracle"):
        test_rnns(lambda **keywords: min_gru.bundle(Detached, **keywords), min_gru.loop, **SIZES)


def test_an_lstm_with_a_wrong_gradient_is_not_its_own_oracle():
    def creator(**keywords):
        bundle = factory.pytorch_lstm_creator(**keywords)
        return bundle._replace(forward=lambda x, state: bundle.forward((x + x.detach()) / 2, state))

    with pytest.raises(AssertionError, match="control does not match the lstm oracle"):
        test_rnns(creator, creator, **SIZES)


def test_a_plain_tuple_among_the_runners_is_named(monkeypatch, capsys):
    monkeypatch.setitem(nn_runners, "mine", ("mine", factory.lstm_creator, None))
    with pytest.raises(SystemExit):
        main(["--rnns", "py", "--device", "cpu"])
    assert "nn_runners['mine'] is a tuple" in capsys.readouterr().err


def test_variable_lengths_pass(capsys):
    test_vl_py(**SIZES, numLayers=2, verbose=True)
    assert "experiment: pass" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["returns_nan", "other_seed", "scaled_gradient"])
def test_a_mismatch_raises_from_either_side(fault):
    for creators in (WRONG[fault][1], factory.pytorch_lstm_creator), (factory.lstm_creator, WRONG[fault][1]):
        with pytest.raises(AssertionError, match=f"fail: {WRONG[fault][0]} "):
            test_rnns(*creators, **SIZES)


def test_a_cost_bound_does_not_pass():
    with pytest.raises(AssertionError, match="cannot be verified"):
        test_rnns(factory.layernorm_pytorch_lstm_creator, factory.pytorch_lstm_creator, **SIZES)


def test_assert_equal():
    x = torch.zeros(2, 2)
    assertEqual([x, (x,)], [x + 5e-4, (x,)])
    for pair in (x, x + 2e-3), (x * torch.nan, x), (x, x[0]), ([x], [x, x]):
        with pytest.raises(AssertionError):
            assertEqual(*pair)


def test_trainbench():
    result = trainbench("sleeps", OTHERS["sleeps"], nloops=3, warmup=1, **SIZES)
    assert (result.name, len(result.info_fwd), len(result.info_bwd)) == ("sleeps", 3, 3)
    assert result.avg_fwd == pytest.approx(result.info_fwd.mean().item())
    assert 50 <= result.avg_fwd < 5000  # milliseconds
    lone = trainbench("lone", OTHERS["forward_only"], nloops=1, **SIZES)
    assert (lone.std_fwd, lone.avg_bwd, lone.std_bwd) == (None, None, None)
