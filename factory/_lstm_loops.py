"""LSTM loops over time, written so that they run eagerly or under TorchScript."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..cells import flat_lstm_cell, lstm_cell, premul_lstm_cell, premul_lstm_cell_no_bias

State = tuple[Tensor, Tensor]
Layer = Callable[[Tensor, State, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, State]]


def layer_of(cell: Callable[..., State]) -> Layer:
    def layer(x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> tuple[Tensor, State]:
        outputs = []
        for x_t in x.unbind(0):
            state = cell(x_t, state, w_ih, w_hh, b_ih, b_hh)
            outputs.append(state[0])
        return torch.stack(outputs), state

    return layer


plain_layer = layer_of(lstm_cell)


def premul_layer(
    x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, State]:
    outputs = []
    for igates in torch.matmul(x, w_ih.t()).unbind(0):
        state = premul_lstm_cell(igates, state, w_hh, b_ih, b_hh)
        outputs.append(state[0])
    return torch.stack(outputs), state


def premul_bias_layer(
    x: Tensor, state: State, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, State]:
    outputs = []
    for igates in (torch.matmul(x, w_ih.t()) + b_ih).unbind(0):
        state = premul_lstm_cell_no_bias(igates, state, w_hh, b_hh)
        outputs.append(state[0])
    return torch.stack(outputs), state


def final_state(x: Tensor, hx: Tensor, cx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> State:
    for x_t in x.unbind(0):
        hx, cx = flat_lstm_cell(x_t, hx, cx, w_ih, w_hh, b_ih, b_hh)
    return hx, cx


def stack_of(layer: Layer) -> Callable[..., tuple[Tensor, State]]:
    def stack(x: Tensor, initial: State, params: list[Tensor], directions: int = 1) -> tuple[Tensor, State]:
        # Layers hand on a tensor, not a list: TorchScript has miscompiled loops that swap lists.
        hs, cs = [], []
        for index in range(0, len(params) // 4, directions):
            w_ih, w_hh, b_ih, b_hh = params[4 * index : 4 * index + 4]
            y, (h, c) = layer(x, (initial[0][index], initial[1][index]), w_ih, w_hh, b_ih, b_hh)
            hs.append(h)
            cs.append(c)
            if directions == 2:
                w_ih, w_hh, b_ih, b_hh = params[4 * index + 4 : 4 * index + 8]
                back, (h, c) = layer(x.flip(0), (initial[0][index + 1], initial[1][index + 1]), w_ih, w_hh, b_ih, b_hh)
                hs.append(h)
                cs.append(c)
                y = torch.cat([y, back.flip(0)], -1)
            x = y
        return x, (torch.stack(hs), torch.stack(cs))

    return stack


plain_stack = stack_of(plain_layer)


def each_sequence(
    sequences: list[Tensor], initial: State, params: list[Tensor]
) -> tuple[list[Tensor], tuple[list[Tensor], list[Tensor]]]:
    ys, hs, cs = [], [], []
    for b, sequence in enumerate(sequences):
        y, (h, c) = plain_stack(sequence.unsqueeze(1), (initial[0][:, b : b + 1], initial[1][:, b : b + 1]), params)
        ys.append(y)
        hs.append(h)
        cs.append(c)
    return ys, (hs, cs)
