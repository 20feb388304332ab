"""minGRU (Feng et al., "Were RNNs All We Needed?", 2024): h_t = (1 - z_t)·h_{t-1} + z_t·c_t, with z and c from x_t."""

from typing import Any

import torch
from torch import Tensor, nn

from fastrnn.factory import ModelDef, simple_backward, simple_backward_setup
from fastrnn.ops import linear_scan


class Loop(nn.Linear):
    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, c = super().forward(x).chunk(2, -1)
        states = []
        for z_t, c_t in zip(z, c, strict=True):
            h = (-z_t).sigmoid() * h + z_t.sigmoid() * c_t
            states.append(h)
        return torch.stack(states)


class Scan(nn.Linear):
    def forward(self, x: Tensor, h: Tensor) -> Tensor:
        z, c = super().forward(x).chunk(2, -1)
        return linear_scan((-z).sigmoid(), z.sigmoid() * c, h)


def bundle(
    cell: type[nn.Linear],
    seqLength: int,
    miniBatch: int,
    inputSize: int,
    hiddenSize: int,
    device: str,
    dtype: torch.dtype,
    **others: Any,
) -> ModelDef:
    x = torch.randn(seqLength, miniBatch, inputSize).to(device, dtype)
    h = torch.randn(miniBatch, hiddenSize).to(device, dtype)
    layer = cell(inputSize, 2 * hiddenSize).to(device, dtype)
    return ModelDef([x, h], list(layer.parameters()), layer, simple_backward_setup, simple_backward)


def loop(**keywords: Any) -> ModelDef:
    return bundle(Loop, **keywords)


def scan(**keywords: Any) -> ModelDef:
    return bundle(Scan, **keywords)
