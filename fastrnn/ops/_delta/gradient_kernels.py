"""The backward of `prepare` in chunk_kernels.py, which gives the notation.

With the residuals and dv at hand it needs no inverse. The state is read by q, with the gradient do, and by k, with the
gradient -dv; it is written by beta·k. Here dq and dk are those of one value head, with the norms held constant.
"""

import triton
import triton.language as tl

from .._gla.chunk_tiles import (
    AFTER,
    CENTRED,
    HALVINGS,
    MILD,
    THROUGH,
    across_border,
    clamped,
    count_halvings,
    find_chunk,
    finished,
    gate_sums,
    is_mild,
    load,
    mask,
    product,
    rounded,
    store,
    tile,
)
from .tiles import RUN_TIME, add_pairs, decays_by_head, key_tile, split, token_factors


@triton.jit(do_not_specialize=RUN_TIME)
def gradients_by_head(
    q, k, g, beta, do, dv, residuals, states, d_states, dq, dk, dg, d_beta, scale, offsets, N, T, H,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, GROUP: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each term goes to just the gates in its exponent, so nothing cancels."""
    chunk = find_chunk(tl.program_id(0), offsets, N, T, H, 0, 0, C)
    row, stride, left = chunk
    if left <= 0:
        return
    slot = tl.program_id(0).to(tl.int64)
    values = do, dv, residuals + slot * (C * VP), chunk
    states, d_states = states + slot * (KP * VP), d_states + slot * (KP * VP)
    i, j, token = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], tl.arange(0, C)
    of_query, of_key, strength = token_factors(q, k, beta, chunk, scale, K, BK, C, GROUP, NORMALIZE)
    through, after, between, whole = decays_by_head(g, chunk, C)
    d_scores, d_overlaps = _of_pairs(values, of_query, of_key, V, VP, BV, C, PRECISION)
    d_scores *= between * of_key[None, :]
    d_overlaps *= between * of_key[None, :]

    pairs = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for first in range(0, K, BK):
        place = key_tile(chunk, first, K, BK, C, GROUP)
        key = rounded(load(k, place), PRECISION)
        pairs = add_pairs(pairs, rounded(load(q, place), PRECISION), key, key, PRECISION)
    terms = d_scores * pairs[0] + d_overlaps * pairs[1]
    d_strength = tl.sum(terms, 0)
    earlier = rounded((i < j).to(tl.float32), PRECISION)
    spanning = product(rounded(terms * strength[None, :], PRECISION), earlier, None, PRECISION)
    d_gate = tl.sum(tl.where(j <= i, spanning, 0.0), 0)
    d_scores, d_overlaps = rounded(d_scores * strength[None, :], PRECISION), d_overlaps * strength[None, :]
    d_overlaps = rounded(d_overlaps + d_overlaps.T, PRECISION)

    read, written, passing = tl.zeros((C,), tl.float32), tl.zeros((C,), tl.float32), tl.zeros((BK,), tl.float32)
    for first in range(0, K, BK):
        d_query, d_key, d_writer, passed = _of_states(values, states, d_states, first, V, VP, BK, BV, C, PRECISION)
        place, own = key_tile(chunk, first, K, BK, C, GROUP), tile(row, stride, left, first, K, BK, C)
        query, key = rounded(load(q, place), PRECISION), rounded(load(k, place), PRECISION)
        d_query *= (through * of_query)[:, None]
        d_key *= -(through * of_key)[:, None]
        d_writer *= (after * of_key)[:, None]
        read += tl.sum(d_query * query + d_key * key, 1)
        written += tl.sum(d_writer * key, 1)
        passing += passed
        d_key = product(d_overlaps, key, d_key + d_writer * strength[:, None], PRECISION)
        store(dq, own, product(d_scores, key, d_query, PRECISION).to(dq.dtype.element_ty))
        store(dk, own, product(d_scores.T, query, d_key, PRECISION).to(dk.dtype.element_ty))
    if dg is not None:
        d_gate += tl.sum(tl.where(j >= i, read[None, :], (written * strength)[None, :]), 1) + tl.sum(passing) * whole
        tl.store(dg + row + token * stride, d_gate, token < left)
    if d_beta is not None:
        tl.store(d_beta + row + token * stride, d_strength + written, token < left)


@triton.jit(do_not_specialize=RUN_TIME)
def gradients_by_channel(
    q, k, g, beta, masks, decays, do, dv, residuals, states, d_states, dq, dk, dg, d_beta, scale, offsets, N, T, H,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, GROUP: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A gate's gradient is summed as in GLA's `chunk_gradients`."""
    chunk = find_chunk(tl.program_id(0), offsets, N, T, H, 0, 0, C)
    row, stride, left = chunk
    if left <= 0:
        return
    slot = tl.program_id(0).to(tl.int64)
    values = do, dv, residuals + slot * (C * VP), chunk
    states, d_states = states + slot * (KP * VP), d_states + slot * (KP * VP)
    of_query, of_key, strength = token_factors(q, k, beta, chunk, scale, K, BK, C, GROUP, NORMALIZE)
    d_scores, d_overlaps = _of_pairs(values, of_query, of_key, V, VP, BV, C, PRECISION)
    d_pairs, of_writer = (rounded(d_scores, PRECISION), rounded(d_overlaps, PRECISION)), (of_key * strength)[:, None]
    d_strength = tl.zeros((C,), tl.float32)
    for first in tl.range(0, K, BK, disable_licm=True):  # Hoisted masks and addresses would spill.
        d_query, d_key, d_writer, passed = _of_states(values, states, d_states, first, V, VP, BK, BV, C, PRECISION)
        place, own = key_tile(chunk, first, K, BK, C, GROUP), tile(row, stride, left, first, K, BK, C)
        whole = tl.load(decays + slot * KP + first + tl.arange(0, BK))
        inputs = load(q, place), load(k, place), of_writer, load(g, own)
        incoming = d_query * of_query[:, None], -d_key * of_key[:, None], d_writer
        if is_mild(tl.log(whole + 1e-37), (tl.minimum(left, C) - 1) * (MILD / (C - 1)), PRECISION):
            found = _mild_gradients(inputs, incoming, d_pairs, masks, tl.sqrt(whole)[None, :], C, PRECISION)
        else:
            found = _strong_gradients(inputs, incoming, d_pairs, masks, C, PRECISION)
        d_strength += tl.sum(found[2] * inputs[1].to(tl.float32), 1)
        store(dq, own, found[0].to(dq.dtype.element_ty))
        store(dk, own, (found[1] + found[2] * of_writer).to(dk.dtype.element_ty))
        store(dg, own, (found[3] + (passed * whole)[None, :]).to(dg.dtype.element_ty))
    if d_beta is not None:
        tl.store(d_beta + row + tl.arange(0, C) * stride, d_strength * of_key, tl.arange(0, C) < left)


@triton.jit
def _load_values(
    values, first, V: tl.constexpr, VP: tl.constexpr, BV: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr
):
    do, dv, residuals, chunk = values
    place = tile(chunk[0], chunk[1], chunk[2], first, V, BV, C)
    residual = tl.load(residuals + (tl.arange(0, C)[:, None] * VP + first + tl.arange(0, BV)[None, :]))
    return rounded(load(do, place), PRECISION), rounded(load(dv, place), PRECISION), residual


@triton.jit
def _of_pairs(
    values, of_query, of_key, V: tl.constexpr, VP: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    """The gradients of the scores and overlaps, times their readers' factors."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    pairs = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    for first in range(0, V, BV):
        do, dv, residual = _load_values(values, first, V, VP, BV, C, PRECISION)
        pairs = add_pairs(pairs, do, dv, residual, PRECISION)
    return tl.where(j <= i, pairs[0] * of_query[:, None], 0.0), tl.where(j < i, -pairs[1] * of_key[:, None], 0.0)


@triton.jit
def _of_states(
    values, states, d_states, first, V: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """For BK channels: do·Sᵀ, dv·Sᵀ, residuals·dS'ᵀ, and the gradient of the chunk's decay."""
    d_query, d_key, d_writer = (
        tl.zeros((C, BK), tl.float32),
        tl.zeros((C, BK), tl.float32),
        tl.zeros((C, BK), tl.float32),
    )
    passed = tl.zeros((BK,), tl.float32)
    for column in range(0, V, BV):
        do, dv, residual = _load_values(values, column, V, VP, BV, C, PRECISION)
        cell = (first + tl.arange(0, BK)[:, None]) * VP + column + tl.arange(0, BV)[None, :]
        state, d_state = tl.load(states + cell), tl.load(d_states + cell)
        d_query, d_key = product(do, state.T, d_query, PRECISION), product(dv, state.T, d_key, PRECISION)
        d_writer = finished(product(residual, d_state.T, d_writer, PRECISION))
        passed += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    return d_query, d_key, d_writer, passed


@triton.jit
def _mild_gradients(inputs, incoming, d_pairs, masks, root, C: tl.constexpr, PRECISION: tl.constexpr):
    """The gradients of q, of k as it reads, of beta·k, and of the gates."""
    query, key, of_writer, gates = inputs
    centred = gate_sums(mask(masks, CENTRED, C), gates, False)
    up, down = tl.exp2(centred), tl.exp2(-centred)
    writer = rounded(key * (down * of_writer), PRECISION)
    query, key = rounded(query * up, PRECISION), rounded(key * up, PRECISION)
    d_writer = incoming[2] * root
    written = tl.sum(d_writer * writer, 0)[None, :]
    d_query = product(d_pairs[0], writer, incoming[0] * root, PRECISION)
    d_key = product(d_pairs[1], writer, incoming[1] * root, PRECISION)
    d_writer = product(d_pairs[1].T, key, product(d_pairs[0].T, query, d_writer, PRECISION), PRECISION)
    high, low = split(d_query * query + d_key * key - d_writer * writer, PRECISION)
    later = rounded(mask(masks, THROUGH, C), PRECISION).T
    d_gate = product(later, high, product(later, low, None, PRECISION), PRECISION) + written
    return d_query * up, d_key * up, d_writer * down, d_gate


@triton.jit
def _strong_gradients(inputs, incoming, d_pairs, masks, C: tl.constexpr, PRECISION: tl.constexpr):
    """As `_mild_gradients`. Each term goes to just the gates in its exponent."""
    query, key, of_writer, gates = inputs
    i, j, gates = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], clamped(gates)
    through, after = mask(masks, THROUGH, C), mask(masks, AFTER, C)
    decay = tl.exp2(gate_sums(through, gates, False))
    d_query, d_key, d_writer = (
        incoming[0] * decay,
        incoming[1] * decay,
        incoming[2] * tl.exp2(gate_sums(after, gates, False)),
    )
    d_gate = product(rounded(through, PRECISION).T, rounded(d_query * query + d_key * key, PRECISION), None, PRECISION)
    d_gate = product(rounded(after, PRECISION).T, rounded(d_writer * key * of_writer, PRECISION), d_gate, PRECISION)
    own = tl.sum(tl.where(i == j, d_pairs[0], 0.0).to(tl.float32), 1)[:, None]
    d_query += own * of_writer * key
    d_writer += own * query
    for level in tl.range(count_halvings(C), disable_licm=True):
        # Tokens after a border read and those before it write, so one operand holds the keys of both.
        reads, spans, crosses = (i >> level & 1) != 0, mask(masks, HALVINGS + level, C), across_border(i, j, 1 << level)
        decay = tl.exp2(gate_sums(spans, gates, False))
        queries, keys = (
            rounded(query * decay, PRECISION),
            rounded(key * decay * tl.where(reads, 1.0, of_writer), PRECISION),
        )
        d_scores, d_overlaps = tl.where(crosses, d_pairs[0], 0.0), tl.where(crosses, d_pairs[1], 0.0)
        d_queries = product(d_scores, keys, None, PRECISION)
        d_keys = product(d_overlaps, keys, product(d_scores.T, queries, None, PRECISION), PRECISION)
        d_keys = product(d_overlaps.T, keys, d_keys, PRECISION)
        d_query += d_queries * decay
        d_key += tl.where(reads, d_keys * decay, 0.0)
        d_writer += tl.where(reads, 0.0, d_keys * decay)
        terms = rounded(d_queries * queries + d_keys * keys, PRECISION)
        d_gate = finished(product(rounded(spans, PRECISION).T, terms, d_gate, PRECISION))
    return d_query, d_key, d_writer, d_gate
