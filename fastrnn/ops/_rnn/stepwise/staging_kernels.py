"""Copies that make operands: padded with zeros to whole vectors and, where there are scales, in fp16 by rows."""

import triton
import triton.language as tl

from .tiles import inverse, load, magnitude, of_direction, places_of, row_of, scale_to_fit

# W_hh's scale also divides x's sums, which must not overflow.
_LEAST_WEIGHT = tl.constexpr(2.0**-40)


@triton.jit(do_not_specialize=["tokens", "B", "copies", "batch"])
def stage_forward(
    x, w_ih, w_ih_reverse, w_hh, w_hh_reverse, h0, order, to_x, to_w_ih, to_w_hh, old_h, x_scales, w_scales, h0_scales,
    batch, tokens, B, copies, D: tl.constexpr, GATES: tl.constexpr, INPUTS: tl.constexpr, H: tl.constexpr,
    X_WIDTH: tl.constexpr, H_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Those that have a target, in one launch. Each direction's weights have GATES rows, and `w_scales` [2, D, GATES].

    h0 goes to the first `copies` of old_h, in the order of the sequences.
    """
    block, blocks = tl.program_id(0), tl.cdiv(GATES, ROWS)
    if to_w_ih is not None:
        if block >= 0 and block < D * blocks:
            row = block % blocks * ROWS + tl.arange(0, ROWS).to(tl.int64)
            source, at = of_direction(block // blocks, w_ih, w_ih_reverse) + row * INPUTS, block // blocks * GATES + row
            _copy(source, to_w_ih + at * X_WIDTH, w_scales, at, row < GATES, 1, INPUTS, X_WIDTH, COLUMNS, 0.0)
        block -= D * blocks
        if block >= 0 and block < tl.cdiv(tokens, ROWS):
            row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
            source = x + row_of(row, tokens, batch) * INPUTS
            _copy(source, to_x + row * X_WIDTH, x_scales, row, row < tokens, 1, INPUTS, X_WIDTH, COLUMNS, 0.0)
        block -= tl.cdiv(tokens, ROWS)
    if to_w_hh is not None:
        if block >= 0 and block < D * blocks:
            row = block % blocks * ROWS + tl.arange(0, ROWS).to(tl.int64)
            source, at = of_direction(block // blocks, w_hh, w_hh_reverse) + row * H, block // blocks * GATES + row
            target = to_w_hh + at * H_WIDTH
            _copy(source, target, w_scales, D * GATES + at, row < GATES, 1, H, H_WIDTH, COLUMNS, _LEAST_WEIGHT)
        block -= D * blocks
    if h0 is not None:  # noqa: SIM102
        if block >= 0:
            row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
            source, is_real = h0 + (row // B % D * B + places_of(row % B, order, B)) * H, row < copies * D * B
            _copy(source, old_h + row * H_WIDTH, h0_scales, row, is_real, 1, H, H_WIDTH, COLUMNS, 1.0)


@triton.jit
def stage_transposed(
    own, reverse, target, scales, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TO_HEIGHT: tl.constexpr,
    TO_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each direction's weights [HEIGHT, WIDTH] to `target` [D, TO_HEIGHT, TO_WIDTH], with `scales` [D, WIDTH]."""
    direction, block = tl.program_id(0) // tl.cdiv(WIDTH, ROWS), tl.program_id(0) % tl.cdiv(WIDTH, ROWS)
    row = block * ROWS + tl.arange(0, ROWS)
    source, target = (
        of_direction(direction, own, reverse),
        target + (direction * TO_HEIGHT + row).to(tl.int64) * TO_WIDTH,
    )
    _copy(source + row, target, scales, direction * WIDTH + row, row < WIDTH, WIDTH, HEIGHT, TO_WIDTH, COLUMNS, 0.0)


@triton.jit
def _copy(
    source, target, scales, place, has_row,
    STEP: tl.constexpr, LENGTH: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr, LEAST: tl.constexpr,
):  # fmt: skip
    """`source` and `target` point to the rows' first elements. The scales go to `place`, and fit at least LEAST."""
    source, target, has_row = source[:, None], target[:, None], has_row[:, None]
    if scales is not None:
        largest = tl.full((source.shape[0], COLUMNS), LEAST, tl.float32)
        for start in range(0, LENGTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
            largest = tl.maximum(largest, magnitude(load(source, column * STEP, has_row & (column < LENGTH))))
        scale = scale_to_fit(tl.max(largest, 1))[:, None]
        tl.store(scales + place[:, None], scale, has_row)
    for start in range(0, PADDED, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        values = tl.load(source + column * STEP, has_row & (column < LENGTH), 0.0)
        tl.store(target + column, values if scales is None else values * inverse(scale), has_row & (column < PADDED))
