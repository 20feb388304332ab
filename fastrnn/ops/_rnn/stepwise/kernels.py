"""One step, forward and backward. A program takes ROWS sequences and UNITS units of one direction.

Sequences are counted from the longest, as a packed batch has them. `carried` [D, B, H] holds an LSTM's c or a
GRU's h, or its gradient, in fp32 from one step to the next. A sequence's first step takes them from the caller's state.
"""

import triton
import triton.language as tl

from ..._runtime.triton_math import sigmoid_pair, tanh
from .tiles import (
    halves,
    load,
    multiply,
    of_direction,
    operand,
    prefetch,
    sequences_of,
    tokens_at,
    wait_for_inputs,
    wait_for_last_step,
)


@triton.jit(do_not_specialize=["step", "T", "B", "tokens"])
def forward_step(
    x, w_ih, w_ih_reverse, w_hh, w_hh_reverse, b_ih, b_ih_reverse, b_hh, b_hh_reverse, h0, c0, h_n, c_n, order, layout,
    y, rows, carried, old_h, step, T, B, tokens,
    LSTM: tl.constexpr, D: tl.constexpr, H: tl.constexpr, ROW: tl.constexpr, X_WIDTH: tl.constexpr,
    H_WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, PRODUCT: tl.constexpr,
    TF32: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """`old_h` [2, D, B, H_WIDTH] has h as an operand, for even and odd steps; x and the weights are then staged.

    Without it there is one step, on the caller's own tensors.
    """
    GATES: tl.constexpr = 4 if LSTM else 3
    EXACT: tl.constexpr = PRODUCT == "tf32x3"
    ROUNDS: tl.constexpr = TF32 and old_h is None
    wait_for_inputs(step, OVERLAPS)
    direction, sequence, first_unit = _tile(B, H, ROWS, UNITS)
    lengths, places = sequences_of(sequence, layout, order, T, B)
    t, onward = step + direction * (T - 1 - 2 * step), 1 - 2 * direction
    token, live = tokens_at(t, sequence, lengths, layout, T, B)
    is_first, is_last = (t - onward < 0) | (t - onward >= lengths), (t + onward < 0) | (t + onward >= lengths)
    own, given = direction.to(tl.int64) * B + sequence, direction.to(tl.int64) * B + places

    # The columns are the four sums side by side. A GRU's third and fourth are the two parts of n's.
    column = tl.arange(0, 4 * UNITS)
    part, member = column // UNITS, first_unit + column % UNITS
    of_x, of_h = (member < H) & (part < GATES), (member < H) & (LSTM | (part != 2))
    x_row, h_row = part * H + member, tl.minimum(part, GATES - 1) * H + member
    sums = tl.zeros((ROWS, 4 * UNITS), tl.float32)
    weights = of_direction(direction, w_ih, w_ih_reverse) + x_row.to(tl.int64) * X_WIDTH
    sums = multiply(sums, x + token * X_WIDTH, live, weights, of_x, 1, X_WIDTH, DEPTH, PRODUCT, ROUNDS)
    if not LSTM:
        sums = tl.where(part[None, :] < GATES, sums, 0.0)  # An infinite x times the zeros there is NaN.

    wait_for_last_step(OVERLAPS)
    weights = of_direction(direction, w_hh, w_hh_reverse) + h_row.to(tl.int64) * H_WIDTH
    if old_h is not None:
        has_h = live & ~is_first if h0 is None else live
        left = old_h + ((step % 2).to(tl.int64) * D * B + own) * H_WIDTH
        sums = multiply(sums, left, has_h, weights, of_h, 1, H_WIDTH, DEPTH, PRODUCT, False)
    elif h0 is not None:
        sums = multiply(sums, h0 + given * H, live, weights, of_h, 1, H, DEPTH, PRODUCT, ROUNDS)
    front, back = halves(sums)
    z0, z1 = halves(front)
    z2, z3 = halves(back)

    unit = (first_unit + tl.arange(0, UNITS))[None, :]
    if b_ih is not None:
        b_ih, b_hh = of_direction(direction, b_ih, b_ih_reverse), of_direction(direction, b_hh, b_hh_reverse)
        z0 += load(b_ih, unit, unit < H) + load(b_hh, unit, unit < H)
        z1 += load(b_ih, H + unit, unit < H) + load(b_hh, H + unit, unit < H)
        z2 += load(b_ih, 2 * H + unit, unit < H) + load(b_hh if LSTM else None, 2 * H + unit, unit < H)
        z3 += load(b_ih if LSTM else None, 3 * H + unit, unit < H) + load(b_hh, (GATES - 1) * H + unit, unit < H)
    mask = live[:, None] & (unit < H)
    at_own, at_given = own[:, None] * H + unit, given[:, None] * H + unit
    state = load(c0 if LSTM else h0, at_given, mask & is_first[:, None])
    state += load(carried, at_own, mask & ~is_first[:, None])
    if LSTM:
        new = sigmoid_pair(z1)[0] * state + sigmoid_pair(z0)[0] * tanh(z2, EXACT)
        h = sigmoid_pair(z3)[0] * tanh(new, EXACT)
        tl.store(c_n + at_given, new, mask & is_last[:, None])
    else:
        n = tanh(z2 + sigmoid_pair(z0)[0] * z3, EXACT)
        h = n + sigmoid_pair(z1)[0] * (state - n)
        new = h
    if old_h is not None:
        at = ((1 - step % 2).to(tl.int64) * D * B + own)[:, None] * H_WIDTH + unit
        tl.store(old_h + at, tl.where(unit < H, operand(h, TF32), 0.0), live[:, None] & (unit < H_WIDTH))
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
            tl.store(saved + 5 * H, load(h0, at_given, mask & is_first[:, None]), mask & is_first[:, None])
            following, _ = tokens_at(t + onward, sequence, lengths, layout, T, B)
            tl.store(rows + following[:, None] * ROW + 5 * H, h, mask & ~is_last[:, None])


@triton.jit(do_not_specialize=["step", "T", "B", "tokens", "dz_rows"])
def backward_step(
    rows, dy, w_hh, w_hh_reverse, dh_n, dc_n, dh0, dc0, order, layout, dz, carried, bias_terms, step, T, B, tokens,
    dz_rows, LSTM: tl.constexpr, D: tl.constexpr, H: tl.constexpr, ROW: tl.constexpr, W_WIDTH: tl.constexpr,
    ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr, PRODUCT: tl.constexpr, TF32: tl.constexpr,
    OVERLAPS: tl.constexpr, PIECES: tl.constexpr, PREFETCHES: tl.constexpr,
):  # fmt: skip
    """With W_WIDTH, w_hh is staged and transposed. A step after a sequence's last gives its dh0."""
    wait_for_inputs(step, OVERLAPS)
    direction, sequence, first_unit = _tile(B, H, ROWS, UNITS)
    lengths, places = sequences_of(sequence, layout, order, T, B)
    t, onward = T - 1 - step - direction * (T - 1 - 2 * step), 2 * direction - 1
    token, live = tokens_at(t, sequence, lengths, layout, T, B)
    earlier, was_live = tokens_at(t - onward, sequence, lengths, layout, T, B)
    is_last = (t + onward < 0) | (t + onward >= lengths)
    own, given = direction.to(tl.int64) * B + sequence, direction.to(tl.int64) * B + places
    dz += direction.to(tl.int64) * dz_rows * (4 * H)
    saved = (direction.to(tl.int64) * tokens + token) * ROW
    if PREFETCHES:
        prefetch(dy, (token * D + direction) * H, live, first_unit, H, UNITS)
        for i in tl.static_range(5):
            prefetch(rows, saved + i * H, live, first_unit, H, UNITS)

    wait_for_last_step(OVERLAPS)
    sums = tl.zeros((ROWS, UNITS), tl.float32)
    if step > 0:
        STEP: tl.constexpr = 1 if W_WIDTH else H
        ROUNDS: tl.constexpr = TF32 and not W_WIDTH
        member, left = first_unit + tl.arange(0, UNITS), dz + earlier * (4 * H)
        right = of_direction(direction, w_hh, w_hh_reverse) + (member.to(tl.int64) * W_WIDTH if W_WIDTH else member)
        sums = multiply(sums, left, was_live, right, member < H, STEP, 4 * H if LSTM else 2 * H, DEPTH, PRODUCT, ROUNDS)
        if not LSTM:
            left, right = left + 3 * H, right + 2 * H * STEP
            sums = multiply(sums, left, was_live, right, member < H, STEP, H, DEPTH, PRODUCT, ROUNDS)

    # In pieces, since each unit takes a dozen registers.
    pieces = (sums,)
    if PIECES > 1:
        pieces = halves(sums)
    if PIECES > 2:
        pieces = halves(pieces[0]) + halves(pieces[1])
    for piece in tl.static_range(PIECES):
        units = first_unit + piece * (UNITS // PIECES) + tl.arange(0, UNITS // PIECES)
        unit = units[None, :]
        mask, carries = live[:, None] & (unit < H), was_live[:, None] & (unit < H)
        at_own, at_given = own[:, None] * H + unit, given[:, None] * H + unit
        direct = load(carried, at_own, carries) + load(dc_n if LSTM else dh_n, at_given, mask & ~carries)
        dh = pieces[piece] + (load(dh_n, at_given, mask & ~carries) if LSTM else direct)
        if dh0 is not None:
            tl.store(dh0 + at_given, dh, carries & ~mask)
        dh += load(dy, (token[:, None] * D + direction) * H + unit, mask)

        at = saved[:, None] + unit
        z0, z1, z2 = load(rows, at, mask), load(rows, at + H, mask), load(rows, at + 2 * H, mask)
        z3, state = load(rows, at + 3 * H, mask), load(rows, at + 4 * H, mask)
        if LSTM:
            found = _lstm_back(z0, z1, z2, z3, state, dh, direct, PRODUCT == "tf32x3")
        else:
            found = _gru_back(z0, z1, z2, z3, state, dh, PRODUCT == "tf32x3")
        tl.store(carried + at_own, found[4], mask)
        if dc0 is not None:
            tl.store(dc0 + at_given, found[4], mask & is_last[:, None])
        for i in tl.static_range(4):
            tl.store(dz + token[:, None] * (4 * H) + i * H + unit, operand(found[i], TF32), mask)
            if bias_terms is not None:
                term = bias_terms + (tl.program_id(0) // tl.cdiv(H, UNITS)).to(tl.int64) * (4 * H) + i * H + units
                total = tl.load(term, (units < H) & (step > 0), 0.0) + tl.sum(tl.where(mask, found[i], 0.0), 0)
                tl.store(term, total, units < H)


@triton.jit(do_not_specialize=["height", "batch"])
def stage(
    source, target, order, height, batch,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, TRANSPOSES: tl.constexpr, TF32: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fills `target` [height, PADDED] with operands and zeros. `order` picks the rows within each `batch` of them."""
    blocks = tl.cdiv(PADDED, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    taken = row
    if order is not None:
        taken = row // batch * batch + tl.minimum(tl.maximum(tl.load(order + row % batch), 0), batch - 1)
    at = column.to(tl.int64) * height + taken if TRANSPOSES else taken * WIDTH + column
    values = tl.load(source + at, (row < height) & (column < WIDTH), 0.0)
    tl.store(target + row * PADDED + column, operand(values, TF32), (row < height) & (column < PADDED))


@triton.jit
def _tile(B, H: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr):
    """The direction, the sequences and the first unit."""
    group, groups = tl.program_id(0) // tl.cdiv(H, UNITS), tl.cdiv(B, ROWS)
    return group // groups, group % groups * ROWS + tl.arange(0, ROWS), tl.program_id(0) % tl.cdiv(H, UNITS) * UNITS


@triton.jit
def _lstm_back(z0, z1, z2, z3, old_c, dh, dc, EXACT: tl.constexpr):
    """The four sums' gradients, and the old c's."""
    i, not_i = sigmoid_pair(z0)
    f, not_f = sigmoid_pair(z1)
    o, not_o = sigmoid_pair(z3)
    g = tanh(z2, EXACT)
    squashed = tanh(f * old_c + i * g, EXACT)
    dc += dh * o * (1 - squashed * squashed)
    return dc * g * i * not_i, dc * old_c * f * not_f, dc * i * (1 - g * g), dh * squashed * o * not_o, dc * f


@triton.jit
def _gru_back(z0, z1, z2, z3, old_h, dh, EXACT: tl.constexpr):
    """The four sums' gradients, and what reaches the old h without passing through W_hh."""
    r, not_r = sigmoid_pair(z0)
    update, not_update = sigmoid_pair(z1)
    n = tanh(z2 + r * z3, EXACT)
    dn = dh * not_update * (1 - n * n)
    return dn * r * not_r * z3, dh * (old_h - n) * update * not_update, dn, dn * r, dh * update
