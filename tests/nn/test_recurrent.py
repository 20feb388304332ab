"""Recurrent's arguments: layouts, lengths, first states and errors."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_map

from examples import cells
from fastrnn.nn import Recurrent

from ..compiler.support import Cell, H, assert_same, loop, outcome, prepared, rnn, sequence

BACKENDS = pytest.mark.parametrize("backend", ["stepped", "pytorch"])


def divides_by_x(m, x, state):
    h, memory = state
    h = torch.tanh(m.a(x / x.norm(dim=1, keepdim=True)) + m.b(h) * memory)
    return h + 1, (h, memory)


def one_by_one(cell, lengths, reverse, xs, state):
    ys, states = [], []
    for b, n in enumerate(lengths):
        x, own = xs[:n, b : b + 1], tree_map(lambda s, b=b: s[b : b + 1], state)
        y, own = loop(cell, x.flip(0) if reverse else x, own) if n else (x, own)
        ys.append(torch.cat([y.flip(0) if reverse else y, y.new_zeros(len(xs) - n, 1, H)]))
        states.append(own)
    return torch.cat(ys, 1), tree_map(lambda *rows: torch.cat(rows), *states)


@BACKENDS
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_padding_that_is_nan(backend, reverse, hardware):
    cell, lengths = Cell(divides_by_x).double().to(hardware), [0, 35, 1, 18]
    xs, h = sequence(T=36, B=4, device=hardware)
    for b, n in enumerate(lengths):
        xs.data[n:, b] = torch.nan
    state = h, sequence(B=4, device=hardware)[1]
    expected = outcome(functools.partial(one_by_one, cell, lengths, reverse), cell, xs, state)
    layer = Recurrent(cell, batch_first=True, reverse=reverse, backend=backend)

    def run(given, xs, state):
        ys, state = layer(xs.transpose(0, 1), state, given)
        return ys.transpose(0, 1), state

    for given in lengths, torch.tensor(lengths, dtype=torch.uint8), torch.tensor(lengths, device=hardware):
        assert_same(outcome(functools.partial(run, given), cell, xs, state), expected)


@BACKENDS
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_torchs_cells_equal_torchs_layers(kind, backend):
    whole = getattr(nn, kind)(H, 4, bidirectional=True).double()
    xs = sequence(T=7, B=4)[0]
    for x in (
        xs,
        xs[:, 0],
        *(pack_padded_sequence(xs, n, enforce_sorted=n[0] == 7) for n in ([7, 5, 5, 1], [2, 6, 1, 6])),
    ):
        ys, states = whole(x)
        for side, suffix in enumerate(("_l0", "_l0_reverse")):
            cell = getattr(nn, f"{kind}Cell")(H, 4).double()
            cell.load_state_dict({name: getattr(whole, name + suffix) for name in cell.state_dict()})
            y, state = Recurrent(cell, reverse=bool(side), backend=backend)(x)
            assert type(y) is type(ys)
            assert_same(y.data, ys.data[..., 4 * side : 4 * side + 4])
            assert_same(state, tree_map(lambda s, side=side: s[side], states))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_several_packed_inputs(is_compiled, hardware):
    cell, lengths = cells.ResetLstm(H).double().to(hardware), [2, 5, 3]
    xs, state = prepared(cell.example(5, 3), device=hardware)
    layer = Recurrent(cell, backend="stepped")
    model = torch.compile(layer, fullgraph=True, backend="aot_eager") if is_compiled else layer

    def packed(xs, state):
        ys, state = model(tuple(pack_padded_sequence(x, lengths, enforce_sorted=False) for x in xs), state)
        return pad_packed_sequence(ys)[0], state

    assert_same(outcome(packed, cell, xs, state), outcome(functools.partial(layer, lengths=lengths), cell, xs, state))


class StartsFromX(Cell):
    def initial_state(self, x):
        return self.b(x)


@pytest.mark.parametrize("reverse", [False, True])
def test_the_first_state_comes_from_each_sequences_first_step(reverse):
    cell, lengths, (xs, _) = StartsFromX(rnn).double(), [5, 2, 3], sequence()
    layer = functools.partial(Recurrent(cell, reverse=reverse), lengths=lengths)
    times = [n - 1 for n in lengths] if reverse else [0, 0, 0]
    expected = outcome(
        lambda xs, _: one_by_one(cell, lengths, reverse, xs, cell.b(xs[times, range(3)])), cell, xs, None
    )
    assert_same(outcome(layer, cell, xs, None), expected)


X, STATE = torch.zeros(4, 2, H), torch.zeros(2, H)
PACKED = pack_padded_sequence(X, [4, 1])


@pytest.mark.parametrize("backend", ["auto", "stepped", "pytorch"])
@pytest.mark.parametrize(
    ("function", "arguments", "kind", "message"),
    [
        (rnn, (X,), TypeError, "no method initial_state"),
        (rnn, (X[:0], STATE), ValueError, "no time steps"),
        (rnn, ((X, X[:3]), STATE), ValueError, "same length in time"),
        (rnn, (X.tolist(), STATE), TypeError, "xs must be a tensor"),
        (rnn, ((X, PACKED), STATE), TypeError, "xs must be a tensor"),
        (rnn, ((PACKED, pack_padded_sequence(X, [3, 2])), STATE), ValueError, "same lengths"),
        (rnn, (PACKED, STATE, [4, 1]), ValueError, "its own lengths"),
        (rnn, (X, STATE, [4, 5]), ValueError, r"between 0 and the 4 time steps; got \[4, 5\]"),
        (rnn, (X, STATE, [4, -1]), ValueError, "between 0 and"),
        (rnn, (X, STATE, [4]), ValueError, r"lengths has shape \[1\]"),
        (rnn, (X, STATE, [4.0, 1.0]), TypeError, "whole numbers"),
        (rnn, (X[..., :2], STATE), RuntimeError, "shapes cannot be multiplied"),
        (lambda m, x, h: (x, h + 1), (X, STATE.t(), [4, 1]), ValueError, "state must have the batch, of 2, on axis 0"),
        (lambda m, x, h: x + h, (X, STATE), TypeError, r"must return the pair \(y, state\); it returned tensor"),
        (lambda m, x, s: (x, s[0]), (X, (STATE, STATE)), TypeError, r"given the state \(tensor, tensor\) and returned"),
        (lambda m, x, h: (1.0, h), (X, STATE), TypeError, "y must hold only tensors"),
    ],
)
def test_bad_calls(function, arguments, kind, message, backend):
    with pytest.raises(kind, match=message):
        Recurrent(Cell(function), backend=backend)(*arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.GRUCell,), "got the class GRUCell"),
        ((nn.GRU(1, 1),), "one step; got GRU"),
        ((nn.GRUCell(1, 1), 0, 0, "x"), "'auto'"),
    ],
)
def test_bad_constructors(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Recurrent(*arguments)


def test_explain():
    cell = cells.LayerNormLstm(H)
    text = Recurrent(cell).explain(*cell.example(3, 2))
    assert text.startswith("stepped (cpu)\nPrecision: float32")
    assert "before the loop, on many steps at once: mm, native_layer_norm\n" in text
    assert "Backward" in text and "weight_hh: float32[24, 6]" in text
    assert Recurrent(cell, backend="pytorch").backend(*cell.example(3, 2)) == "pytorch (as asked)"
    with pytest.raises(RuntimeError, match="backend='persistent' cannot be used: cpu"):
        Recurrent(cell, backend="persistent")(*cell.example(3, 2))
