"""One step of an LSTM or GRU, with torch.nn's parameter layout. TorchScript can compile each of them."""

import torch
from torch import Tensor

__all__ = ["flat_lstm_cell", "gru_cell", "lstm_cell", "premul_lstm_cell", "premul_lstm_cell_no_bias"]


def lstm_cell(
    input: Tensor, hidden: tuple[Tensor, Tensor], w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    hx, cx = hidden
    return _update(torch.mm(input, w_ih.t()) + torch.mm(hx, w_hh.t()) + b_ih + b_hh, cx)


def flat_lstm_cell(
    input: Tensor, hx: Tensor, cx: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    return lstm_cell(input, (hx, cx), w_ih, w_hh, b_ih, b_hh)


def premul_lstm_cell(
    igates: Tensor, hidden: tuple[Tensor, Tensor], w_hh: Tensor, b_ih: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    """`igates` is the input times W_ihᵀ."""
    hx, cx = hidden
    return _update(igates + torch.mm(hx, w_hh.t()) + b_ih + b_hh, cx)


def premul_lstm_cell_no_bias(
    igates: Tensor, hidden: tuple[Tensor, Tensor], w_hh: Tensor, b_hh: Tensor
) -> tuple[Tensor, Tensor]:
    """`igates` is the input times W_ihᵀ, plus b_ih."""
    hx, cx = hidden
    return _update(igates + torch.mm(hx, w_hh.t()) + b_hh, cx)


def gru_cell(input: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor, b_hh: Tensor) -> Tensor:
    input_r, input_z, input_n = (torch.mm(input, w_ih.t()) + b_ih).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = (torch.mm(hidden, w_hh.t()) + b_hh).chunk(3, 1)
    n = torch.tanh(input_n + torch.sigmoid(input_r + hidden_r) * hidden_n)
    return n + torch.sigmoid(input_z + hidden_z) * (hidden - n)


def _update(gates: Tensor, cx: Tensor) -> tuple[Tensor, Tensor]:
    i, f, g, o = gates.chunk(4, 1)
    cy = torch.sigmoid(f) * cx + torch.sigmoid(i) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(cy), cy
