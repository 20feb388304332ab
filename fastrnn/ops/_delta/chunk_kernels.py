"""The gated delta rule in chunks of C tokens, on tensor cores.

It is GLA with the keys beta·k, and for values the residuals: what the state lacks of v when k reads it. With b_i the
sum of a chunk's gates through token i, b their total, and S the state before the chunk:

    queries_i = scale·q_i·exp(b_i)      writers_j = beta_j·k_j·exp(b - b_j)      decay = exp(b)
    scores_ij = scale·Σ q_i·beta_j·k_j·exp(b_i - b_j) for j <= i;  overlaps_ij likewise with k_i, for j < i
    inverse = (I + overlaps)⁻¹          erasers = -inverse·(k_i·exp(b_i))

    residuals = inverse·v + erasers·S   o = queries·S + scores·residuals         S' = decay·S + writersᵀ·residuals

`prepare` makes the first three lines for all chunks at once, and carry_kernels.py takes the last through time. Gates
for each channel are split between the factors of a product as in GLA's chunk_kernels.py.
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
    gate_sums,
    is_mild,
    load,
    mask,
    product,
    rounded,
    tile,
)
from .._runtime.triton_math import exp
from .tiles import RUN_TIME, add_pairs, decays_by_head, invert, key_tile, slot_layout, split, token_factors


@triton.jit(do_not_specialize=RUN_TIME)
def prepare(
    q, k, g, beta, masks, prepared, decays, scale, offsets, N, T, H,
    K: tl.constexpr, KP: tl.constexpr, BK: tl.constexpr, C: tl.constexpr, GROUP: tl.constexpr,
    NORMALIZE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Fills a slot of `prepared` and of `decays`, padded with 0. There are `masks` if each channel has a gate."""
    chunk = find_chunk(tl.program_id(0), offsets, N, T, H, 0, 0, C)
    if chunk[2] <= 0:
        return
    AT: tl.constexpr = slot_layout(C, KP)
    slot = tl.program_id(0).to(tl.int64)
    prepared += slot * AT[5]
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    of_query, of_key, strength = token_factors(q, k, beta, chunk, scale, K, BK, C, GROUP, NORMALIZE)
    factors = of_query[:, None], (of_key * strength)[:, None], of_key[:, None]
    pairs = tl.zeros((C, C), tl.float32), tl.zeros((C, C), tl.float32)
    mildest = 0.0
    if masks is None:
        through, after, between, mildest = decays_by_head(g, chunk, C)
        tl.store(decays + slot * KP + tl.arange(0, KP), mildest)
    for first in tl.range(0, KP, BK, disable_licm=True):
        place, channel = key_tile(chunk, first, K, BK, C, GROUP), first + tl.arange(0, BK)
        query, key, at = load(q, place), load(k, place), prepared + (i * KP + channel[None, :])
        if masks is None:
            _store_operands(at, query, key, factors, through[:, None], after[:, None], C * KP, PRECISION)
            key = rounded(key, PRECISION)
            pairs = add_pairs(pairs, rounded(query, PRECISION), key, key, PRECISION)
        else:
            gates = clamped(load(g, tile(chunk[0], chunk[1], chunk[2], first, K, BK, C)))
            total = tl.sum(gates.to(tl.float32), 0)
            tl.store(decays + slot * KP + channel, exp(total))
            mildest = tl.maximum(mildest, tl.max(tl.where(channel < K, exp(total), 0.0)))
            pairs = _add_by_channel(pairs, at, query, key, gates, total, masks, factors, C, KP, PRECISION)
    of_writer = between * (of_key * strength)[None, :] if masks is None else (of_key * strength)[None, :]
    scores = tl.where(j <= i, pairs[0] * of_query[:, None] * of_writer, 0.0)
    tl.store(prepared + (AT[3] + i * C + j), rounded(scores, PRECISION))
    overlaps = tl.where(j < i, pairs[1] * of_key[:, None] * of_writer, 0.0)
    high, low = split(invert(overlaps, mildest, C, PRECISION), PRECISION)
    tl.store(prepared + (AT[4] + i * C + j), high)

    tl.debug_barrier()
    for first in range(0, KP, BK):
        at = prepared + (AT[2] + i * KP + first + tl.arange(0, BK)[None, :])
        keys = tl.load(at)
        erasers = product(high, keys, None if PRECISION == "tf32x3" else product(low, keys, None, PRECISION), PRECISION)
        tl.store(at, rounded(-erasers, PRECISION))


@triton.jit
def _store_operands(at, query, key, factors, through, after, APART: tl.constexpr, PRECISION: tl.constexpr):
    """The decayed keys wait in the place of the erasers."""
    tl.store(at, rounded(query * (through * factors[0]), PRECISION))
    tl.store(at + APART, rounded(key * (after * factors[1]), PRECISION))
    tl.store(at + 2 * APART, rounded(key * (through * factors[2]), PRECISION))


@triton.jit
def _add_by_channel(
    pairs, at, query, key, gates, total, masks, factors, C: tl.constexpr, KP: tl.constexpr, PRECISION: tl.constexpr
):
    if is_mild(total, MILD, PRECISION):
        centred, root = gate_sums(mask(masks, CENTRED, C), gates, False), tl.exp(total * 0.5)[None, :]
        up, down = tl.exp2(centred), tl.exp2(-centred)
        _store_operands(at, query, key, factors, up * root, down * root, C * KP, PRECISION)
        readers = rounded(query * up, PRECISION), rounded(key * up, PRECISION)
        pairs = add_pairs(pairs, readers[0], readers[1], rounded(key * down, PRECISION), PRECISION)
    else:
        through = tl.exp2(gate_sums(mask(masks, THROUGH, C), gates, False))
        after = tl.exp2(gate_sums(mask(masks, AFTER, C), gates, False))
        _store_operands(at, query, key, factors, through, after, C * KP, PRECISION)
        i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
        scores, overlaps = pairs
        scores += tl.where(i == j, tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)[:, None], 0.0)
        for level in range(count_halvings(C)):
            decay, crosses = (
                tl.exp2(gate_sums(mask(masks, HALVINGS + level, C), gates, False)),
                across_border(i, j, 1 << level),
            )
            keys = rounded(key * decay, PRECISION)
            scores += tl.where(crosses, product(rounded(query * decay, PRECISION), keys.T, None, PRECISION), 0.0)
            overlaps += tl.where(crosses, product(keys, keys.T, None, PRECISION), 0.0)
        pairs = scores, overlaps
    return pairs
