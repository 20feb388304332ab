"""The work around the products of gradients.py."""

import triton
import triton.language as tl

from .tiles import inverse, load, magnitude, row_of, scale_to_fit


@triton.jit(do_not_specialize=["batch", "tokens", "dz_rows", "span", "spans"])
def stage_factors(
    x, rows, dz_scales, largest, factors, scales, batch, tokens, dz_rows, span, spans,
    INPUTS: tl.constexpr, H: tl.constexpr, OLD_H: tl.constexpr, ROW: tl.constexpr, X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, MOST_SPANS: tl.constexpr,
):  # fmt: skip
    """`factors` [D, tokens, WIDTH] is x, the old h and a 1, times the token's scale of dz. Each column has a scale.

    Without `factors`, this finds `largest` [D, spans, WIDTH] for that. A program has one span of the tokens.
    """
    X_BLOCKS: tl.constexpr = (X_WIDTH + COLUMNS - 1) // COLUMNS
    BLOCKS: tl.constexpr = X_BLOCKS + (WIDTH - X_WIDTH + COLUMNS - 1) // COLUMNS
    block, piece = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    direction, first = (piece // spans).to(tl.int64), (piece % spans).to(tl.int64) * span
    is_x = block < X_BLOCKS
    column = tl.multiple_of(tl.where(is_x, block, block - X_BLOCKS) * COLUMNS, COLUMNS) + tl.arange(0, COLUMNS)[None, :]
    place, has_place = column + tl.where(is_x, 0, X_WIDTH), column < tl.where(is_x, X_WIDTH, WIDTH - X_WIDTH)
    if factors is not None:
        other = tl.arange(0, MOST_SPANS)[:, None]
        found = load(largest, (direction * spans + other) * WIDTH + place, (other < spans) & has_place)
        scale = scale_to_fit(tl.max(found, 0))[None, :]
        tl.store(scales + direction * WIDTH + place, scale, has_place & (first == 0))

    so_far = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, span, ROWS):
        token = first + start + tl.arange(0, ROWS)[:, None]
        is_real = token < tokens
        values = load(x, row_of(token, tokens, batch) * INPUTS + column, is_real & is_x & (column < INPUTS))
        values += load(rows, (direction * tokens + token) * ROW + OLD_H + column, is_real & ~is_x & (column < H))
        values = tl.where(~is_x & (column == H), 1.0, values) * load(dz_scales, direction * dz_rows + token, is_real)
        if factors is None:
            so_far = tl.maximum(so_far, magnitude(values))
        else:
            tl.store(
                factors + (direction * tokens + token) * WIDTH + place, values * inverse(scale), is_real & has_place
            )
    if factors is None:
        tl.store(largest + piece.to(tl.int64) * WIDTH + place, tl.max(so_far, 0)[None, :], has_place)


@triton.jit(do_not_specialize=["direction"])
def cut_weights(
    product, scales, dw_ih, dw_hh, db_ih, db_hh, direction,
    GATES: tl.constexpr, INPUTS: tl.constexpr, H: tl.constexpr, X_WIDTH: tl.constexpr, WIDTH: tl.constexpr,
    ONES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row of each gradient, from `product`, which is dzᵀ·factors. A GRU's fourth sum is n's hidden part."""
    row, scales = tl.program_id(0).to(tl.int64), scales + direction * WIDTH
    of_x, of_h = product + row * WIDTH, product + (row + (4 - GATES) * H * (row >= 2 * H)) * WIDTH
    if dw_ih is not None:
        for start in range(0, INPUTS, COLUMNS):
            k = start + tl.arange(0, COLUMNS)
            tl.store(dw_ih + row * INPUTS + k, load(of_x, k, k < INPUTS) * load(scales, k, k < INPUTS), k < INPUTS)
        for start in range(0, H, COLUMNS):
            k = start + tl.arange(0, COLUMNS)
            tl.store(dw_hh + row * H + k, load(of_h, X_WIDTH + k, k < H) * load(scales, X_WIDTH + k, k < H), k < H)
    if db_ih is not None:
        tl.store(db_ih + row, tl.load(of_x + ONES) * tl.load(scales + ONES))
        tl.store(db_hh + row, tl.load(of_h + ONES) * tl.load(scales + ONES))


@triton.jit(do_not_specialize=["tokens", "dz_rows"])
def join_directions(
    products, dz_scales, w_scales, dx, tokens, dz_rows,
    D: tl.constexpr, INPUTS: tl.constexpr, X_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(INPUTS, COLUMNS)
    token = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask, total = (token < tokens) & (column < INPUTS), tl.zeros((ROWS, COLUMNS), tl.float32)
    for direction in tl.static_range(D):
        term = load(products, (token + direction * tokens) * X_WIDTH + column, mask)
        term *= load(w_scales, direction * INPUTS + column, column < INPUTS)
        total += term * load(dz_scales, token + direction * dz_rows, token < tokens)
    tl.store(dx + token * INPUTS + column, total, mask)
