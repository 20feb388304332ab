"""GLA in chunks of C tokens, on tensor cores.

With b_i the sum of a chunk's gates through token i, b their total, and S the state before the chunk:

    queries_i = scale·q_i·exp(b_i)      keys_j = k_j·exp(b - b_j)      decay = exp(b)
    scores_ij = scale·Σ q_i·k_j·exp(b_i - b_j) for j <= i
    o = queries·S + scores·v            S' = decay·S + keysᵀ·v

`prepare` makes the first two lines for all chunks at once, `carry` takes the third through time, in either pass, and
`chunk_gradients` is the backward of `prepare`.

The scores are a matrix product once exp(b_i - b_j) is split at some point between the two factors. Under mild gates
one point, b/2, serves all pairs. Under strong ones a factor would overflow, so the chunk is halved again and again,
and each pair is split at the border that parts it. Then no exponent is positive, and none is a difference of sums.
"""

import triton
import triton.language as tl

from .._runtime.triton_math import exp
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
    find_chunk,
    find_sequence,
    find_tokens,
    gate_sums,
    is_mild,
    load,
    load_gates,
    mask,
    product,
    rounded,
    store,
    tile,
)


@triton.jit(do_not_specialize=RUN_TIME)
def prepare(
    q, k, g, masks, prepared, decays, scale, offsets, N, T, H, head_first, reverse,
    K: tl.constexpr, KP: tl.constexpr, BK: tl.constexpr, C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each slot of `prepared` gets queries [C, KP], keys [C, KP] and scores [C, C], in step order, padded with 0."""
    row, stride, left = find_chunk(tl.program_id(0), offsets, N, T, H, head_first, reverse, C)
    if left <= 0:
        return
    slot = tl.program_id(0).to(tl.int64)
    prepared += slot * (C * (2 * KP + C))
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    scores = tl.zeros((C, C), tl.float32)
    for first in range(0, KP, BK):
        place, channel = tile(row, stride, left, first, K, BK, C), first + tl.arange(0, BK)
        gates, query, key = clamped(load_gates(g, place)), load(q, place), load(k, place)
        total = tl.sum(gates.to(tl.float32), 0)
        tl.store(decays + slot * KP + channel, exp(total))
        at = prepared + (i * KP + channel[None, :])
        if is_mild(total, MILD, PRECISION):
            centred = gate_sums(mask(masks, CENTRED, C), gates, False)
            root = tl.exp(total * 0.5)[None, :]
            reader = query * tl.exp2(centred)
            tl.store(at, rounded(reader * (root * scale), PRECISION))
            writer = key * tl.exp2(-centred)
            tl.store(at + C * KP, rounded(writer * root, PRECISION))
            scores = product(rounded(reader, PRECISION), rounded(writer, PRECISION).T, scores, PRECISION)
        else:
            through = tl.exp2(gate_sums(mask(masks, THROUGH, C), gates, False))
            tl.store(at, rounded(query * through * scale, PRECISION))
            tl.store(at + C * KP, rounded(key * tl.exp2(gate_sums(mask(masks, AFTER, C), gates, False)), PRECISION))
            scores += tl.where(i == j, tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)[:, None], 0.0)
            for level in tl.range(count_halvings(C), num_stages=2):
                half = 1 << level
                # Tokens after a border read and those before it write, so one operand holds both.
                decay = tl.exp2(gate_sums(mask(masks, HALVINGS + level, C), gates, False))
                both = rounded(tl.where((i & half) != 0, query * decay, key * decay), PRECISION)
                scores += tl.where(across_border(i, j, half), product(both, both.T, None, PRECISION), 0.0)
    tl.store(prepared + 2 * C * KP + (i * C + j), rounded(tl.where(j <= i, scores * scale, 0.0), PRECISION))


@triton.jit(do_not_specialize=[*RUN_TIME, "segments", "summarise"])
def carry(
    prepared, decays, values, out, states, initial, final, summaries, segments, summarise,
    offsets, N, T, H, head_first, reverse,
    K: tl.constexpr, V: tl.constexpr, KP: tl.constexpr, VP: tl.constexpr, BV: tl.constexpr, C: tl.constexpr,
    PRECISION: tl.constexpr, V_FIRST: tl.constexpr, BACKWARD: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Takes BV columns of the state through one segment of a sequence. `states` gets it as each chunk meets it.

    BACKWARD swaps queries with keys and runs from the end: given do and the final state's gradient, that yields dv
    and the gradients of the states. With `summarise`, a segment starts from 0 and leaves only its state and its total
    decay in `summaries`, from which the next launch starts the later segments.

    The state is held as [BV, KP]. So it is the left operand, the only one that Hopper takes from registers.
    """
    BLOCKS: tl.constexpr = VP // BV
    first = tl.program_id(0) % BLOCKS * BV
    head, piece = tl.program_id(0) // BLOCKS % H, tl.program_id(0) // BLOCKS // H
    n, segment = piece // segments, piece % segments
    start, length, first_chunk = find_sequence(offsets, n, T, C)
    row, stride = find_tokens(start, length, head, T, H, head_first, reverse)
    chunks = tl.cdiv(length, C)
    begin = segment * tl.cdiv(chunks, segments)
    end = tl.minimum(begin + tl.cdiv(chunks, segments), chunks)

    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    column, channel = first + tl.arange(0, BV)[:, None], tl.arange(0, KP)[None, :]
    READERS: tl.constexpr = C * KP if BACKWARD else 0
    WRITERS: tl.constexpr = 0 if BACKWARD else C * KP
    SUMMARY: tl.constexpr = (VP + 1) * KP
    owner = n.to(tl.int64) * H + head
    summaries += owner * segments * SUMMARY
    S = tl.zeros((BV, KP), tl.float32)

    if summarise:
        if segment < segments - 1:
            total = tl.full((1, KP), 1, tl.float32)
            for step in tl.range(begin, end, num_stages=STAGES):
                chunk = chunks - 1 - step if BACKWARD else step
                slot = (first_chunk + chunk).to(tl.int64) * H + head
                place = tile(row + chunk.to(tl.int64) * C * stride, stride, length - chunk * C, first, V, BV, C)
                decay = tl.load(decays + slot * KP + channel)
                writers = tl.load(prepared + slot * (C * (2 * KP + C)) + (WRITERS + i * KP + channel))
                S = product(rounded(load(values, place), PRECISION).T, writers, S * decay, PRECISION)
                total *= decay
            tl.store(summaries + segment * SUMMARY + (column * KP + channel), S)
            tl.store(summaries + segment * SUMMARY + (VP * KP + channel), total, first == 0)
    else:
        cell, live = column * K + channel if V_FIRST else channel * V + column, (column < V) & (channel < K)
        if initial is not None:
            S = tl.load(initial + owner * (K * V) + cell, live, other=0.0).to(tl.float32)
        for earlier in range(segment):
            summary = summaries + earlier * SUMMARY
            S = S * tl.load(summary + (VP * KP + channel)) + tl.load(summary + (column * KP + channel))
        for step in tl.range(begin, end, num_stages=STAGES):
            chunk = chunks - 1 - step if BACKWARD else step
            slot = (first_chunk + chunk).to(tl.int64) * H + head
            place = tile(row + chunk.to(tl.int64) * C * stride, stride, length - chunk * C, first, V, BV, C)
            here = prepared + slot * (C * (2 * KP + C))
            decay = tl.load(decays + slot * KP + channel)
            value = rounded(load(values, place), PRECISION).T
            state = rounded(S, PRECISION)
            if states is not None:
                tl.store(states + slot * (KP * VP) + (channel * VP + column), state)
            result = product(state, tl.load(here + (READERS + i * KP + channel)).T, None, PRECISION)
            scores = tl.load(here + (2 * C * KP + i * C + j))
            result = product(value, scores if BACKWARD else scores.T, result, PRECISION)
            S = product(value, tl.load(here + (WRITERS + i * KP + channel)), S * decay, PRECISION)
            store(out, place, result.to(out.dtype.element_ty).T)
        if final is not None:
            tl.store(final + owner * (K * V) + cell, S, live & (segment == segments - 1))


@triton.jit(do_not_specialize=["N", "T", "H"])
def clear_ends(tensors, offsets, N, T, H, WIDTHS: tl.constexpr, BLOCK: tl.constexpr):
    """Zeroes what lies before the first packed sequence and after the last, which unchecked offsets may leave out."""
    start, end = tl.load(offsets).to(tl.int64), tl.load(offsets + N).to(tl.int64)
    for index in tl.static_range(len(tensors)):
        before, covered = start * H * WIDTHS[index], (end - start) * H * WIDTHS[index]
        count = T.to(tl.int64) * H * WIDTHS[index] - covered
        for first in range(tl.program_id(0).to(tl.int64) * BLOCK, count, tl.num_programs(0) * BLOCK):
            at = first + tl.arange(0, BLOCK)
            tl.store(tensors[index] + tl.where(at < before, at, at + covered), 0.0, at < count)
