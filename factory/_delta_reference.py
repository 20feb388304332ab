"""The gated delta rule one step at a time, and as a chunked kernel rounds it. Neither shares code with fastrnn.ops."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._attention import by_channel, in_spans
from ._bundle import at_least_fp32
from ._case import Case
from ._family import Tensors
from ._rounding import CHUNK, operand_rounding, rounded_product

_Product = Callable[[Tensor, Tensor], Tensor]


def stepwise(tensors: Tensors, case: Case) -> Tensors:
    return in_spans(_steps, _with_gates(tensors))


def like_chunks(tensors: Tensors, case: Case) -> Tensors:
    """The WY form: running sums of gates, a triangular inverse, and every product on tensor cores, in backward too."""
    product = partial(rounded_product, rounding=operand_rounding(tensors["q"].dtype))
    return in_spans(partial(_chunk, product), _with_gates(tensors), CHUNK)


def _with_gates(tensors: Tensors) -> list[Tensor]:
    q, k, v, beta = (tensors[name] for name in ("q", "k", "v", "beta"))
    return [q, k, v, by_channel(tensors["g"] if "g" in tensors else torch.zeros_like(beta)), beta[..., None]]


def _for_each_value_head(*tokens: Tensor) -> list[Tensor]:
    q, k, v, g, beta = (x.to(at_least_fp32(x.dtype)) for x in tokens)
    return [*(x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k)), v, g, beta]


def _steps(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    q, k, v, g, beta = _for_each_value_head(q, k, v, g, beta)
    state = k.new_zeros(*k.shape[1:], v.shape[-1]) if state is None else state
    S = _States.apply(g.exp()[..., None], k[..., None], (beta * k)[..., None], v[..., None, :], state)
    return ((q[..., None] * S).sum(-2) * scale).to(dtype), S[-1].clone()


class _States(torch.autograd.Function):
    """S' = a_t·S_{t-1};  r_t = v_t - k_tᵀ S';  S_t = S' + w_t·r_t, where a, k and w are columns and v is a row.

    Its backward is written out, since autograd through 32,768 steps would take most of a verification's time.
    """

    @staticmethod
    def forward(ctx: Any, a: Tensor, k: Tensor, w: Tensor, v: Tensor, initial: Tensor) -> Tensor:
        S, r, before = initial.new_empty(len(k), *initial.shape), v.clone(), initial
        for a_t, k_t, w_t, r_t, S_t in zip(*(x.unbind() for x in (a, k, w, r, S)), strict=True):
            torch.mul(a_t, before, out=S_t)
            before = S_t.addcmul_(w_t, r_t.sub_((k_t * S_t).sum(-2, keepdim=True)))
        ctx.save_for_backward(a, k, w, r, initial, S)
        return S

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        a, k, w, r, initial, S = ctx.saved_tensors
        dS, carried, rows = grad.clone(memory_format=torch.contiguous_format), torch.zeros_like(initial), []
        for a_t, k_t, w_t, dS_t in zip(*(x.unbind()[::-1] for x in (a, k, w, dS)), strict=True):
            rows.append((w_t * dS_t.add_(carried)).sum(-2, keepdim=True))
            carried = dS_t.addcmul(k_t, rows[-1], value=-1).mul_(a_t)
        dv, before = torch.stack(rows[::-1]), torch.cat([initial[None], S[:-1]])
        dk, dw = -a * (before * dv).sum(-1, keepdim=True), (dS * r).sum(-1, keepdim=True)
        return dS.addcmul_(k, dv, value=-1).mul_(before).sum_to_size(a.shape), dk, dw, dv, carried


def _chunk(
    product: _Product, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = q.dtype
    q, k, v, g, beta = (x.movedim(0, 2) for x in _for_each_value_head(q, k, v, g, beta))  # [B, H, steps, ·]
    S = k.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]) if state is None else state
    q, sums = q * q.shape[-1] ** -0.5, g.cumsum(2)
    scores, overlaps = _decayed_products(product, torch.stack([q, beta * k]), k, sums)
    inverse, decays, total = _inverse(product, overlaps.tril(-1)), sums.exp(), sums[:, :, -1:]
    w, u = product(inverse, beta * k * decays), product(inverse, beta * v)
    written = u - product(w, S)
    o = product(q * decays, S) + product(scores, written)
    return o.movedim(2, 0).to(dtype), total.mT.exp() * S + product((k * (total - sums).exp()).mT, written)


def _decayed_products(product: _Product, x: Tensor, k: Tensor, sums: Tensor) -> Tensor:
    """Σ_c x_ic·k_jc·exp(sums_ic - sums_jc), for j ≤ i.

    Each pair's decay is split at a step between the two, so neither factor overflows. Pairs whose steps first differ
    in one bit share such a border. Level 0 is the diagonal, where the two factors' gradients cancel only to rounding.
    """
    steps = torch.arange(k.shape[2], device=k.device)
    levels = torch.arange((len(steps) - 1).bit_length() + 1, device=k.device)[:, None]
    half = 2**levels // 2
    borders = ((steps >> levels << levels) + (half - 1).clamp(min=0)).clamp(max=len(steps) - 1)  # [levels, steps]
    since = sums[:, :, None] - sums.detach()[:, :, borders]  # [B, H, levels, steps, ·]
    rows = x[..., None, :, :] * since.where((steps >= borders)[..., None], 0).exp()
    columns = k[:, :, None] * since.where((steps <= borders)[..., None], 0).neg().exp()
    apart = steps[:, None] ^ steps
    belongs = (half[..., None] <= apart) & (apart < 2 ** levels[..., None]) & (steps[:, None] >= steps)
    return product(rows, columns.mT).where(belongs, 0).sum(-3)


def _inverse(product: _Product, lower: Tensor) -> Tensor:
    """Of I + lower. The second term is zero, and gives the gradient as a kernel finds it, from the rounded inverse."""
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    inverse: Tensor = torch.linalg.solve_triangular(lower.detach(), identity, upper=False, unitriangular=True)
    return inverse - product(product(inverse, lower - lower.detach()), inverse)
