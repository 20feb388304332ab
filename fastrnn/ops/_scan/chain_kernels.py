"""The scan with a program for each tile, which learns from the earlier ones while they are still running.

Each publishes its decay and its end state from zero in `links` [tiles, 3, N]. The last of a group adds its true end
state. A tile starts from the last group's, and applies those before it in its own. So the order of the arithmetic is
fixed, and a chain of waits is only as long as there are groups. A GPU starts programs in order, so each wait ends.
"""

import triton
import triton.language as tl

from .numbers import advance, conj, constant, load_interleaved, plus, split_parts, store_interleaved, times
from .runs import enter_runs, scan_runs, time_of

# `links` starts with these bits, which are one of the NaNs.
MISSING = tl.constexpr(-1)


@triton.jit(do_not_specialize=["T", "reverse"])
def chain_kernel(
    a, x, h, forward_h, da, initial, links, T, N, a_stride, reverse,
    PARTS: tl.constexpr, STEPS: tl.constexpr, RUNS: tl.constexpr, WIDTH: tl.constexpr, LOOKS: tl.constexpr,
    GRAIN: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """As `scan_kernel`. A group has RUNS·LOOKS tiles. Offsets within a tile or a group have 32 bits."""
    N, a_stride = N // GRAIN * GRAIN, a_stride // GRAIN * GRAIN
    blocks, run = tl.cdiv(N, WIDTH * PARTS), tl.arange(0, RUNS)[:, None]
    tile, first_lane = tl.program_id(0) // blocks, tl.program_id(0) % blocks * (WIDTH * PARTS)
    lane = tl.broadcast_to(first_lane + tl.arange(0, WIDTH * PARTS)[None, :], (RUNS, WIDTH * PARTS))
    t, first = time_of(tile * (RUNS * STEPS), T, reverse), tile * (RUNS * STEPS) + run * STEPS
    left, onward, a_onward = tl.where(lane < N, T - first, 0), (1 - 2 * reverse) * N, (1 - 2 * reverse) * a_stride
    # Each pointer moves on by itself. Offsets that they shared would stay in registers, two for each step.
    at = t * N + (run * STEPS * onward + lane)
    x, h, a = x + at, h + at, a + t * a_stride + ((run * STEPS - BACKWARD) * a_onward + lane)
    if BACKWARD:
        forward_h, da = forward_h + at, da + at

    decay, carry = constant(1, RUNS, WIDTH, PARTS), constant(0, RUNS, WIDTH, PARTS)
    if initial is not None:
        carry = load_interleaved(initial + lane, (lane < N) & (first == 0), PARTS)
    state, loaded = carry, ()
    for i in tl.static_range(STEPS):
        x_t = load_interleaved(x, i < left, PARTS)
        if BACKWARD:
            a_t = conj(load_interleaved(a, (i < left) & (first + i > 0), PARTS))
            forward_h += onward
            before = load_interleaved(forward_h, i + 1 < left, PARTS)
        else:
            a_t, before = load_interleaved(a, i < left, PARTS), x_t
        x, a = x + onward, a + a_onward
        loaded += ((a_t, x_t, before),)
        decay, state = times(a_t, decay), advance(a_t, state, x_t)

    links += tile.to(tl.int64) * 3 * N
    own_decay, own_end = scan_runs(decay, state)
    _publish(links + lane, own_decay, (lane < N) & (run == RUNS - 1))
    _publish(links + N + lane, own_end, (lane < N) & (run == RUNS - 1))
    entry = _look_back(links, lane, tile, N, LOOKS, PARTS)
    state, carry = enter_runs(decay, advance(decay, entry, state), plus(carry, entry))
    _publish(links + 2 * N + lane, carry, (lane < N) & (run == 0) & ((tile + 1) % (RUNS * LOOKS) == 0))

    for i in tl.static_range(STEPS):
        state = advance(loaded[i][0], state, loaded[i][1])
        store_interleaved(h, state, i < left)
        h += onward
        if BACKWARD:
            store_interleaved(da, times(state, conj(loaded[i][2])), i < left)
            da += onward


@triton.jit
def _look_back(links, lane, tile, N, LOOKS: tl.constexpr, PARTS: tl.constexpr):
    """The state before the tile, as a `carry` of enter_runs."""
    RUNS: tl.constexpr = lane.shape[0]
    zero, place = constant(0, RUNS, lane.shape[1] // PARTS, PARTS), tile % (RUNS * LOOKS)
    decay, end, waits = zero, zero, True
    while waits:
        decay, end, is_missing = constant(1, RUNS, lane.shape[1] // PARTS, PARTS), zero, tl.zeros(lane.shape, tl.int1)
        for i in tl.static_range(LOOKS):
            slot = tl.arange(0, RUNS)[:, None] * LOOKS + i  # The first is the last group's.
            at, is_read = (slot - place - 1) * 3 * N + lane, (lane < N) & (slot <= place)
            a = tl.load(links + at, is_read & (slot > 0), 0, volatile=True)
            x = tl.load(links + (at + tl.where(slot > 0, N, 2 * N)), is_read & (slot + tile > place), 0, volatile=True)
            is_missing |= (a == MISSING) | (x == MISSING)
            a = split_parts(a.to(tl.float32, bitcast=True), PARTS)
            x = split_parts(x.to(tl.float32, bitcast=True), PARTS)
            a = (tl.where(slot <= place, a[0], 1.0),) + a[1:]
            decay, end = times(a, decay), advance(a, end, x)
        waits = tl.max(is_missing.to(tl.int32)) > 0
    return enter_runs(decay, end, zero)[1]


@triton.jit
def _publish(pointers, number, mask):
    bits = ()
    for i in tl.static_range(len(number)):  # An input's NaN may have any bits.
        bits += (tl.where(number[i] == number[i], number[i].to(tl.int32, bitcast=True), 0x7FFFFFFF),)
    store_interleaved(pointers, bits, mask)
