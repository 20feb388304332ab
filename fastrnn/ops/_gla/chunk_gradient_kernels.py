"""The backward of `prepare` in chunk_kernels.py, which gives the notation."""

import triton
import triton.language as tl

from .chunk_tiles import (
    AFTER,
    CENTRED,
    HALVINGS,
    MILD,
    RUN_TIME,
    THROUGH,
    across_border,
    clamped,
    count_halvings,
    either,
    find_chunk,
    finished,
    gate_sums,
    is_mild,
    load,
    load_gates,
    mask,
    product,
    rounded,
    store_transposed,
    tile,
)


@triton.jit(do_not_specialize=RUN_TIME)
def chunk_gradients(
    q, k, v, g, do, masks, decays, states, d_states, dq, dk, dg, scale, offsets, N, T, H, head_first, reverse,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """dq, dk and dg for BK channels of one chunk. Tiles are [BK, C], to be left operands.

    A gate's gradient sums over the pairs of a write before it and a read from it on. Those that pass over the whole
    chunk come from the two states, so no sum is longer than a chunk and nothing drifts with T.
    """
    BLOCKS: tl.constexpr = (K + BK - 1) // BK
    first = tl.program_id(0) % BLOCKS * BK
    row, stride, left = find_chunk(tl.program_id(0) // BLOCKS, offsets, N, T, H, head_first, reverse, C)
    if left <= 0:
        return
    slot = (tl.program_id(0) // BLOCKS).to(tl.int64)
    i, j, channel = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], first + tl.arange(0, BK)
    place = tile(row, stride, left, first, K, BK, C)
    # Only mild gates use these. They are asked for now so that they arrive during the products.
    inputs = load_gates(g, place), load(q, place), load(k, place)
    whole = tl.load(decays + slot * KP + channel)

    d_query, d_key = tl.zeros((BK, C), tl.float32), tl.zeros((BK, C), tl.float32)
    d_scores, passing = tl.zeros((C, C), tl.float32), tl.zeros((BK,), tl.float32)
    for column in range(0, V, BV):
        values = tile(row, stride, left, column, V, BV, C)
        value, grad = rounded(load(v, values), PRECISION), rounded(load(do, values), PRECISION)
        cell = channel[:, None] * VP + column + tl.arange(0, BV)[None, :]
        state, d_state = tl.load(states + slot * (KP * VP) + cell), tl.load(d_states + slot * (KP * VP) + cell)
        d_scores = product(grad, value.T, d_scores, PRECISION)
        d_query = product(state, grad.T, d_query, PRECISION)
        d_key = finished(product(d_state, value.T, d_key, PRECISION))
        passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    d_scores = rounded(tl.where(j <= i, d_scores * scale, 0.0), PRECISION)
    incoming = d_query, d_key, d_scores, (passing * whole)[:, None]
    # The same decay over fewer tokens makes dg smaller, beside the terms that cancel in it.
    if is_mild(tl.log(whole + 1e-37), (tl.minimum(left, C) - 1) * (MILD / (C - 1)), PRECISION):
        _mild_gradients(inputs, dq, dk, dg, place, masks, incoming, scale, tl.sqrt(whole)[:, None], C, PRECISION)
    else:
        _strong_gradients(q, k, g, dq, dk, dg, place, masks, incoming, scale, C, PRECISION)


@triton.jit
def _mild_gradients(inputs, dq, dk, dg, place, masks, incoming, scale, root, C: tl.constexpr, PRECISION: tl.constexpr):
    d_query, d_key, d_scores, passed = incoming
    gates, query, key = inputs[0].T, inputs[1].T, inputs[2].T
    centred = gate_sums(mask(masks, CENTRED, C), gates, True)
    up, down = tl.exp2(centred), tl.exp2(-centred)
    reader, writer = rounded(query * up, PRECISION), rounded(key * down, PRECISION)
    d_key *= root
    passed += tl.sum(d_key * writer, 1)[:, None]
    d_key = product(reader, d_scores, d_key, PRECISION)
    d_query = product(writer, d_scores.T, d_query * (root * scale), PRECISION)
    store_transposed(dk, place, d_key * down)
    store_transposed(dq, place, d_query * up)
    if dg is not None:
        # Pairs wholly after a gate cancel in this sum. They do so to fp32's precision, because both sides use the same
        # rounded operands, and the terms are summed in two parts.
        change = d_query * reader - d_key * writer
        high, through = rounded(change, PRECISION), rounded(mask(masks, THROUGH, C), PRECISION)
        d_gate = product(rounded(change - high, PRECISION), through, None, PRECISION)
        store_transposed(dg, place, product(high, through, d_gate, PRECISION) + passed)


@triton.jit
def _strong_gradients(q, k, g, dq, dk, dg, place, masks, incoming, scale, C: tl.constexpr, PRECISION: tl.constexpr):
    """Each term goes to just the gates in its exponent. Nothing cancels, so tiny gradients keep their digits."""
    d_query, d_key, d_scores, passed = incoming
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    own = tl.sum(tl.where(i == j, d_scores, 0.0).to(tl.float32), 1)[None, :]
    mirrored = tl.where(i >= j, d_scores, d_scores.T)
    gates, query, key = clamped(load_gates(g, place)).T, load(q, place).T, load(k, place).T
    through, after = mask(masks, THROUGH, C), mask(masks, AFTER, C)
    d_query *= tl.exp2(gate_sums(through, gates, True)) * scale
    read = rounded(d_query * query, PRECISION)
    d_key *= tl.exp2(gate_sums(after, gates, True))
    written = rounded(d_key * key, PRECISION)
    d_query += own * key
    d_key += own * query
    d_gate = product(read, rounded(through, PRECISION), None, PRECISION)
    d_gate = product(written, rounded(after, PRECISION), d_gate, PRECISION) + passed
    for level in tl.range(count_halvings(C), num_stages=2):
        reads, spans = (j >> level & 1) != 0, mask(masks, HALVINGS + level, C)
        decay = tl.exp2(gate_sums(spans, gates, True))
        both = rounded(either(q, k, place, (i >> level & 1) != 0).T * decay, PRECISION)
        pairs = tl.where(across_border(i, j, 1 << level), mirrored, 0.0)
        d_both = product(both, pairs, None, PRECISION)
        d_query = tl.where(reads, d_query + d_both * decay, d_query)
        d_key = tl.where(reads, d_key, d_key + d_both * decay)
        d_gate = product(rounded(d_both * both, PRECISION), rounded(spans, PRECISION), d_gate, PRECISION)
    store_transposed(dq, place, d_query)
    store_transposed(dk, place, d_key)
    if dg is not None:
        store_transposed(dg, place, d_gate)
