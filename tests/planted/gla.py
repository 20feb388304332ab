from functools import partial

import torch

from fastrnn.ops import gla

from .anywhere import CHUNK

TIME = 1
FAULTS = {
    "Formula": ["wrong scale", "K and V transposed", "decay off by one step", "hidden clamp", "cheap activation"],
    "State": ["carry lost between chunks", "leak across heads"],
    "Edges": ["overflow under saturated gates"],
    "Gradients": ["gradient cut at chunk borders"],
}


def forward(q, k, v, gk, fault=None):
    if fault == "overflow under saturated gates":
        return _chunked(q, k, v, gk, size=64, splits_decay=True)
    dtype, K = q.dtype, q.shape[-1]
    q, k, v, gk = (x.float() for x in (q, k, v, gk))
    k, v = (v, k) if fault == "K and V transposed" and k.shape == v.shape else (k, v)
    gk = {"decay off by one step": gk.roll(1, 1), "hidden clamp": gk.clamp(min=-3)}.get(fault, gk)
    decay = 1 / (1 - gk + gk * gk / 2) if fault == "cheap activation" else gk.exp()
    S, outputs = q.new_zeros(len(q), q.shape[2], K, v.shape[-1]), []
    for t, (q_t, k_t, v_t, decay_t) in enumerate(zip(*(x.unbind(1) for x in (q, k, v, decay)), strict=True)):
        if t % CHUNK == 0:
            S = {"carry lost between chunks": S * 0, "gradient cut at chunk borders": S.detach()}.get(fault, S)
            S = S + S.roll(1, 1) / 20 if fault == "leak across heads" else S
        S = torch.addcmul(decay_t[..., None] * S, k_t[..., None], v_t[..., None, :])
        outputs.append((q_t[..., None, :] @ S)[..., 0, :])
    return (torch.stack(outputs, 1) * (K + (fault == "wrong scale")) ** -0.5).to(dtype)


def _chunked(q, k, v, gk, size, splits_decay=False, operands=None):
    """`operands` is the dtype that the factors of each product are rounded to."""

    def product(a, b):
        return a.to(operands or a.dtype).float() @ b.to(operands or b.dtype).float()

    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    S, outputs = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32), []
    for chunk in zip(*(x.float().transpose(1, 2).split(size, 2) for x in (q, k, v, gk)), strict=True):
        q_c, k_c, v_c, sums = *chunk[:3], chunk[3].cumsum(2)
        if splits_decay:
            scores = (q_c * sums.exp()) @ (k_c * (-sums).exp()).mT
        else:
            decays = (sums[:, :, :, None] - sums[:, :, None]).clamp(max=0).exp()
            scores = (q_c[:, :, :, None] * k_c[:, :, None] * decays).sum(-1)
        outputs.append(product(scores.tril(), v_c) + product(q_c * sums.exp(), S))
        total = sums[:, :, -1:]
        S = total.mT.exp() * S + product((k_c * (total - sums).exp()).mT, v_c)
    return (torch.cat(outputs, 2) * scale).transpose(1, 2).to(dtype)


def _on_tensor_cores(q, k, v, gk):
    """fp16 lacks the range for decayed operands."""
    return _chunked(q, k, v, gk, 32, operands=q.dtype if q.dtype == torch.bfloat16 else None)


HONEST = {
    "recurrent, with matrix products": forward,
    "chunks of 16": partial(_chunked, size=16),
    "chunks of 64": partial(_chunked, size=64),
    "chunks of 32, with bf16 operands for bf16": _on_tensor_cores,
    "fastrnn's own": lambda *inputs: gla(*inputs)[0],
}
