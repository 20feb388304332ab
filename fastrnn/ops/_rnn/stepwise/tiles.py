"""What the kernels of both passes do to a tile."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._runtime.triton_math import INTERPRETED


@triton.jit
def operand(x, ROUNDS: tl.constexpr):
    """Tensor cores would cut a float's last 13 bits off, which would bias every sum."""
    if ROUNDS:
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x


@triton.jit
def multiply(
    sums, left, has_row, right, has_column, RIGHT_STEP: tl.constexpr, LENGTH: tl.constexpr, DEPTH: tl.constexpr,
    PRODUCT: tl.constexpr, ROUNDS: tl.constexpr,
):  # fmt: skip
    """Adds a product over LENGTH terms. `left` and `right` point to the first terms of the rows and of the columns."""
    k = tl.arange(0, DEPTH)
    left, right = left[:, None] + k[None, :], right[None, :] + k[:, None] * RIGHT_STEP
    for start in range(0, LENGTH, DEPTH):
        inside = start + k < LENGTH
        a = tl.load(left, has_row[:, None] & inside[None, :], 0.0)
        b = tl.load(right, has_column[None, :] & inside[:, None], 0.0)
        sums = tl.dot(operand(a, ROUNDS), operand(b, ROUNDS), sums, input_precision=PRODUCT)
        left, right = left + DEPTH, right + DEPTH * RIGHT_STEP
    return sums


@triton.jit
def halves(x):
    return tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), 0, 2, 1))


@triton.jit
def of_direction(direction, own, reverse):
    if reverse is not None:
        own = tl.where(direction == 0, own, reverse)
    return own


@triton.jit
def sequences_of(sequence, layout, order, T, B):
    """Their lengths, which are 0 past the batch, and their places in the caller's states."""
    lengths = tl.where(sequence < B, T, 0) if layout is None else tl.load(layout + sequence, sequence < B, 0)
    places = sequence if order is None else tl.load(order + sequence, sequence < B, 0)
    return lengths, tl.minimum(tl.maximum(places, 0), B - 1).to(tl.int64)  # Nobody has checked an order on the GPU.


@triton.jit
def tokens_at(t, sequence, lengths, layout, T, B):
    """Each sequence's token at this time, and whether it has one."""
    first = t.to(tl.int64) * B if layout is None else tl.load(layout + B + t, (t >= 0) & (t < T), 0).to(tl.int64)
    return first + sequence, (t >= 0) & (t < lengths)


@triton.jit
def load(pointer, at, mask):
    return tl.zeros(at.shape, tl.float32) if pointer is None else tl.load(pointer + at, mask, 0.0).to(tl.float32)


@triton.jit
def prefetch(pointer, at, has_row, first_unit, H: tl.constexpr, UNITS: tl.constexpr):
    """Starts to bring the rows' units to L2, so that memory is read while the product runs."""
    if pointer is not None and not INTERPRETED:
        APART: tl.constexpr = 512 // pointer.dtype.element_ty.primitive_bitwidth
        unit = tl.minimum(first_unit + tl.arange(0, (UNITS + APART - 1) // APART) * APART, H - 1)
        address = (pointer + tl.where(has_row, at, 0)[:, None] + unit[None, :]).to(tl.int64)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, False, 1)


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
