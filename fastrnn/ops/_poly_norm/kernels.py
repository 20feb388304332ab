"""PolyNorm on ROWS rows a program, in two sweeps: one for the rows' sums, and one for the results.

A sweep takes CHUNKS tiles of [LANES, ROWS, VECTOR]; Triton gives neighbouring threads to the first axis. The last lies
within a thread and is summed at once, so threads exchange their sums only once for each row.
With HOLD the tiles stay in registers. Otherwise they are read again, last first, while they may still be in L2.
"""

import triton
import triton.language as tl

from .._runtime.triton_math import INTERPRETED


@triton.jit
def _tile(rows, W: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr):
    """Rows past the end repeat the last one, results and all. Masking them takes a third more registers."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[None, :, None]
    lane, element = tl.arange(0, LANES)[:, None, None], tl.arange(0, VECTOR)[None, None, :]
    if W % VECTOR == 0:
        column = lane * VECTOR + element
    else:  # Rows of an odd width are read element by element, so neighbouring lanes take neighbouring ones.
        column = element * LANES + lane
    live = (row < rows) | (ROWS == 1)
    return tl.where(live, row, rows - 1), column, live


@triton.jit
def _chunk(column, index):
    return column + tl.cast(index, tl.int64) * column.numel


@triton.jit
def _locate(tensor, layout, row, W: tl.constexpr):
    """Where each row starts, and the stride of its columns. launch.py describes `layout`."""
    if layout is None:
        return tensor + row * W, 1
    else:
        sizes, strides, column_stride = layout
        for axis in tl.static_range(len(sizes)):
            tensor += row % sizes[axis] * strides[axis]
            row //= sizes[axis]
        return tensor + row * strides[len(sizes)], column_stride


@triton.jit
def _load(start, stride, column, W: tl.constexpr, POLICY: tl.constexpr):
    return tl.load(start + column * stride, column < W, other=0.0, eviction_policy=POLICY)


@triton.jit
def _held(tile):
    """Hides that a tile is one already used. Its fp32 form would be kept otherwise, in twice the registers."""
    if not INTERPRETED and tile.dtype.primitive_bitwidth == 16:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tile.dtype, False, 2)
    return tile


@triton.jit
def _load_weight(weight):
    return tl.load(weight + 2).to(tl.float32), tl.load(weight + 1).to(tl.float32), tl.load(weight).to(tl.float32)


@triton.jit
def _add(total, terms):
    return total + tl.sum(terms, 2, keep_dims=True)


@triton.jit
def _add_triples(a, b, c, d, e, f):
    return a + d, b + e, c + f


@triton.jit
def _add_quadruples(a, b, c, d, e, f, g, h):
    return a + e, b + f, c + g, d + h


@triton.jit
def _add_squares(sums, x):
    """Of x, x² and x³."""
    x = x.to(tl.float32)
    x_2 = x * x
    x_3 = x_2 * x
    return _add(sums[0], x_2), _add(sums[1], x_2 * x_2), _add(sums[2], x_3 * x_3)


@triton.jit
def _add_moments(sums, x, dy):
    """dy·x^p, for p from 0 to 3."""
    x, dy = x.to(tl.float32), dy.to(tl.float32)
    return _add(sums[0], dy), _add(sums[1], dy * x), _add(sums[2], dy * x * x), _add(sums[3], dy * x * x * x)


@triton.jit
def _output(x, c):
    x = x.to(tl.float32)
    return ((c[3] * x + c[2]) * x + c[1]) * x + c[0]


@triton.jit
def _input_gradient(x, dy, c, k, r_2):
    """The second polynomial is in z_2 rather than x², where its coefficients would underflow for large x."""
    x = x.to(tl.float32)
    z_2 = x * r_2 * x
    return dy.to(tl.float32) * ((c[2] * x + c[1]) * x + c[0]) - x * ((k[2] * z_2 + k[1]) * z_2 + k[0])


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["weight", "bias"])
def poly_norm_forward(
    x, weight, bias, y, r, x_layout, rows, eps,
    W: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, CHUNKS: tl.constexpr,
    HOLD: tl.constexpr,
):  # fmt: skip
    row, column, _ = _tile(rows, W, ROWS, LANES, VECTOR)
    x, stride = _locate(x, x_layout, row, W)
    w_1, w_2, w_3 = _load_weight(weight)
    shift = tl.load(bias).to(tl.float32)

    zero = tl.zeros((LANES, ROWS, 1), tl.float32)
    sums, tiles = (zero, zero, zero), ()
    if HOLD:
        for chunk in tl.static_range(CHUNKS):
            tiles += (_load(x, stride, _chunk(column, chunk), W, ""),)
        for chunk in tl.static_range(CHUNKS):
            sums = _add_squares(sums, tiles[chunk])
    else:
        for chunk in range(CHUNKS):
            sums = _add_squares(sums, _load(x, stride, _chunk(column, chunk), W, "evict_last"))
    sums = tl.reduce(sums, 0, _add_triples, keep_dims=True)
    r_1, r_2, r_3 = tl.rsqrt(sums[0] / W + eps), tl.rsqrt(sums[1] / W + eps), tl.rsqrt(sums[2] / W + eps)

    c = shift, w_1 * r_1, w_2 * r_2, w_3 * r_3
    if HOLD:
        for chunk in tl.static_range(CHUNKS):
            at = _chunk(column, chunk)
            tl.store(y + row * W + at, _output(_held(tiles[chunk]), c), at < W)
    else:
        for chunk in range(CHUNKS):
            at = _chunk(column, CHUNKS - 1 - chunk)
            tl.store(y + row * W + at, _output(_load(x, stride, at, W, "evict_first"), c), at < W)
    tl.store(r + row * 3, r_1)
    tl.store(r + row * 3 + 1, r_2)
    tl.store(r + row * 3 + 2, r_3)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["weight"])
def poly_norm_backward(
    x, weight, r, dy, dx, partials, x_layout, dy_layout, rows,
    W: tl.constexpr, ROWS: tl.constexpr, LANES: tl.constexpr, VECTOR: tl.constexpr, CHUNKS: tl.constexpr,
    HOLD: tl.constexpr,
):  # fmt: skip
    """Each program also writes a column of `partials`: its share of dweight and dbias."""
    row, column, live = _tile(rows, W, ROWS, LANES, VECTOR)
    x, x_stride = _locate(x, x_layout, row, W)
    dy, dy_stride = _locate(dy, dy_layout, row, W)
    w_1, w_2, w_3 = _load_weight(weight)
    r += row * 3
    r_1, r_2, r_3 = tl.load(r), tl.load(r + 1), tl.load(r + 2)

    zero = tl.zeros((LANES, ROWS, 1), tl.float32)
    sums, tiles = (zero, zero, zero, zero), ()
    if HOLD:
        for chunk in tl.static_range(CHUNKS):
            at = _chunk(column, chunk)
            tiles += ((_load(x, x_stride, at, W, ""), _load(dy, dy_stride, at, W, "")),)
        for chunk in tl.static_range(CHUNKS):
            sums = _add_moments(sums, tiles[chunk][0], tiles[chunk][1])
    else:
        for chunk in range(CHUNKS):
            at = _chunk(column, chunk)
            pair = _load(x, x_stride, at, W, "evict_last"), _load(dy, dy_stride, at, W, "evict_last")
            sums = _add_moments(sums, pair[0], pair[1])
    sums = tl.reduce(sums, 0, _add_quadruples, keep_dims=True)
    dw_1, dw_2, dw_3 = sums[1] * r_1, sums[2] * r_2, sums[3] * r_3  # Σ dy·z_p

    c = w_1 * r_1, 2 * w_2 * r_2, 3 * w_3 * r_3
    k = dw_1 / W * c[0] * r_1, dw_2 / W * c[1], dw_3 / W * (c[2] / r_2) * (r_3 / r_2)
    if HOLD:
        for chunk in tl.static_range(CHUNKS):
            at = _chunk(column, chunk)
            result = _input_gradient(_held(tiles[chunk][0]), _held(tiles[chunk][1]), c, k, r_2)
            tl.store(dx + row * W + at, result, at < W)
    else:
        for chunk in range(CHUNKS):
            at = _chunk(column, CHUNKS - 1 - chunk)
            pair = _load(x, x_stride, at, W, "evict_first"), _load(dy, dy_stride, at, W, "evict_first")
            tl.store(dx + row * W + at, _input_gradient(pair[0], pair[1], c, k, r_2), at < W)
    shares = dw_3, dw_2, dw_1, sums[0]
    for index in tl.static_range(4):
        share = tl.sum(tl.where(live, shares[index], 0.0))
        tl.store(partials + index * tl.num_programs(0).to(tl.int64) + tl.program_id(0), share)


@triton.jit(do_not_specialize=["count"])
def poly_norm_totals(partials, dweight, dbias, count, BLOCK: tl.constexpr):
    """Each of four programs sums a row of `partials`, always in the same order."""
    index = tl.program_id(0)
    partials += index.to(tl.int64) * count
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sums += tl.load(partials + at, at < count, other=0.0)
    total = tl.sum(sums)
    tl.store(dweight + index, total, index < 3)
    tl.store(dbias, total, index == 3)
