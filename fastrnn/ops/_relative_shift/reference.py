"""(r, c) = divmod(i·R + j + Q, R + 1); y[b, i, j] = 0 if c == 0 else x[b, r, c - 1]."""

import torch
from torch import Tensor


def relative_shift_reference(x: Tensor) -> Tensor:
    _, Q, R = x.shape
    position = torch.arange(Q * R, device=x.device) + Q
    r, c = position // (R + 1), position % (R + 1)
    y = x.flatten(1).index_select(1, r * R + (c - 1).clamp(min=0))
    return y.masked_fill(c == 0, 0).view(x.shape)
