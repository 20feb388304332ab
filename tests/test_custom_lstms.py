import pytest
import torch
from torch import nn

from fastrnn import cells
from fastrnn._torchscript import script
from fastrnn.custom_lstms import LSTMState, script_lnlstm, script_lstm

from .helpers import assert_close


@pytest.mark.parametrize("prepare", [lambda cell: cell, script], ids=["eager", "scripted"])
def test_cells_equal_torch_nn(prepare):
    x, h, c = torch.randn(2, 3), torch.randn(2, 5), torch.randn(2, 5)
    lstm, gru = nn.LSTMCell(3, 5), nn.GRUCell(3, 5)
    w_ih, w_hh, b_ih, b_hh = lstm.parameters()
    for state in [
        prepare(cells.lstm_cell)(x, (h, c), w_ih, w_hh, b_ih, b_hh),
        prepare(cells.flat_lstm_cell)(x, h, c, w_ih, w_hh, b_ih, b_hh),
        prepare(cells.premul_lstm_cell)(x @ w_ih.T, (h, c), w_hh, b_ih, b_hh),
        prepare(cells.premul_lstm_cell_no_bias)(x @ w_ih.T + b_ih, (h, c), w_hh, b_hh),
    ]:
        assert_close(torch.stack(state), torch.stack(lstm(x, (h, c))), 1e-6)
    assert_close(prepare(cells.gru_cell)(x, h, *gru.parameters()), gru(x, h), 1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize(("bias", "batch_first"), [(True, False), (False, True)])
def test_script_lstm_equals_torch_nn(bias, batch_first, bidirectional):
    ours = script_lstm(3, 5, 2, bias, batch_first, bidirectional=bidirectional)
    theirs = nn.LSTM(3, 5, 2, bias, batch_first, bidirectional=bidirectional)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    assert isinstance(ours, torch.jit.ScriptModule)
    assert f"layers.1{'.directions.1' if bidirectional else ''}.cell.weight_ih" in ours.state_dict()

    x, (h, c) = torch.randn(4, 7, 3), torch.randn(2, 4 if bidirectional else 2, 4 if batch_first else 7, 5)
    states = [LSTMState(*pair) for pair in zip(h, c, strict=True)]
    y, finals = ours(x, [states[:2], states[2:]] if bidirectional else states)
    expected, expected_state = theirs(x, (h, c))
    assert_close(y, expected, 2e-6)
    finals = [*finals[0], *finals[1]] if bidirectional else finals
    assert_close(torch.stack([torch.stack(state) for state in finals], 1), torch.stack(expected_state), 2e-6)


def test_dropout_is_forty_percent_between_layers_in_training_only():
    rnn = script_lstm(1, 1, 2, bias=False, dropout=True)
    x, states = torch.ones(1, 4000, 1), [LSTMState(*torch.zeros(2, 4000, 1))] * 2
    assert (rnn(x, states)[0] == 0).float().mean().item() == pytest.approx(0.4, abs=0.03)
    assert rnn.eval()(x, states)[0].all()


@pytest.mark.parametrize("decompose", [False, True])
def test_layernorm_lstm_from_a_zero_state_on_every_call(hardware, decompose):
    rnn = script_lnlstm(3, 8, 1, decompose_layernorm=decompose).to(hardware)
    exact = script_lnlstm(3, 8, 1).to(hardware, torch.float64)
    exact.load_state_dict(rnn.state_dict())
    x = torch.randn(4, 2, 3, device=hardware)

    def step(module, x):
        y, _ = module(x, [LSTMState(*x.new_zeros(2, 2, 8))])
        return y, *torch.autograd.grad(y.square().sum(), list(module.parameters()))

    expected = step(exact, x.double())
    for _ in range(6):
        for ours, theirs in zip(step(rnn, x), expected, strict=True):
            assert_close(ours, theirs, 2e-5)


def test_layernorm_lstm_takes_the_options_of_the_plain_one():
    rnn = script_lnlstm(3, 5, 2, batch_first=True, dropout=True, bidirectional=True)
    assert rnn.state_dict()["layers.1.directions.1.cell.weight_ih"].shape == (20, 10)
    x, states = torch.randn(2, 4, 3), [[LSTMState(hx=torch.randn(2, 5), cx=torch.randn(2, 5))] * 2] * 2
    with torch.no_grad():
        dropped, whole = rnn(x, states)[0], rnn.eval()(x, states)[0]
    assert dropped.shape == (2, 4, 10) and not torch.allclose(dropped, whole)


def test_other_sizes_after_warming_up():
    for hidden_size in 4, 1:
        ours, theirs = script_lstm(3, hidden_size, 1), nn.LSTM(3, hidden_size)
        theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
        for B in 2, 2, 2, 2, 1, 1, 1, 5, 5, 5:
            x = torch.randn(4, B, 3)
            outputs = ours(x, [LSTMState(*torch.zeros(2, B, hidden_size))])[0], theirs(x)[0]
            grads = [
                torch.autograd.grad(y.sum(), list(m.parameters())) for y, m in zip(outputs, (ours, theirs), strict=True)
            ]
            torch.testing.assert_close(*grads)


def test_wrong_count_of_states():
    with pytest.raises(torch.jit.Error, match="states has 1 entries; expected one for each of 2 layers"):
        script_lstm(3, 5, 2)(torch.ones(4, 1, 3), [LSTMState(*torch.zeros(2, 1, 5))])
