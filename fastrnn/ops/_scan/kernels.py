"""The scan over time-major [T, N] data in one pass. See runs.py for the tile."""

import triton
import triton.language as tl

from .numbers import advance, conj, constant, load_interleaved, store_interleaved, times
from .runs import enter_runs, time_of


@triton.jit(do_not_specialize=["T", "reverse"])
def scan_kernel(
    a, x, h, forward_h, da, initial, T, N, a_stride, reverse,
    PARTS: tl.constexpr, STEPS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
    GRAIN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """h_t = a_t·h_{t-1} + x_t over WIDTH channels. N and a_stride count floats.

    BACKWARD, run in the other direction with x = dh and h = δ: δ_t = conj(a_{t+1})·δ_{t+1} + dh_t, and
    da_t = δ_t·conj(forward_h_{t-1}).
    """
    # GRAIN divides both. Triton itself notices only multiples of 16, and would load other rows float by float.
    N, a_stride = N // GRAIN * GRAIN, a_stride // GRAIN * GRAIN
    run = tl.arange(0, RUNS)[:, None]
    lane = tl.program_id(0).to(tl.int64) * (WIDTH * PARTS) + tl.arange(0, WIDTH * PARTS)[None, :]
    lane = tl.broadcast_to(lane, (RUNS, WIDTH * PARTS))
    live = lane < N
    sign = (1 - 2 * reverse).to(tl.int64)

    carry = constant(0, RUNS, WIDTH, PARTS)
    if initial is not None:
        carry = load_interleaved(initial + lane, live & (run == 0), PARTS)

    for tile in tl.range(0, T, STEPS * RUNS, num_stages=STAGES):
        first = tile + run * STEPS
        t = time_of(first, T, reverse)
        at, a_at = t * N + lane, t * a_stride + lane
        decay, state = constant(1, RUNS, WIDTH, PARTS), carry
        loaded = ()
        for i in tl.static_range(STEPS):
            inside = live & (first + i < T)
            x_t = load_interleaved(x + at + i * sign * N, inside, PARTS)
            if BACKWARD:
                a_t = conj(load_interleaved(a + a_at + (i - 1) * sign * a_stride, inside & (first + i > 0), PARTS))
            else:
                a_t = load_interleaved(a + a_at + i * sign * a_stride, inside, PARTS)
            if BACKWARD:
                before = load_interleaved(forward_h + at + (i + 1) * sign * N, live & (first + i + 1 < T), PARTS)
                loaded += ((a_t, x_t, before),)
            else:
                loaded += ((a_t, x_t),)
            decay, state = times(a_t, decay), advance(a_t, state, x_t)

        if RUNS > 1:
            state, carry = enter_runs(decay, state, carry)
        else:
            state = carry
        for i in tl.static_range(STEPS):
            inside = live & (first + i < T)
            state = advance(loaded[i][0], state, loaded[i][1])
            store_interleaved(h + at + i * sign * N, state, inside)
            if BACKWARD:
                store_interleaved(da + at + i * sign * N, times(state, conj(loaded[i][2])), inside)
        if RUNS == 1:
            carry = state
