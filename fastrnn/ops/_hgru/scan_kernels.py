"""HGRU's recurrence, with the biases, activation, λ and rotation inside the scan.

A row of `projected` is [u, interleaved | z | gate], without biases; a row of `h` is [Re h | Im h].
Tiles and segments are those of the linear scan.
"""

import triton
import triton.language as tl

from .._runtime.triton_math import sigmoid_pair
from .._scan.numbers import (
    advance,
    conj,
    constant,
    inner,
    kept,
    load_interleaved,
    plus,
    scaled,
    store_interleaved,
    times,
)
from .._scan.runs import enter_runs, time_of
from .activations import activate


@triton.jit
def _place(B, D: tl.constexpr, PARTS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr):
    """This program's segment and sequence, its channels, and their interleaved positions."""
    BLOCKS: tl.constexpr = (D + WIDTH - 1) // WIDTH
    block, rest = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    channel = block * WIDTH + tl.arange(0, WIDTH)[None, :]
    lane = block * (WIDTH * PARTS) + tl.arange(0, WIDTH * PARTS)[None, :]
    return rest // B, rest % B, tl.broadcast_to(channel, (RUNS, WIDTH)), tl.broadcast_to(lane, (RUNS, WIDTH * PARTS))


@triton.jit
def _parameters(bias, headroom, theta, channel, lane, D: tl.constexpr, PARTS: tl.constexpr):
    u_bias = load_interleaved(bias + lane, lane < PARTS * D, PARTS)
    z_bias = tl.load(bias + PARTS * D + channel, channel < D, other=0.0).to(tl.float32)
    room = tl.load(headroom + channel, channel < D, other=0.0)
    if PARTS == 2:
        angle = tl.load(theta + channel, channel < D, other=0.0).to(tl.float32)
        rotation = (tl.cos(angle), tl.sin(angle))
    else:
        rotation = (tl.full(room.shape, 1, tl.float32),)
    return u_bias, z_bias, room, rotation


@triton.jit
def _entry_state(ends, segment, b, lane, B, D: tl.constexpr, PARTS: tl.constexpr):
    first_run = tl.arange(0, lane.shape[0])[:, None] == 0
    row = (segment - 1).to(tl.int64) * B + b
    return load_interleaved(ends + row * (PARTS * D) + lane, (lane < PARTS * D) & first_run & (segment > 0), PARTS)


@triton.jit
def _activate_parts(u, ACT: tl.constexpr):
    real, real_slope = activate(u[0], ACT)
    if len(u) == 2:
        imag, imag_slope = activate(u[1], ACT)
        value, slope = (real, imag), (real_slope, imag_slope)
    else:
        value, slope = (real,), (real_slope,)
    return value, slope


@triton.jit
def _load_planes(pointers, mask, D: tl.constexpr, PARTS: tl.constexpr):
    real = tl.load(pointers, mask, other=0.0).to(tl.float32)
    return (real, tl.load(pointers + D, mask, other=0.0).to(tl.float32)) if PARTS == 2 else (real,)


@triton.jit(do_not_specialize=["T", "span", "B", "reverse"])
def recurrence_forward(
    projected, bias, headroom, theta, h, decays, ends, T, span, B, reverse,
    D: tl.constexpr, PARTS: tl.constexpr, ACT: tl.constexpr, SUMMARY: tl.constexpr,
    STEPS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """h_t = λ_t·exp(iθ)·h_{t-1} + (1 - λ_t)·c_t, where 1 - λ = headroom·sigmoid(-z)."""
    ROW: tl.constexpr = (2 * PARTS + 1) * D
    segment, b, channel, lane = _place(B, D, PARTS, RUNS, WIDTH)
    u_bias, z_bias, room, rotation = _parameters(bias, headroom, theta, channel, lane, D, PARTS)
    stride = (1 - 2 * reverse).to(tl.int64) * B
    decay, carry = constant(1, RUNS, WIDTH, PARTS), constant(0, RUNS, WIDTH, PARTS)
    if ends is not None and not SUMMARY:
        carry = _entry_state(ends, segment, b, lane, B, D, PARTS)

    for tile in tl.range(0, tl.minimum(span, T - segment * span), STEPS * RUNS, num_stages=STAGES):
        first = segment * span + tile + tl.arange(0, RUNS)[:, None] * STEPS
        token = time_of(first, T, reverse) * B + b
        u_at, z_at = projected + token * ROW + lane, projected + token * ROW + PARTS * D + channel
        if not SUMMARY:
            decay = constant(1, RUNS, WIDTH, PARTS)
        state = carry
        terms = ()
        for i in tl.static_range(STEPS):
            u = load_interleaved(u_at + i * stride * ROW, (first + i < T) & (lane < PARTS * D), PARTS)
            z = tl.load(z_at + i * stride * ROW, (first + i < T) & (channel < D), other=0.0).to(tl.float32)
            c, _ = _activate_parts(plus(u, u_bias), ACT)
            on, off = sigmoid_pair(z + z_bias)
            a_t, x_t = scaled(rotation, (1 - room) + room * on), scaled(c, room * off)
            decay, state = times(a_t, decay), advance(a_t, state, x_t)
            terms += ((a_t, x_t),)

        if not SUMMARY:
            if RUNS > 1:
                state, carry = enter_runs(decay, state, carry)
            else:
                state = carry
            h_at = h + token * (PARTS * D) + channel
            for i in tl.static_range(STEPS):
                state = advance(terms[i][0], state, terms[i][1])
                for part in tl.static_range(PARTS):
                    tl.store(h_at + i * stride * (PARTS * D) + part * D, state[part], (first + i < T) & (channel < D))
        if RUNS == 1:
            carry = state

    if SUMMARY:
        at = (segment.to(tl.int64) * B + b) * (PARTS * D) + lane
        store_interleaved(decays + at, decay, lane < PARTS * D)
        store_interleaved(ends + at, carry, lane < PARTS * D)


@triton.jit(do_not_specialize=["T", "span", "B", "reverse"])
def recurrence_backward(
    projected, bias, headroom, theta, h, dh, d_projected, sums, decays, ends, T, span, B, reverse,
    D: tl.constexpr, PARTS: tl.constexpr, ACT: tl.constexpr, SUMMARY: tl.constexpr, ACCUMULATE: tl.constexpr,
    STEPS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Runs against the forward direction. Writes du and dz, and a row [du | dz | d headroom | dθ] of `sums`.

    The state is conj(a_t)·δ_t, what step t hands to h_{t-1}, so that each step needs only its own λ.
    """
    ROW: tl.constexpr = (2 * PARTS + 1) * D
    segment, b, channel, lane = _place(B, D, PARTS, RUNS, WIDTH)
    u_bias, z_bias, room, rotation = _parameters(bias, headroom, theta, channel, lane, D, PARTS)
    stride = (1 - 2 * reverse).to(tl.int64) * B
    decay, carry = constant(1, RUNS, WIDTH, PARTS), constant(0, RUNS, WIDTH, PARTS)
    if ends is not None and not SUMMARY:
        carry = _entry_state(ends, segment, b, lane, B, D, PARTS)
    du_sum = constant(0, RUNS, WIDTH, PARTS)
    dz_sum, room_sum, theta_sum = du_sum[0], du_sum[0], du_sum[0]

    for tile in tl.range(0, tl.minimum(span, T - segment * span), STEPS * RUNS, num_stages=STAGES):
        first = segment * span + tile + tl.arange(0, RUNS)[:, None] * STEPS
        token = time_of(first, T, reverse) * B + b
        u_at, z_at, h_at = token * ROW + lane, token * ROW + PARTS * D + channel, token * (PARTS * D) + channel
        if not SUMMARY:
            decay = constant(1, RUNS, WIDTH, PARTS)
        state = carry
        terms = ()
        for i in tl.static_range(STEPS):
            inside = (first + i < T) & (channel < D)
            z = tl.load(projected + z_at + i * stride * ROW, inside, other=0.0).to(tl.float32)
            dh_t = _load_planes(dh + h_at + i * stride * (PARTS * D), inside, D, PARTS)
            on, off = sigmoid_pair(z + z_bias)
            back = scaled(conj(rotation), (1 - room) + room * on)
            decay, state = times(back, decay), times(back, plus(state, dh_t))
            if not SUMMARY:
                u = load_interleaved(projected + u_at + i * stride * ROW, (first + i < T) & (lane < PARTS * D), PARTS)
                has_before = (first + i + 1 < T) & (channel < D)
                terms += (
                    (dh_t, on, off, u, _load_planes(h + h_at + (i + 1) * stride * (PARTS * D), has_before, D, PARTS)),
                )

        if not SUMMARY:
            if RUNS > 1:
                state, carry = enter_runs(decay, state, carry)
            else:
                state = carry
            for i in tl.static_range(STEPS):
                dh_t, on, off, u, before = terms[i]
                delta = kept(first + i < T, plus(state, dh_t))
                unrotated = times(conj(rotation), delta)
                state = scaled(unrotated, (1 - room) + room * on)
                c, slope = _activate_parts(plus(u, u_bias), ACT)
                d_forget = (inner(unrotated, before) - inner(delta, c)) * off
                dz = d_forget * room * on
                dc = scaled(delta, room * off)
                if PARTS == 2:
                    du = (dc[0] * slope[0], dc[1] * slope[1])
                    theta_sum += state[1] * before[0] - state[0] * before[1]
                else:
                    du = (dc[0] * slope[0],)
                du_sum, dz_sum, room_sum = plus(du_sum, du), dz_sum + dz, room_sum - d_forget

                du_at, dz_at = d_projected + u_at + i * stride * ROW, d_projected + z_at + i * stride * ROW
                du_mask, dz_mask = (first + i < T) & (lane < PARTS * D), (first + i < T) & (channel < D)
                if ACCUMULATE:
                    du = plus(du, load_interleaved(du_at, du_mask, PARTS))
                    dz += tl.load(dz_at, dz_mask, other=0.0).to(tl.float32)
                store_interleaved(du_at, du, du_mask)
                tl.store(dz_at, dz, dz_mask)
        if RUNS == 1:
            carry = state

    row = segment.to(tl.int64) * B + b
    if SUMMARY:
        store_interleaved(decays + row * (PARTS * D) + lane, decay, lane < PARTS * D)
        store_interleaved(ends + row * (PARTS * D) + lane, carry, lane < PARTS * D)
    else:
        sums += row * ((PARTS + 3) * D)
        mask = (tl.arange(0, RUNS)[:, None] == 0) & (channel < D)
        for part in tl.static_range(PARTS):
            tl.store(sums + channel * PARTS + part, tl.sum(du_sum[part], 0)[None, :], mask)
        tl.store(sums + PARTS * D + channel, tl.sum(dz_sum, 0)[None, :], mask)
        tl.store(sums + (PARTS + 1) * D + channel, tl.sum(room_sum, 0)[None, :], mask)
        tl.store(sums + (PARTS + 2) * D + channel, tl.sum(theta_sum, 0)[None, :], mask)
