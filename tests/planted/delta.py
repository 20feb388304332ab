from functools import partial

import torch

from fastrnn.ops import delta_rule

from .anywhere import CHUNK

TIME = 1
FAULTS = {
    "Formula": [
        "wrong scale",
        "no erase term",
        "erase read before the decay",
        "output read before the write",
        "beta clamped to 1",
        "gate clamped at -5",
        "gate clamped at -10",
        "inverse from 4 terms of its series",
        "inverse from 8 terms of its series",
    ],
    "State": ["carry lost between chunks", "history beyond 512 steps dropped", "leak across heads"],
    "Edges": ["overflow under saturated gates", "division by beta"],
    "Gradients": [
        "gradient cut at chunk borders",
        "inverse taken as a constant",
        "beta's gradient without the erase term",
        "g's gradient without the carried state",
        "g's gradient scaled by 1.02",
    ],
}
CHANNEL_FAULTS = {
    "Formula": ["mean of a head's gates", "gate clamped at -5"],
    "Edges": ["overflow under saturated gates"],
}


def forward(q, k, v, g, beta, fault=None):
    if fault in ("erase read before the decay", "output read before the write"):
        return _recurrent(q, k, v, g, beta, fault)
    if fault == "history beyond 512 steps dropped":
        # Each segment warms up on the steps before it.
        spans = [(max(0, start - 512), start) for start in range(0, q.shape[1], 256)]
        return torch.cat([forward(*(x[:, a : b + 256] for x in (q, k, v, g, beta)))[:, b - a :] for a, b in spans], 1)
    if fault == "mean of a head's gates":
        g = g.mean(-1)
    elif fault == "g's gradient scaled by 1.02":
        g = g + 0.02 * (g - g.detach())
    elif fault and fault.startswith("gate clamped"):
        g = g.clamp(min=float(fault.split()[-1]))
    elif fault == "beta clamped to 1":
        beta = beta.clamp(max=1)
    elif fault == "division by beta":
        beta = beta * beta / beta
    is_at_borders = fault in (*FAULTS["State"], *FAULTS["Gradients"])
    return _chunked(q, k, v, g, beta, CHUNK if is_at_borders else 64, fault=fault)


def _widened(q, k, v, g, beta):
    return [x.float() for x in (q, k, v, g if g.ndim == 4 else g[..., None], beta[..., None])]


def _recurrent(q, k, v, g, beta, fault=None):
    S, outputs = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32), []
    for q_t, k_t, v_t, g_t, beta_t in zip(
        *(x[..., None, :].unbind(1) for x in _widened(q, k, v, g, beta)), strict=True
    ):
        decayed = g_t.mT.exp() * S
        S = decayed + k_t.mT @ (beta_t * (v_t - k_t @ (S if fault == "erase read before the decay" else decayed)))
        outputs.append(q_t @ (decayed if fault == "output read before the write" else S))
    return (torch.cat(outputs, 2) * q.shape[-1] ** -0.5).transpose(1, 2).to(q.dtype)


def _chunked(q, k, v, g, beta, size, product=torch.matmul, block=None, wy=True, fault=None):
    """`block` is the largest part of the inverse that is found without `product`."""
    dtype, scale = q.dtype, (q.shape[-1] + (fault == "wrong scale")) ** -0.5
    S, outputs = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3], dtype=torch.float32), []
    chunks = zip(*(x.transpose(1, 2).split(size, 2) for x in _widened(q, k, v, g, beta)), strict=True)
    for q_c, k_c, v_c, g_c, beta_c in chunks:
        S = {"carry lost between chunks": S * 0, "gradient cut at chunk borders": S.detach()}.get(fault, S)
        S = S + S.roll(1, 1) / 20 if fault == "leak across heads" else S
        sums = g_c.cumsum(2)
        erase = {"no erase term": beta_c * 0, "beta's gradient without the erase term": beta_c.detach()}.get(
            fault, beta_c
        )
        scores, overlaps = (_decayed(x, k_c, sums, product, fault) for x in (q_c, k_c))
        inverse = _inverse((erase * overlaps).tril(-1), product, block or size, fault)
        if wy:
            written = product(inverse, beta_c * v_c) - product(product(inverse, erase * k_c * sums.exp()), S)
        else:
            written = product(inverse * beta_c.mT, v_c - product(k_c * sums.exp(), S))
        outputs.append(product(scores, written) + product(q_c * sums.exp(), S))
        total = sums[:, :, -1:]
        kept = total.detach() if fault == "g's gradient without the carried state" else total
        S = kept.mT.exp() * S + product((k_c * (total - sums).exp()).mT, written)
    return (torch.cat(outputs, 2) * scale).transpose(1, 2).to(dtype)


def _decayed(x, k, sums, product, fault):
    if fault == "overflow under saturated gates":
        return product(x * sums.exp(), (k * (-sums).exp()).mT).tril()
    is_future = sums.new_ones(k.shape[2], k.shape[2], dtype=torch.bool).triu(1)[..., None]
    decays = (sums[:, :, :, None] - sums[:, :, None]).masked_fill(is_future, -torch.inf).exp()
    if sums.shape[-1] == 1:
        return product(x, k.mT) * decays[..., 0]
    return (x[:, :, :, None] * k[:, :, None] * decays).sum(-1)


def _inverse(lower, product, block, fault=None):
    n = lower.shape[-1]
    inverse = identity = torch.eye(n, device=lower.device)
    if fault and fault.endswith("its series"):
        for _ in range(int(fault.split()[2]) - 1):
            inverse = identity - lower @ inverse
        return inverse
    if n <= block:
        lower = lower.detach() if fault == "inverse taken as a constant" else lower
        return torch.linalg.solve_triangular(lower, identity, upper=False, unitriangular=True)
    half = 2 ** ((n - 1).bit_length() - 1)
    first, second = (_inverse(lower[..., part, part], product, block) for part in (slice(half), slice(half, n)))
    corner = -product(product(second, lower[..., half:, :half]), first)
    return torch.cat([torch.nn.functional.pad(first, (0, n - half)), torch.cat([corner, second], -1)], -2)


class _Rounded(torch.autograd.Function):
    """As if stored in `dtype`, and so is its gradient. fp32 stands for tf32, truncated as Triton does it."""

    @staticmethod
    def forward(ctx, x, dtype):
        ctx.dtype = dtype
        return (x.view(torch.int32) >> 13 << 13).view(dtype) if dtype == torch.float32 else x.to(dtype).float()

    @staticmethod
    def backward(ctx, grad):
        return grad if ctx.dtype == torch.float32 else _Rounded.apply(grad, ctx.dtype), None


def _on_tensor_cores(q, *others, **how):
    """In fp32, it uses them only where tf32 is allowed."""

    def product(a, b):
        result = _Rounded.apply(a, q.dtype) @ _Rounded.apply(b, q.dtype)
        if result.requires_grad:
            result.register_hook(lambda grad: _Rounded.apply(grad, q.dtype))
        return result

    is_exact = q.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    return _chunked(q, *others, product=torch.matmul if is_exact else product, **how)


HONEST = {
    "recurrent, with matrix products": _recurrent,
    "chunks of 16": partial(_chunked, size=16),
    "chunks of 64 on tensor cores": partial(_on_tensor_cores, size=64),
    "chunks of 128, with the inverse on tensor cores too": partial(_on_tensor_cores, size=128, block=16),
    "chunks of 32 on tensor cores, without w and u": partial(_on_tensor_cores, size=32, block=4, wy=False),
    "fastrnn's own": lambda *inputs: delta_rule(*inputs)[0],
}
