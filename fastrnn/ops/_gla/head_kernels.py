"""`prepare` and its backward for one gate for each head, in the notation of chunk_kernels.py.

The decay between two tokens is then one number, which multiplies their score. So gates of any strength take one path.
"""

import triton
import triton.language as tl

from .._runtime.triton_math import exp
from .chunk_tiles import RUN_TIME, clamped, find_chunk, finished, load, product, rounded, store, tile


@triton.jit(do_not_specialize=RUN_TIME)
def prepare_by_head(
    q, k, g, prepared, decays, scale, offsets, N, T, H, head_first, reverse,
    K: tl.constexpr, KP: tl.constexpr, BK: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, stride, left = find_chunk(tl.program_id(0), offsets, N, T, H, head_first, reverse, C)
    if left <= 0:
        return
    slot = tl.program_id(0).to(tl.int64)
    prepared += slot * (C * (2 * KP + C))
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    through, after, between, whole = head_decays(g, row, stride, left, C)
    tl.store(decays + slot * KP + tl.arange(0, KP), whole)
    scores = tl.zeros((C, C), tl.float32)
    for first in range(0, KP, BK):
        place, at = tile(row, stride, left, first, K, BK, C), prepared + (i * KP + first + tl.arange(0, BK)[None, :])
        query, key = load(q, place), load(k, place)
        tl.store(at, rounded(query * (through * scale)[:, None], PRECISION))
        tl.store(at + C * KP, rounded(key * after[:, None], PRECISION))
        scores = product(rounded(query, PRECISION), rounded(key, PRECISION).T, scores, PRECISION)
    tl.store(prepared + 2 * C * KP + (i * C + j), rounded(tl.where(j <= i, scores * scale * between, 0.0), PRECISION))


@triton.jit(do_not_specialize=RUN_TIME)
def gradients_by_head(
    q, k, v, g, do, prepared, states, d_states, dq, dk, dg, scale, offsets, N, T, H, head_first, reverse,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dq, dk and dg for one chunk. Each term goes to just the gates in its exponent, so nothing cancels."""
    row, stride, left = find_chunk(tl.program_id(0), offsets, N, T, H, head_first, reverse, C)
    if left <= 0:
        return
    slot = tl.program_id(0).to(tl.int64)
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    through, after, between, whole = head_decays(g, row, stride, left, C)
    d_scores = tl.zeros((C, C), tl.float32)
    for column in range(0, V, BV):
        values = tile(row, stride, left, column, V, BV, C)
        d_scores = product(
            rounded(load(do, values), PRECISION), rounded(load(v, values), PRECISION).T, d_scores, PRECISION
        )
    pairs = tl.where(j < i, d_scores * tl.load(prepared + slot * (C * (2 * KP + C)) + (2 * C * KP + i * C + j)), 0.0)
    d_gate = tl.sum(tl.where(j < i, tl.cumsum(pairs, 0, reverse=True), 0.0), 1)
    d_scores = rounded(tl.where(j <= i, d_scores * scale * between, 0.0), PRECISION)

    read, written, passing = tl.zeros((C,), tl.float32), tl.zeros((C,), tl.float32), tl.zeros((BK,), tl.float32)
    for first in range(0, K, BK):
        place, channel = tile(row, stride, left, first, K, BK, C), first + tl.arange(0, BK)
        query, key = rounded(load(q, place), PRECISION), rounded(load(k, place), PRECISION)
        d_query, d_key = tl.zeros((C, BK), tl.float32), tl.zeros((C, BK), tl.float32)
        for column in range(0, V, BV):
            values = tile(row, stride, left, column, V, BV, C)
            cell = slot * (KP * VP) + (channel[:, None] * VP + column + tl.arange(0, BV)[None, :])
            state, d_state = tl.load(states + cell), tl.load(d_states + cell)
            d_query = product(rounded(load(do, values), PRECISION), state.T, d_query, PRECISION)
            d_key = finished(product(rounded(load(v, values), PRECISION), d_state.T, d_key, PRECISION))
            passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        d_query *= (through * scale)[:, None]
        d_key *= after[:, None]
        read += tl.sum(d_query * query, 1)
        written += tl.sum(d_key * key, 1)
        store(dq, place, product(d_scores, key, d_query, PRECISION).to(dq.dtype.element_ty))
        store(dk, place, product(d_scores.T, query, d_key, PRECISION).to(dk.dtype.element_ty))
    d_gate += tl.sum(tl.where(j >= i, read[None, :], written[None, :]), 1) + tl.sum(passing) * whole
    tl.store(dg + row + tl.arange(0, C) * stride, d_gate, tl.arange(0, C) < left)


@triton.jit
def head_decays(g, row, stride, left, C: tl.constexpr):
    """Through each token, after it, from token j to a later token i, and over the chunk.

    The gates' whole 1024ths are summed apart from the rest. That is exact, so a difference of two sums loses nothing.
    """
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    gates = clamped(tl.load(g + row + tl.arange(0, C) * stride, tl.arange(0, C) < left, 0.0).to(tl.float32))
    whole = tl.ceil(gates * 1024) * (1 / 1024)
    high, low = tl.cumsum(whole, 0), tl.cumsum(gates - whole, 0)
    all_high, all_low = tl.sum(whole), tl.sum(gates - whole)
    between = tl.where(j <= i, (high[:, None] - high[None, :]) + (low[:, None] - low[None, :]), -float("inf"))
    return exp(high + low), exp((all_high - high) + (all_low - low)), tl.exp(between), exp(all_high + all_low)
