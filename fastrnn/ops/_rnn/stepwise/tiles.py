"""What the kernels of both passes do to a tile."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._runtime.triton_math import INTERPRETED


@triton.jit
def tile_of(B, H: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr):
    """The direction, the sequences and the first unit."""
    group, groups = tl.program_id(0) // tl.cdiv(H, UNITS), tl.cdiv(B, ROWS)
    return group // groups, group % groups * ROWS + tl.arange(0, ROWS), tl.program_id(0) % tl.cdiv(H, UNITS) * UNITS


@triton.jit
def of_direction(direction, own, reverse):
    if reverse is not None:
        own = tl.where(direction == 0, own, reverse)
    return own


@triton.jit
def sequences_of(sequence, layout, order, T, B):
    """Their lengths, which are 0 past the batch, and their places in the caller's states."""
    lengths = tl.where(sequence < B, T, 0) if layout is None else tl.load(layout + sequence, sequence < B, 0)
    return lengths, places_of(sequence, order, B)


@triton.jit
def places_of(sequence, order, B):
    places = sequence if order is None else tl.load(order + sequence, sequence < B, 0)
    return tl.minimum(tl.maximum(places, 0), B - 1).to(tl.int64)  # Nobody has checked an order on the GPU.


@triton.jit
def tokens_at(t, sequence, lengths, layout, T, B):
    """Each sequence's token at this time, and whether it has one."""
    first = t.to(tl.int64) * B if layout is None else tl.load(layout + B + t, (t >= 0) & (t < T), 0).to(tl.int64)
    return first + sequence, (t >= 0) & (t < lengths)


@triton.jit
def row_of(token, tokens, batch):
    """In x or dy. `batch` is the number of sequences if those come first there, and else 1."""
    return token.to(tl.int32) % batch * (tokens // batch).to(tl.int64) + token.to(tl.int32) // batch


@triton.jit
def load(pointer, at, mask):
    return tl.zeros(at.shape, tl.float32) if pointer is None else tl.load(pointer + at, mask, 0.0).to(tl.float32)


@triton.jit
def magnitude(x):
    """0 for what is not finite, which no scale changes, and which should not flush the rest to zero."""
    return tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0)


@triton.jit
def scale_to_fit(largest):
    """The power of two in whose units a magnitude is just under 2¹⁵."""
    exponent = tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 16)
    return ((exponent - 14) << 23).to(tl.float32, bitcast=True)


@triton.jit
def inverse(scale):
    return ((254 << 23) - scale.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def wait_for_inputs(step, OVERLAPS: tl.constexpr):
    """On Hopper a launch may start while the last one runs. The first follows those that wrote what all steps read."""
    if OVERLAPS and not INTERPRETED and step == 0:
        gdc_wait()


@triton.jit
def wait_for_last_step(OVERLAPS: tl.constexpr):
    """Only then may the next start, so that no more than two overlap."""
    if OVERLAPS and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()
