"""PolyNorm (Zhuo et al., "Polynomial Composition Activations", 2024)."""

import torch
from torch import Tensor, nn

from ..ops._poly_norm import backend, checked_eps, poly_norm


class PolyNorm(nn.Module):
    """weight[0]·z_3 + weight[1]·z_2 + weight[2]·z_1 + bias, where z_p is x^p over its RMS on the last axis."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.eps = checked_eps(eps)
        self.weight = nn.Parameter(torch.empty(3))
        self.bias = nn.Parameter(torch.empty(1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return poly_norm(x, self.weight, self.bias, self.eps)

    def backend(self, x: Tensor) -> str:
        """What `forward` runs for x: "triton", or "pytorch" and the reason."""
        return backend(x).label

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
