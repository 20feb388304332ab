"""Gated linear attention, one step at a time, on [B, T, H, ·] tensors."""

import torch
from torch import Tensor

from .._runtime.checks import state_dtype


def gla_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns o and the final state. It has no matrix product, so TF32 and autocast do not touch it."""
    B, T, H, K = q.shape
    wide = state_dtype(q.dtype)
    S = q.new_zeros(B, H, K, v.shape[-1], dtype=wide) if initial_state is None else initial_state.to(wide)
    if T == 0:
        return v.to(q.dtype).clone(), S
    qs, ks = (tensor.to(wide)[..., None].unbind(1) for tensor in (q, k))
    vs = v.to(wide)[..., None, :].unbind(1)
    decays = [gate.to(wide).exp().unsqueeze(axis).unbind(1) for gate, axis in ((gk, -1), (gv, -2)) if gate is not None]
    outputs = []
    for t in reversed(range(T)) if reverse else range(T):
        for decay in decays:
            S = decay[t] * S
        S = S + ks[t] * vs[t]
        outputs.append((qs[t] * S).sum(-2))
    o = torch.stack(outputs[::-1] if reverse else outputs, 1) * (K**-0.5 if scale is None else scale)
    return o.to(q.dtype), S
