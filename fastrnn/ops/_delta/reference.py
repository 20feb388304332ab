"""The gated delta rule, one step at a time, on [B, T, H, ·] tensors."""

import torch
from torch import Tensor

from .._runtime.checks import state_dtype

NORM_EPS = 1e-6


def delta_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    normalize_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns o and the final state. It has no matrix product, so TF32 and autocast do not touch it."""
    (B, T, H, V), K, dtype, wide = v.shape, q.shape[3], q.dtype, state_dtype(q.dtype)
    S = q.new_zeros(B, H, K, V, dtype=wide) if initial_state is None else initial_state.to(wide)
    if T == 0:
        return v.to(dtype).clone(), S
    q, k = (x.to(wide).repeat_interleave(H // x.shape[2], 2) for x in (q, k))
    if normalize_qk:
        q, k = (x / (x.square().sum(-1, keepdim=True) + NORM_EPS).sqrt() for x in (q, k))
    decays = None if g is None else g.to(wide).exp().reshape(B, T, H, -1, 1).unbind(1)
    betas = None if beta is None else beta.to(wide)[..., None].unbind(1)
    outputs = []
    for t, (query, key, value) in enumerate(zip(q.unbind(1), k.unbind(1), v.to(wide).unbind(1), strict=True)):
        if decays is not None:
            S = decays[t] * S
        residual = value - (key[..., None] * S).sum(-2)
        S = S + key[..., None] * (residual if betas is None else betas[t] * residual)[..., None, :]
        outputs.append((query[..., None] * S).sum(-2))
    return (torch.stack(outputs, 1) * (K**-0.5 if scale is None else scale)).to(dtype), S
