"""One step of forward. A program takes ROWS sequences and UNITS units of one direction.

Sequences are counted from the longest, as a packed batch has them. `carried` [D, B, H] holds an LSTM's c or a GRU's h
in fp32 from one step to the next. A sequence's first step takes them from the caller's state.
"""

import triton
import triton.language as tl

from ..._runtime.triton_math import sigmoid_pair, tanh
from .tiles import inverse, load, of_direction, sequences_of, tile_of, tokens_at, wait_for_inputs, wait_for_last_step

_UNIT_SCALE = tl.constexpr(2.0**-14)  # scale_to_fit(1)


@triton.jit(do_not_specialize=["step", "T", "B", "tokens"])
def forward_step(
    x, w_ih, w_ih_reverse, w_hh, w_hh_reverse, b_ih, b_ih_reverse, b_hh, b_hh_reverse, h0, c0, h_n, c_n, order, layout,
    y, rows, carried, old_h, x_scales, w_scales, h0_scales, step, T, B, tokens,
    LSTM: tl.constexpr, D: tl.constexpr, H: tl.constexpr, ROW: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr,
    EXACT: tl.constexpr, OVERLAPS: tl.constexpr, X_WIDTH: tl.constexpr, H_WIDTH: tl.constexpr, X_TERMS: tl.constexpr,
    H_TERMS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """`old_h` [2, D, B, H_WIDTH] has h as an operand, for even and odd steps. The scales are `stage_forward`'s.

    Without `carried` there is one step. Without weights, x is [D, B, 2, GATES·H], their products with x and h0.
    """
    GATES: tl.constexpr = 4 if LSTM else 3
    wait_for_inputs(step, OVERLAPS)
    direction, sequence, first_unit = tile_of(B, H, ROWS, UNITS)
    lengths, places = sequences_of(sequence, layout, order, T, B)
    t, onward = step + direction * (T - 1 - 2 * step), 1 - 2 * direction
    token, live = tokens_at(t, sequence, lengths, layout, T, B)
    is_first, is_last = (t - onward < 0) | (t - onward >= lengths), (t + onward < 0) | (t + onward >= lengths)
    own, given = direction.to(tl.int64) * B + sequence, direction.to(tl.int64) * B + places
    # With accesses of two widths, Triton would compute the cell twice.
    unit = tl.max_contiguous(first_unit + tl.arange(0, UNITS), min(UNITS, 4))[None, :]
    mask, at_own, at_given = live[:, None] & (unit < H), own[:, None] * H + unit, given[:, None] * H + unit

    # The columns are the four sums side by side. A GRU's third and fourth are the two parts of n's.
    column = tl.arange(0, 4 * UNITS)
    part, member = column // UNITS, first_unit + column % UNITS
    of_x, of_h = (member < H) & (part < GATES), (member < H) & (LSTM | (part != 2))
    x_row, h_row = part * H + member, tl.minimum(part, GATES - 1) * H + member
    if b_ih is not None:
        b_ih, b_hh = of_direction(direction, b_ih, b_ih_reverse), of_direction(direction, b_hh, b_hh_reverse)
    if carried is None:
        state = load(c0 if LSTM else h0, at_given, mask)
    if x_scales is not None:
        x_scale = tl.load(x_scales + token, live, 1.0)
        ih_scales, hh_scales = w_scales + direction * GATES * H, w_scales + (D + direction) * GATES * H
        # An LSTM's later states are below 1, and a GRU's below the larger of that and h0.
        h_scale = tl.full((ROWS,), _UNIT_SCALE, tl.float32)
        new_scale = h_scale
        if h0 is not None:
            h_scale = tl.load(h0_scales + own, live & (is_first | (not LSTM)), _UNIT_SCALE)
            new_scale = new_scale if LSTM else h_scale

    if w_ih is None:
        sums = load(x, own[:, None] * (2 * GATES * H) + x_row[None, :], live[:, None] & of_x[None, :])
    else:
        w_ih = of_direction(direction, w_ih, w_ih_reverse) + x_row.to(tl.int64) * X_WIDTH
        w_hh = of_direction(direction, w_hh, w_hh_reverse) + h_row.to(tl.int64) * H_WIDTH
        sums = tl.zeros((ROWS, 4 * UNITS), tl.float32)
        sums = _multiply(sums, x + token * X_WIDTH, live, w_ih, of_x, X_TERMS, DEPTH, SPLITS, EXACT)
    if not LSTM:
        sums = tl.where(part[None, :] < GATES, sums, 0.0)  # An infinite x times the zeros there is NaN.
    if x_scales is not None:
        sums = sums * tl.load(ih_scales + x_row, of_x, 1.0)[None, :] * x_scale[:, None]
    if b_ih is not None:
        sums += (load(b_ih, x_row, of_x) + load(b_hh, h_row, of_h))[None, :]
    if x_scales is not None:
        sums = sums * inverse(h_scale)[:, None] * inverse(tl.load(hh_scales + h_row, of_h, 1.0))[None, :]

    wait_for_last_step(OVERLAPS)
    if carried is not None:
        state = load(c0 if LSTM else h0, at_given, mask & is_first[:, None])
        state += load(carried, at_own, mask & ~is_first[:, None])
    if old_h is not None:
        has_h = live & ~is_first if h0 is None else live
        left = old_h + ((step % 2).to(tl.int64) * D * B + own) * H_WIDTH
        sums = _multiply(sums, left, has_h, w_hh, of_h, H_TERMS, DEPTH, SPLITS, EXACT)
    elif h0 is not None and w_ih is None:
        sums += load(x, (2 * given[:, None] + 1) * (GATES * H) + h_row[None, :], live[:, None] & of_h[None, :])
    elif h0 is not None:
        sums = _multiply(sums, h0 + given * H, live, w_hh, of_h, H, DEPTH, SPLITS, EXACT)
    front, back = _halves(sums)
    z0, z1 = _halves(front)
    z2, z3 = _halves(back)
    if x_scales is not None:  # They are read again, since they would take many registers during the product.
        z0 = z0 * load(hh_scales, unit, unit < H) * h_scale[:, None]
        z1 = z1 * load(hh_scales, H + unit, unit < H) * h_scale[:, None]
        z2 = (z2 * load(hh_scales, 2 * H + unit, unit < H) if LSTM else z2) * h_scale[:, None]
        z3 = z3 * load(hh_scales, (GATES - 1) * H + unit, unit < H) * h_scale[:, None]

    if LSTM:
        new = sigmoid_pair(z1)[0] * state + sigmoid_pair(z0)[0] * tanh(z2, EXACT)
        h = sigmoid_pair(z3)[0] * tanh(new, EXACT)
        tl.store(c_n + at_given, new, mask & is_last[:, None])
    else:
        n = tanh(z2 + sigmoid_pair(z0)[0] * z3, EXACT)
        h = n + sigmoid_pair(z1)[0] * (state - n)
        new = h
    if carried is not None:
        at = ((1 - step % 2).to(tl.int64) * D * B + own)[:, None] * H_WIDTH + unit
        operand = h if x_scales is None else h * inverse(new_scale)[:, None]
        tl.store(old_h + at, tl.where(unit < H, operand, 0.0), live[:, None] & (unit < H_TERMS))
        tl.store(carried + at_own, new, mask)
    tl.store(y + (token[:, None] * D + direction) * H + unit, h, mask)
    tl.store(h_n + at_given, h, mask & is_last[:, None])

    if rows is not None:
        rows += direction.to(tl.int64) * tokens * ROW + unit
        saved = rows + token[:, None] * ROW
        parts = z0, z1, z2, z3, state
        for i in tl.static_range(5):
            tl.store(saved + i * H, parts[i], mask)
        if LSTM:
            following, _ = tokens_at(t + onward, sequence, lengths, layout, T, B)
            tl.store(rows + following[:, None] * ROW + 5 * H, h, mask & ~is_last[:, None])
            tl.store(saved + 5 * H, load(h0, at_given, mask & is_first[:, None]), mask & is_first[:, None])


@triton.jit
def _multiply(
    sums, left, has_row, right, has_column,
    LENGTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """Adds a product over LENGTH terms. `left` and `right` point to the first terms of the rows and of the columns."""
    if sums.shape[0] < 16:
        sums += _vector_products(left, has_row, right, has_column, LENGTH, DEPTH)
    else:
        sums = _on_tensor_cores(sums, left, has_row, right, has_column, LENGTH, DEPTH, SPLITS, EXACT)
    return sums


@triton.jit
def _vector_products(left, has_row, right, has_column, LENGTH: tl.constexpr, DEPTH: tl.constexpr):
    """In fp32. The threads share the terms, so that the weights go straight to their registers."""
    term, total = tl.arange(0, DEPTH)[None, None, :], tl.zeros((left.shape[0], right.shape[0], DEPTH), tl.float32)
    for start in range(0, LENGTH, DEPTH):
        a = tl.load(left[:, None, None] + (start + term), has_row[:, None, None] & (start + term < LENGTH), 0.0)
        b = tl.load(right[None, :, None] + (start + term), has_column[None, :, None] & (start + term < LENGTH), 0.0)
        total += a.to(tl.float32) * b.to(tl.float32)
    return tl.sum(total, 2)


@triton.jit
def _on_tensor_cores(
    sums, left, has_row, right, has_column,
    LENGTH: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr, EXACT: tl.constexpr,
):  # fmt: skip
    """Where the tile is too small for the warps to share, SPLITS of them share the terms."""
    across, down, total = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None], sums
    if SPLITS > 1:
        share = tl.arange(0, SPLITS)[:, None, None] * DEPTH
        across, down = across[None] + share, down[None] + share
        total = tl.zeros((SPLITS, sums.shape[0], sums.shape[1]), tl.float32)
    left, right = left[:, None] + across, right[None, :] + down
    for start in range(0, LENGTH, SPLITS * DEPTH):
        a = tl.load(left, has_row[:, None] & (start + across < LENGTH), 0.0)
        b = tl.load(right, has_column[None, :] & (start + down < LENGTH), 0.0)
        total = tl.dot(_operand(a, EXACT), _operand(b, EXACT), total, input_precision="tf32x3" if EXACT else "tf32")
        left, right = left + SPLITS * DEPTH, right + SPLITS * DEPTH
    if SPLITS > 1:
        total = sums + tl.sum(total, 0)
    return total


@triton.jit
def _operand(x, EXACT: tl.constexpr):
    """Tensor cores would cut a float's last 13 bits off, which would bias every sum."""
    if x.dtype == tl.float32 and not EXACT:
        # Half a unit is added as a float, which keeps NaN and leaves the integer units less to do.
        x += (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True) * 2.0**-11
        x = (x.to(tl.int32, bitcast=True) & -0x2000).to(tl.float32, bitcast=True)
    return x


@triton.jit
def _halves(x):
    return tl.split(tl.permute(tl.reshape(x, x.shape[0], 2, x.shape[1] // 2), 0, 2, 1))
