"""HGRU (Qin, Yang and Zhong, "Hierarchically Gated Recurrent Neural Network for Sequence Modeling", 2023).

    u_t = act(input_proj(x_t));   c_t[j] = u_t[2j] + i·u_t[2j+1]
    λ_t = lb + (1 - lb)·sigmoid(z_t);   z_t = lambda_proj(x_t)
    h_t = λ_t·exp(iθ)·h_{t-1} + (1 - λ_t)·c_t
    y_t = out_proj(norm(concat(Re h_t, Im h_t)) ⊙ act(gate(x_t)))

`fused_mix` is everything between the input projections and out_proj, in Triton. `vectorised_recurrence` is one
direction of the second and third lines, in PyTorch.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._runtime.autograd import differentiable
from .._runtime.memory import dense
from . import composite, vectorised

if TYPE_CHECKING:
    from .launch import Operands

# The norm kernels hold a whole row in one program's registers.
MAX_FEATURES = 16384


def _operands(args: tuple[Any, ...]) -> "Operands":
    from .launch import Operands

    return Operands._make(dense(arg) if isinstance(arg, Tensor) else arg for arg in args)


def _allocate(projected: Tensor, *args: Any) -> list[Tensor]:
    """y, the norm's mean and inverse deviation, and h for each direction."""
    *_, norm_weight, _, _, causal, _ = args
    T, B, _ = projected.shape
    y, *states = (projected.new_empty(T, B, norm_weight.shape[0]) for _ in range(2 if causal else 3))
    return [y, projected.new_empty(T, B, 2, dtype=torch.float32), *states]


def _forward(*args: Any) -> list[Tensor]:
    from . import launch

    y, moments, *states = results = _allocate(*args)
    launch.forward(_operands(args), y, moments, states)
    return results


def _backward(grads: list[Tensor], results: list[Tensor], *args: Any) -> list[Tensor]:
    from . import launch

    moments, *states = results
    return launch.backward(_operands(args), dense(grads[0]), moments, states)


# projected is [T, B, u | z | gate] without `bias`, and headroom is 1 - lb as [d] in fp32.
fused_mix = differentiable(
    "hgru_mix",
    "Tensor projected, Tensor bias, Tensor headroom, Tensor? theta, Tensor? theta_reverse, "
    "Tensor norm_weight, Tensor norm_bias, str act, bool causal, float eps",
    outputs=1,
    forward=_forward,
    backward=_backward,
    allocate=_allocate,
    keep=lambda tensors, results: (*tensors, *results[1:]),
    composite=composite.mix,
    replays=True,
)

# headroom is 1 - lb, or None for lb = 0.
vectorised_recurrence = differentiable(
    "hgru_recurrence",
    "Tensor u, Tensor z, Tensor? headroom, Tensor? theta, bool reverse",
    outputs=1,
    forward=vectorised.forward,
    backward=vectorised.backward,
    allocate=vectorised.allocate,
    composite=composite.recurrence,
    keep=lambda tensors, results: (*tensors, *results[1:]),
)
