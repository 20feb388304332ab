"""Cells for --cell, sound and broken."""

import numpy as np
import torch
from torch import nn

from fastrnn.factory import ModelDef, simple_backward


class Elman(nn.Module):
    def __init__(self, input_size, hidden_size, leak=0.5):
        super().__init__()
        self.ih, self.hh, self.leak = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size), leak

    def forward(self, x, h):
        h = self.leak * h + torch.tanh(self.ih(x) + self.hh(h))
        return h, h


class Square(Elman):
    def __init__(self, width, /):
        super().__init__(width, width)


class Paired(Elman):
    def forward(self, x, state):
        h, c = state
        c = self.leak * c + self.ih(x) + self.hh(h)
        return c.tanh(), (c.tanh(), c)


def torch_lstm(inputSize, hiddenSize):
    return nn.LSTMCell(inputSize, hiddenSize)


def low_rank(width, rank):
    cell = Square(width)
    cell.hh = nn.Sequential(nn.Linear(width, rank), nn.Linear(rank, width))
    return cell


class LearntStart(Elman):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.h0 = nn.Parameter(torch.randn(hidden_size))

    def initial_state(self, x):
        return {"h": self.h0.expand(len(x), -1), "steps": x.new_zeros(len(x), dtype=torch.long)}

    def forward(self, x, state):
        _, h = super().forward(x, state["h"])
        return h, {"h": h, "steps": state["steps"] + 1}


class Tokens(Square):
    def __init__(self, width):
        super().__init__(width)
        self.embedding = nn.Embedding(11, width)

    def example(self, T, B):
        xs = {"token": torch.randint(11, (T, B)), "reset": torch.rand(T, B) < 0.3}
        return xs, torch.randn(B, self.hh.in_features)

    def forward(self, x, h):
        _, h = super().forward(self.embedding(x["token"]), h * ~x["reset"][:, None])
        return {"h": h, "sum": h.sum(1)}, h


class Reservoir(Square):
    def __init__(self, width):
        super().__init__(width)
        self.hh.requires_grad_(False)
        self.hh.weight.copy_(torch.from_numpy(np.random.randn(width, width) / width))


class Lazy(Square):
    def __init__(self, width):
        super().__init__(width)
        self.ih = nn.LazyLinear(width)


class Dropped(Square):
    def forward(self, x, h):
        return super().forward(nn.functional.dropout(x, 0.5, self.training), h)


class Noisy(Square):
    def forward(self, x, h):
        return super().forward(x + torch.randn_like(x), h)


class Normed(Square):
    def __init__(self, width):
        super().__init__(width)
        self.ih = nn.Sequential(self.ih, nn.BatchNorm1d(width))


class Averaged(Square):
    """Its results depend on a buffer that each step updates."""

    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, x, h):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return super().forward(x - self.mean, h)


class Counting(Square):
    calls = 0

    def forward(self, x, h):
        self.calls += 1
        return super().forward(x / self.calls, h)


class Branching(Square):
    def forward(self, x, h):
        return super().forward(x if x.sum() > 0 else -x, h)


class OnlyState(Square):
    def forward(self, x, h):
        return super().forward(x, h)[1]


class Triple(Square):
    def forward(self, x, state):
        _, _, _, h = state
        return h, state


class BatchFirst(Square):
    def example(self, T, B):
        return torch.randn(B + 1, T, 8), torch.randn(B, 8)


class NoPair(Square):
    def example(self, T, B):
        return torch.randn(T, B, 8)


def raising(width):
    raise KeyError("no such gate")


def whole_layer(width):
    return nn.LSTM(width, width)


built = Square(8)


def always_the_same(width):
    return built


def without_leak(seqLength, miniBatch, hiddenSize, **others):
    """A creator of a wrong kernel for Square."""
    cell = Square(hiddenSize)
    xs, h = torch.randn(seqLength, miniBatch, hiddenSize), torch.randn(miniBatch, hiddenSize) / 2

    def forward(xs, h):
        ys = [h := torch.tanh(cell.ih(x) + cell.hh(h)) for x in xs]
        return torch.stack(ys), h

    return ModelDef([xs, h], list(cell.parameters()), forward, lambda out: (out[0], out[0].detach()), simple_backward)
