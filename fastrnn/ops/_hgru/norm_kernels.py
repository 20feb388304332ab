"""y = norm(h + h_reverse) ⊙ act(gate), for rows of W features. The gate is the last W of a row of `projected`."""

import triton
import triton.language as tl

from .activations import activate


@triton.jit
def _load(pointers, mask):
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def _load_features(h, h_reverse, at, mask):
    total = _load(h + at, mask)
    if h_reverse is not None:
        total += _load(h_reverse + at, mask)
    return total


@triton.jit(do_not_specialize=["tokens"])
def norm_gate_forward(
    h, h_reverse, projected, bias, norm_weight, norm_bias, y, moments, tokens, eps,
    W: tl.constexpr, ROW: tl.constexpr, ACT: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    mask = (token < tokens) & (column < W)
    features = _load_features(h, h_reverse, token * W + column, mask)
    gate = _load(projected + token * ROW + (ROW - W) + column, mask) + _load(bias + (ROW - W) + column, column < W)
    weight, shift = _load(norm_weight + column, column < W), _load(norm_bias + column, column < W)

    mean = tl.sum(features, 1)[:, None] / W
    centred = tl.where(column < W, features - mean, 0.0)
    inverse_std = tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / W + eps)
    opened, _ = activate(gate, ACT)
    tl.store(y + token * W + column, (centred * inverse_std * weight + shift) * opened, mask)
    tl.store(moments + token * 2, mean, token < tokens)
    tl.store(moments + token * 2 + 1, inverse_std, token < tokens)


@triton.jit
def _add_pairs(a, b, c, d):
    return a + c, b + d


@triton.jit(do_not_specialize=["tokens"])
def norm_gate_backward(
    h, h_reverse, projected, bias, norm_weight, norm_bias, moments, dy, dh, d_projected, sums, tokens,
    W: tl.constexpr, ROW: tl.constexpr, ACT: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Each program takes many tokens and writes one row [d gate bias | d norm weight | d norm bias] of `sums`."""
    column = tl.arange(0, BLOCK)[None, :]
    gate_bias = _load(bias + (ROW - W) + column, column < W)
    weight, shift = _load(norm_weight + column, column < W), _load(norm_bias + column, column < W)
    gate_sum = tl.zeros((TOKENS, BLOCK), tl.float32)
    weight_sum, shift_sum = gate_sum, gate_sum

    for block in tl.range(tl.program_id(0), tl.cdiv(tokens, TOKENS), tl.num_programs(0), num_stages=STAGES):
        token = block * TOKENS + tl.arange(0, TOKENS).to(tl.int64)[:, None]
        mask = (token < tokens) & (column < W)
        at, gate_at = token * W + column, token * ROW + (ROW - W) + column
        mean, inverse_std = _load(moments + token * 2, token < tokens), _load(moments + token * 2 + 1, token < tokens)
        normal = (_load_features(h, h_reverse, at, mask) - mean) * inverse_std
        opened, slope = activate(_load(projected + gate_at, mask) + gate_bias, ACT)
        dy_t = _load(dy + at, mask)

        d_gate = dy_t * (normal * weight + shift) * slope
        tl.store(d_projected + gate_at, d_gate, mask)
        d_normed = dy_t * opened
        gate_sum += d_gate
        weight_sum += d_normed * normal
        shift_sum += d_normed
        d_normal = d_normed * weight
        total, aligned = tl.reduce((d_normal, d_normal * normal), 1, _add_pairs, keep_dims=True)
        tl.store(dh + at, (d_normal - total / W - normal * (aligned / W)) * inverse_std, mask)

    sums += tl.program_id(0) * 3 * W + column
    tl.store(sums, tl.sum(gate_sum, 0)[None, :], column < W)
    tl.store(sums + W, tl.sum(weight_sum, 0)[None, :], column < W)
    tl.store(sums + 2 * W, tl.sum(shift_sum, 0)[None, :], column < W)
