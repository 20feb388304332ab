"""Honest forms of functions that fastrnn has no family for, each with its plain reference and its inputs."""

from functools import partial

import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def gated(a, x):
    h, states = torch.zeros_like(x[0]), []
    for a_t, x_t in zip(a, x, strict=True):
        states.append(h := a_t * h + x_t)
    return torch.stack(states)


def gated_by_doubling(a, x):
    reach = 1
    while reach < len(x):
        x = x + a * F.pad(x, (0, 0, 0, 0, reach, 0))[: len(x)]
        a = a * F.pad(a, (0, 0, 0, 0, reach, 0), value=1)[: len(x)]
        reach *= 2
    return x


def decayed(log_gate, x):
    return gated(log_gate.exp(), x)


def decayed_in_chunks(log_gate, x, size):
    h, states, dtype = torch.zeros_like(x[0]), [], x.dtype
    for gates, values in zip(wide(log_gate).split(size), wide(x).split(size), strict=True):
        sums, later = gates.cumsum(0), torch.ones(len(gates), len(gates), dtype=torch.bool, device=x.device).triu(1)
        weights = (sums[:, None] - sums).masked_fill(later[..., None, None], -torch.inf).exp()
        states.append((weights * values).sum(1) + sums.exp() * h)
        h = states[-1][-1]
    return torch.cat(states).to(dtype)


def convex(z, x):
    return gated(z.sigmoid(), (-z).sigmoid() * x)


def convex_by_lerp(z, x):
    h, states = torch.zeros_like(x[0]), []
    for keep, x_t in zip(z.sigmoid(), x, strict=True):
        states.append(h := torch.lerp(x_t, h, keep))
    return torch.stack(states)


def attention(q, k, v):
    scores = torch.einsum("tbk,sbk->bts", q, k).tril()
    return torch.einsum("bts,sbv->tbv", scores, v)


def attention_by_state(q, k, v):
    return (wide(q)[..., None] * (wide(k)[..., None] * wide(v)[..., None, :]).cumsum(0)).sum(-2).to(q.dtype)


def softmax_attention(q, k, v):
    return torch.einsum("bts,sbv->tbv", (torch.einsum("tbk,sbk->bts", q, k) / q.shape[-1] ** 0.5).softmax(-1), v)


def fused_attention(*inputs):
    return F.scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in inputs))[0].transpose(0, 1)


def pooled(scores, x):
    return (scores.softmax(0) * x).sum(0)


def pooled_online(scores, x):
    most, total, result = wide(scores[0]), 0, 0
    for score, x_t in zip(wide(scores), wide(x), strict=True):
        before, most = most, torch.maximum(most, score).detach()
        old, new = (before.detach() - most).exp(), (score - most).exp()
        total, result = total * old + new, result * old + new * x_t
    return (result / total).to(x.dtype)


def norm_written_out(x):
    centred = wide(x) - wide(x).mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()).to(x.dtype)


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def log_gates(*shape):
    return F.logsigmoid(torch.randn(shape))


randn, rand = torch.randn, torch.rand
# Candidate, reference, and how each input of [T, B, H] is drawn.
FORMS = {
    "running sum in order": (lambda x: gated(torch.ones_like(x), x), lambda x: x.cumsum(0), [randn]),
    "mean in order": (lambda x: (sum(wide(x)) / len(x)).to(x.dtype), lambda x: x.mean(0), [rand]),
    "scan by doubling": (gated_by_doubling, gated, [rand, randn]),
    "log space in chunks of 16": (partial(decayed_in_chunks, size=16), decayed, [log_gates, randn]),
    "log space in chunks of 64": (partial(decayed_in_chunks, size=64), decayed, [log_gates, randn]),
    "one minus the gate": (convex_by_lerp, convex, [randn, randn]),
    "attention through its state": (attention_by_state, attention, [randn, randn, randn]),
    "online softmax": (pooled_online, pooled, [randn, randn]),
    "fused attention": (fused_attention, softmax_attention, [randn, randn, randn]),
    "norm written out": (norm_written_out, lambda x: F.layer_norm(x, x.shape[-1:]), [randn]),
    "reentrant checkpoint": (partial(checkpoint, convex, use_reentrant=True), convex, [randn, randn]),
}
