"""LSTMs written as TorchScript modules, with or without layer normalisation.

Call one as `output, states = rnn(x, states)`. `states` has an `LSTMState` of [B, H] tensors for each layer, or
a list of two (forward, reverse) for each layer when bidirectional.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

import torch
from torch import Tensor, nn

from ._torchscript import script as _script
from .cells import _update

__all__ = ["LSTMState", "script_lnlstm", "script_lstm"]

_DROPOUT = 0.4
_State = tuple[Tensor, Tensor]


class LSTMState(NamedTuple):
    hx: Tensor
    cx: Tensor


def script_lstm(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = False,
    bidirectional: bool = False,
) -> nn.Module:
    """An LSTM as torch.nn's. `dropout` between layers is a probability, or True for 0.4."""
    cell = partial(_Cell, hidden_size=hidden_size, bias=bias)
    rnn: nn.Module = _script(_stack(cell, input_size, hidden_size, num_layers, batch_first, dropout, bidirectional))
    return rnn


def script_lnlstm(
    input_size: int,
    hidden_size: int,
    num_layers: int,
    bias: bool = True,
    batch_first: bool = False,
    dropout: float = False,
    bidirectional: bool = False,
    decompose_layernorm: bool = False,
) -> nn.Module:
    """An LSTM with a layer norm on each product and on the cell state. The norms stand in for `bias`."""
    cell = partial(_LayerNormCell, hidden_size=hidden_size, decompose_layernorm=decompose_layernorm)
    rnn: nn.Module = _script(_stack(cell, input_size, hidden_size, num_layers, batch_first, dropout, bidirectional))
    return rnn


def _stack(
    cell: Callable[[int], nn.Module],
    input_size: int,
    hidden_size: int,
    num_layers: int,
    batch_first: bool = False,
    dropout: float = False,
    bidirectional: bool = False,
) -> nn.Module:
    for name, size in ("input_size", input_size), ("hidden_size", hidden_size), ("num_layers", num_layers):
        if size < 1:
            raise ValueError(f"{name} is {size}; expected at least 1")
    p = _DROPOUT if dropout is True else float(dropout)
    sizes = [input_size] + [hidden_size * (2 if bidirectional else 1)] * (num_layers - 1)
    if bidirectional:
        return _BidirectionalStack([_BidirectionalLayer(cell(size), cell(size)) for size in sizes], batch_first, p)
    return _ForwardStack([_Layer(cell(size)) for size in sizes], batch_first, p)


def _uniform(hidden_size: int, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(hidden_size**-0.5), hidden_size**-0.5))


class _Cell(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.weight_ih = _uniform(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = _uniform(hidden_size, 4 * hidden_size, hidden_size)
        self.bias_ih = _uniform(hidden_size, 4 * hidden_size) if bias else None
        self.bias_hh = _uniform(hidden_size, 4 * hidden_size) if bias else None

    def forward(self, x: Tensor, state: _State) -> _State:
        gates = torch.mm(x, self.weight_ih.t()) + torch.mm(state[0], self.weight_hh.t())
        if self.bias_ih is not None and self.bias_hh is not None:
            gates = gates + self.bias_ih + self.bias_hh
        return _update(gates, state[1])


class _WrittenOutLayerNorm(nn.LayerNorm):
    """nn.LayerNorm in pointwise operations that the fuser can see."""

    def forward(self, input: Tensor) -> Tensor:
        centred = input - input.mean(-1, keepdim=True)
        return centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + self.eps) * self.weight + self.bias


class _LayerNormCell(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, decompose_layernorm: bool) -> None:
        super().__init__()
        self.weight_ih = _uniform(hidden_size, 4 * hidden_size, input_size)
        self.weight_hh = _uniform(hidden_size, 4 * hidden_size, hidden_size)
        norm = _WrittenOutLayerNorm if decompose_layernorm else nn.LayerNorm
        self.layernorm_i = norm(4 * hidden_size)
        self.layernorm_h = norm(4 * hidden_size)
        self.layernorm_c = norm(hidden_size)

    def forward(self, x: Tensor, state: _State) -> _State:
        hx, cx = state
        gates = self.layernorm_i(torch.mm(x, self.weight_ih.t())) + self.layernorm_h(torch.mm(hx, self.weight_hh.t()))
        i, f, g, o = gates.chunk(4, 1)
        cy = self.layernorm_c(torch.sigmoid(f) * cx + torch.sigmoid(i) * torch.tanh(g))
        return torch.sigmoid(o) * torch.tanh(cy), cy


class _Layer(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, x: Tensor, state: _State) -> tuple[Tensor, _State]:
        outputs = []
        for x_t in x.unbind(0):
            state = self.cell(x_t, state)
            outputs.append(state[0])
        return torch.stack(outputs), state


class _BidirectionalLayer(nn.Module):
    def __init__(self, forward_cell: nn.Module, reverse_cell: nn.Module) -> None:
        super().__init__()
        self.directions = nn.ModuleList([_Layer(forward_cell), _Layer(reverse_cell)])

    def forward(self, x: Tensor, states: list[_State]) -> tuple[Tensor, list[_State]]:
        ahead, ahead_state = self.directions[0](x, states[0])
        back, back_state = self.directions[1](x.flip(0), states[1])
        return torch.cat([ahead, back.flip(0)], -1), [ahead_state, back_state]


class _Stack(nn.Module):
    """TorchScript has no generics, so each type of state has its own subclass for `forward`."""

    batch_first: Final[bool]
    dropout: Final[float]

    def __init__(self, layers: list[nn.Module], batch_first: bool, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)
        self.batch_first = bool(batch_first)
        self.dropout = dropout

    def _check(self, x: Tensor, states: int) -> None:
        if x.dim() != 3:
            raise ValueError(f"x has {x.dim()} axes; expected 3")
        if states != len(self.layers):
            raise ValueError(f"states has {states} entries; expected one for each of {len(self.layers)} layers")

    def _swap_batch(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1) if self.batch_first else x

    def _drop_before(self, layer: int, x: Tensor) -> Tensor:
        return torch.dropout(x, self.dropout, self.training) if layer > 0 and self.dropout > 0 else x


class _ForwardStack(_Stack):
    def forward(self, x: Tensor, states: list[_State]) -> tuple[Tensor, list[_State]]:
        self._check(x, len(states))
        x = self._swap_batch(x)
        finals: list[_State] = []
        for index, layer in enumerate(self.layers):
            x, final = layer(self._drop_before(index, x), states[index])
            finals.append(final)
        return self._swap_batch(x), finals


class _BidirectionalStack(_Stack):
    def forward(self, x: Tensor, states: list[list[_State]]) -> tuple[Tensor, list[list[_State]]]:
        self._check(x, len(states))
        x = self._swap_batch(x)
        finals: list[list[_State]] = []
        for index, layer in enumerate(self.layers):
            x, final = layer(self._drop_before(index, x), states[index])
            finals.append(final)
        return self._swap_batch(x), finals
