"""How the threads of a program share a tile of time.

A tile is RUNS consecutive runs of STEPS steps. Row r of every tensor belongs to run r, so a thread steps through
its run in registers, and threads exchange one value for each run, not for each step.
"""

import triton
import triton.language as tl

from .numbers import advance, kept, plus, times


@triton.jit
def _compose_real(a, x, b, y):
    return a * b, y + b * x


@triton.jit
def _compose_complex(a_re, a_im, x_re, x_im, b_re, b_im, y_re, y_im):
    decay = times((a_re, a_im), (b_re, b_im))
    state = advance((b_re, b_im), (x_re, x_im), (y_re, y_im))
    return decay[0], decay[1], state[0], state[1]


@triton.jit
def _roll_rows(x):
    # Gathered along an axis, x would get a layout that Triton spreads to the whole loop, converting at every step.
    flat = tl.reshape(x, (x.numel,))
    previous = (tl.arange(0, x.numel) + (x.numel - x.numel // x.shape[0])) % x.numel
    return tl.reshape(tl.gather(flat, previous, 0), x.shape)


@triton.jit
def scan_runs(decay, end):
    """The decay and the end state of each run, together with those before it."""
    if len(end) == 2:
        found = tl.associative_scan((decay[0], decay[1], end[0], end[1]), 0, _compose_complex)
        both = (found[0], found[1]), (found[2], found[3])
    else:
        found = tl.associative_scan((decay[0], end[0]), 0, _compose_real)
        both = (found[0],), (found[1],)
    return both


@triton.jit
def enter_runs(decay, end, carry):
    """Returns the state at the start of each run, and the next tile's carry.

    `carry` is the state before the tile in row 0, and zero in the other rows. Run r, started from
    row r of `carry`, ends in `end` and multiplies what it started from by `decay`.
    """
    run = tl.arange(0, end[0].shape[0])[:, None]
    end = scan_runs(decay, end)[1]
    if len(end) == 2:
        real, imag = tl.split(_roll_rows(tl.join(end[0], end[1])))
        rolled = (real, imag)
    else:
        rolled = (_roll_rows(end[0]),)
    return plus(carry, kept(run > 0, rolled)), kept(run == 0, rolled)


@triton.jit
def time_of(step, T, reverse):
    """Position in memory of the step-th step taken, in 64 bits."""
    return tl.where(reverse != 0, T - 1 - step, step).to(tl.int64)
