"""Functions that the tests of `fastrnn.verify` and `benchmark` share."""

import torch
from torch import nn


def running_sum(x):
    total, sums = torch.zeros_like(x[0]), []
    for x_t in x:
        sums.append(total := total + x_t)
    return torch.stack(sums)


def cumsum(x):
    return x.cumsum(0)


def failures(verdict):
    return set(verdict.frame.query("verdict == 'fail'")["tensor"])


class Swapped(nn.Module):
    """nn.Linear with its parameters in the other order."""

    def __init__(self, bias_gradient=True):
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4, 3))
        self.bias_gradient = bias_gradient

    def forward(self, x):
        return x @ self.weight.T + (self.bias if self.bias_gradient else self.bias.detach())
