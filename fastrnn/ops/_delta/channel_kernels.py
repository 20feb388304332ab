"""As gradient_kernels.py, for a gate for each channel. A gate's gradient is summed as in GLA's `chunk_gradients`."""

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
    either,
    find_chunk,
    finished,
    gate_sums,
    is_mild,
    load,
    mask,
    product,
    rounded,
    store_transposed,
    tile,
)
from .._runtime.triton_math import reciprocal
from .tiles import RUN_TIME, add_pairs, key_tile, load_values, split, token_factors


@triton.jit(do_not_specialize=RUN_TIME)
def gradients_by_channel(
    q, k, g, beta, masks, decays, do, dv, residuals, states, d_states, dq, dk, dg, d_beta, scale, offsets, N, T, H,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BK: tl.constexpr, BV: tl.constexpr,
    C: tl.constexpr, GROUP: tl.constexpr, NORMALIZE: tl.constexpr, PRECISION: tl.constexpr, FOR_MILD: tl.constexpr,
):  # fmt: skip
    """For BK channels of one chunk. Tiles are [BK, C], to be left operands. `d_beta` has a term for each block.

    Mild and strong gates have a launch each, since in one kernel the second's spills slow the first by a third.
    """
    BLOCKS: tl.constexpr = (K + BK - 1) // BK
    block, slot = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    chunk = find_chunk(slot, offsets, N, T, H, 0, 0, C)
    row, stride, left = chunk
    if left <= 0:
        return
    first, slot = block * BK, slot.to(tl.int64)
    i, j, channel = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], first + tl.arange(0, BK)
    whole = tl.load(decays + slot * KP + channel)
    if is_mild(tl.log(whole + 1e-37), (tl.minimum(left, C) - 1) * (MILD / (C - 1)), PRECISION) != FOR_MILD:
        return
    values = do, dv, residuals + slot * (C * VP), chunk
    states, d_states = states + slot * (KP * VP), d_states + slot * (KP * VP)
    of_query, of_key, strength = token_factors(q, k, beta, chunk, scale, K, BK, C, GROUP, NORMALIZE)

    d_pairs, d_query = (tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)), tl.zeros((BK, C), tl.float32)
    d_key, d_writer, passing = d_query, d_query, tl.zeros((BK,), tl.float32)
    for column in range(0, V, BV):
        grad, d_value, residual = load_values(values, column, V, VP, BV, C, PRECISION)
        cell = channel[:, None] * VP + column + tl.arange(0, BV)[None, :]
        state, d_state = tl.load(states + cell), tl.load(d_states + cell)
        d_query, d_key = product(state, grad.T, d_query, PRECISION), product(state, d_value.T, d_key, PRECISION)
        d_writer = product(d_state, residual.T, d_writer, PRECISION)
        d_pairs = add_pairs(d_pairs, grad, d_value, residual, PRECISION)
        passing += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
    d_scores = rounded(tl.where(j <= i, d_pairs[0] * of_query[:, None], 0.0), PRECISION)
    d_overlaps = rounded(tl.where(j < i, -d_pairs[1] * of_key[:, None], 0.0), PRECISION)

    place, own = key_tile(chunk, first, K, BK, C, GROUP), tile(row, stride, left, first, K, BK, C)
    inputs = q, k, g, place, (of_key * strength)[None, :]
    incoming = d_query * of_query[None, :], -d_key * of_key[None, :], d_writer, (passing * whole)[:, None]
    results = dq, dk, dg, own
    if FOR_MILD:
        root = tl.sqrt(whole)[:, None]
        d_strength = _mild_gradients(inputs, incoming, d_scores, d_overlaps, results, masks, root, C, PRECISION)
    else:
        d_strength = _strong_gradients(inputs, incoming, d_scores, d_overlaps, results, masks, C, PRECISION)
    if d_beta is not None:
        token = tl.arange(0, C)
        tl.store(d_beta + (row + token * stride) * BLOCKS + block, d_strength * of_key, token < left)


@triton.jit
def _mild_gradients(
    inputs, incoming, d_scores, d_overlaps, results, masks, root, C: tl.constexpr, PRECISION: tl.constexpr
):
    """Returns the gradient of the writers' factors. The order of the work spares registers."""
    q, k, g, place, of_writer = inputs
    dq, dk, dg, own = results
    query, key = load(q, place), load(k, place)
    up = tl.exp2(gate_sums(mask(masks, CENTRED, C), load(g, own).T, True))
    query, reader = rounded(query.T * up, PRECISION), rounded(key.T * up, PRECISION)
    writer = rounded(key.T * reciprocal(up) * of_writer, PRECISION)
    d_query = product(writer, d_scores.T, incoming[0] * root, PRECISION)
    store_transposed(dq, own, d_query * up)
    change = finished(d_query * query)
    d_key = product(writer, d_overlaps.T, incoming[1] * root, PRECISION)
    change = finished(change + d_key * reader)
    d_key = finished(d_key * up)
    d_writer = incoming[2] * root
    passed = incoming[3] + tl.sum(d_writer * writer, 1)[:, None]
    d_writer = product(reader, d_overlaps, product(query, d_scores, d_writer, PRECISION), PRECISION)
    high, low = split(change - d_writer * writer, PRECISION)
    down = reciprocal(finished(up))
    d_writer *= down
    d_strength = tl.sum(d_writer * (reader * down), 0)
    store_transposed(dk, own, d_key + d_writer * of_writer)
    through = rounded(mask(masks, THROUGH, C), PRECISION)
    store_transposed(dg, own, product(high, through, product(low, through, None, PRECISION), PRECISION) + passed)
    return d_strength


@triton.jit
def _strong_gradients(inputs, incoming, d_scores, d_overlaps, results, masks, C: tl.constexpr, PRECISION: tl.constexpr):
    """As `_mild_gradients`. Each term goes to just the gates in its exponent."""
    q, k, g, place, of_writer = inputs
    dq, dk, dg, own = results
    i, j, gates = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :], clamped(load(g, own)).T
    query, key = load(q, place).T, load(k, place).T
    through, after = mask(masks, THROUGH, C), mask(masks, AFTER, C)
    decay = tl.exp2(gate_sums(through, gates, True))
    d_query, d_key = incoming[0] * decay, incoming[1] * decay
    d_gate = product(rounded(d_query * query + d_key * key, PRECISION), rounded(through, PRECISION), None, PRECISION)
    d_writer = incoming[2] * tl.exp2(gate_sums(after, gates, True))
    d_gate = product(rounded(d_writer * key * of_writer, PRECISION), rounded(after, PRECISION), d_gate, PRECISION)
    alone = tl.sum(tl.where(i == j, d_scores, 0.0).to(tl.float32), 1)[None, :]
    d_query += alone * of_writer * key
    d_writer += alone * query
    found = _add_pairs(q, k, place, of_writer, gates, masks, d_scores, d_query, d_writer, d_gate, C, PRECISION)
    store_transposed(dq, own, found[0])
    found = _add_pairs(k, k, place, of_writer, gates, masks, d_overlaps, d_key, found[1], found[2], C, PRECISION)
    store_transposed(dk, own, found[0] + found[1] * of_writer)
    store_transposed(dg, own, found[2] + incoming[3])
    return tl.sum(found[1] * load(k, place).T, 0)


@triton.jit
def _add_pairs(
    reader, k, place, of_writer, gates, masks, d_pairs, d_reader, d_writer, d_gate,
    C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Those of two different tokens. Scores and overlaps take turns, since together they would need more registers."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    mirrored = tl.where(i > j, d_pairs, d_pairs.T)
    for level in tl.range(count_halvings(C), num_stages=2):
        # Tokens after a border read and those before it write, so one operand holds both.
        reads, spans = (j >> level & 1) != 0, mask(masks, HALVINGS + level, C)
        decay = tl.exp2(gate_sums(spans, gates, True))
        both = either(reader, k, place, (i >> level & 1) != 0).T * decay
        both = rounded(tl.where(reads, both, both * of_writer), PRECISION)
        d_both = product(both, tl.where(across_border(i, j, 1 << level), mirrored, 0.0), None, PRECISION)
        d_reader = tl.where(reads, d_reader + d_both * decay, d_reader)
        d_writer = tl.where(reads, d_writer, d_writer + d_both * decay)
        d_gate = product(rounded(d_both * both, PRECISION), rounded(spans, PRECISION), d_gate, PRECISION)
    return d_reader, d_writer, d_gate
