"""A leaky RNN: h_t = (1 - leak)·h_{t-1} + leak·tanh(W·x_t + b + U·h_{t-1}). `--option leak=0.1` sets the leak."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrnn.factory import ModelDef, simple_backward, simple_backward_setup


class Loop(nn.Module):
    def __init__(self, inputs: int, width: int, leak: float) -> None:
        super().__init__()
        self.w, self.u, self.leak = nn.Linear(inputs, width), nn.Linear(width, width, bias=False), leak

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        states = []
        for x_t in x:
            h = (1 - self.leak) * h + self.leak * torch.tanh(self.w(x_t) + self.u(h))
            states.append(h)
        return torch.stack(states)


class Hoisted(Loop):
    """One product takes the inputs of all steps."""

    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        states = []
        for wx_t in self.w(x):
            h = h.lerp(torch.addmm(wx_t, h, self.u.weight.T).tanh(), self.leak)
            states.append(h)
        return torch.stack(states)


def bundle(
    cell: type[Loop],
    seqLength: int,
    miniBatch: int,
    inputSize: int,
    hiddenSize: int,
    device: str,
    dtype: torch.dtype,
    leak: float = 0.25,
    **others: Any,
) -> ModelDef:
    x = torch.randn(seqLength, miniBatch, inputSize).to(device, dtype)
    h = torch.randn(miniBatch, hiddenSize).to(device, dtype)
    layer = cell(inputSize, hiddenSize, leak).to(device, dtype)
    return ModelDef([x, h], list(layer.parameters()), layer, simple_backward_setup, simple_backward)


def stepwise(**keywords: Any) -> ModelDef:
    return bundle(Loop, **keywords)


def hoisted(**keywords: Any) -> ModelDef:
    return bundle(Hoisted, **keywords)
