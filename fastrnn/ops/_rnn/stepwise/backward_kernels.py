"""One step of backward, between two products. Programs and `carried` are as in forward_kernels.py."""

import triton
import triton.language as tl

from ..._runtime.triton_math import sigmoid_pair, tanh
from .tiles import (
    inverse,
    load,
    magnitude,
    row_of,
    scale_to_fit,
    sequences_of,
    tile_of,
    tokens_at,
    wait_for_inputs,
    wait_for_last_step,
)


@triton.jit(do_not_specialize=["step", "T", "B", "tokens", "dz_rows", "batch"])
def backward_step(
    rows, dy, dh_n, dc_n, dh0, dc0, order, layout, dz, carried, operand, product, dz_scales, w_scales,
    step, T, B, tokens, dz_rows, batch,
    LSTM: tl.constexpr, D: tl.constexpr, H: tl.constexpr, ROW: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr,
    EXACT: tl.constexpr, OVERLAPS: tl.constexpr, DZ_WIDTH: tl.constexpr, OPERAND_WIDTH: tl.constexpr,
    PRODUCT_WIDTH: tl.constexpr,
):  # fmt: skip
    """`product` is the last step's `operand` times W_hh, for each direction and sequence.

    With scales, a program has all the units. A step after a sequence's last gives its dh0.
    `batch` is dy's, for `row_of`.
    """
    wait_for_inputs(step, OVERLAPS)
    direction, sequence, first_unit = tile_of(B, H, ROWS, UNITS)
    lengths, places = sequences_of(sequence, layout, order, T, B)
    t, onward = T - 1 - step - direction * (T - 1 - 2 * step), 2 * direction - 1
    token, live = tokens_at(t, sequence, lengths, layout, T, B)
    earlier, was_live = tokens_at(t - onward, sequence, lengths, layout, T, B)
    is_last = (t + onward < 0) | (t + onward >= lengths)
    direction, unit = direction.to(tl.int64), (first_unit + tl.arange(0, UNITS))[None, :]
    mask, carries = live[:, None] & (unit < H), was_live[:, None] & (unit < H)
    own, at_given = (direction * B + sequence)[:, None], (direction * B + places)[:, None] * H + unit

    at = (direction * tokens + token)[:, None] * ROW + unit
    z0, z1, z2 = load(rows, at, mask), load(rows, at + H, mask), load(rows, at + 2 * H, mask)
    z3, state = load(rows, at + 3 * H, mask), load(rows, at + 4 * H, mask)
    in_dy = row_of(token, tokens, batch)
    from_outside = load(dy, (in_dy[:, None] * D + direction) * H + unit, mask) + load(dh_n, at_given, mask & ~carries)
    direct = load(dc_n, at_given, mask & ~carries)

    wait_for_last_step(OVERLAPS)
    direct += load(carried, own * H + unit, carries)
    dh = load(product, own * PRODUCT_WIDTH + unit, carries)
    if dz_scales is not None:
        dz_scales += direction * dz_rows
        dh = dh * load(w_scales, direction * H + unit, unit < H) * load(dz_scales, earlier, was_live)[:, None]
    if not LSTM:
        dh += direct
    if dh0 is not None:
        tl.store(dh0 + at_given, dh, carries & ~mask)
    if LSTM:
        found = _lstm_back(z0, z1, z2, z3, state, dh + from_outside, direct, EXACT)
    else:
        found = _gru_back(z0, z1, z2, z3, state, dh + from_outside, EXACT)
    tl.store(carried + own * H + unit, found[4], mask)
    if dc0 is not None:
        tl.store(dc0 + at_given, found[4], mask & is_last[:, None])

    if dz_scales is not None:
        largest = tl.maximum(magnitude(found[0]), magnitude(found[1]))
        largest = tl.maximum(largest, tl.maximum(magnitude(found[2]), magnitude(found[3])))
        scale = scale_to_fit(tl.max(largest, 1))
        tl.store(dz_scales + token, scale, live)
    dz += (direction * dz_rows + token)[:, None] * DZ_WIDTH + unit
    for i in tl.static_range(4):
        part = found[i] if dz_scales is None else found[i] * inverse(scale)[:, None]
        tl.store(dz + i * H, part, mask)
        if operand is not None and (LSTM or i != 2):
            tl.store(operand + own * OPERAND_WIDTH + (i if LSTM or i < 2 else 2) * H + unit, part, mask)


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
