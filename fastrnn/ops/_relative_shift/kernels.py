"""The shift from x to y or, with BACKWARD, from dy to dx. The target is contiguous."""

import triton
import triton.language as tl


@triton.jit
def _divmod(n, divisor, multiplier, shift):
    """Given the divisor's reciprocal in fixed point, this takes three instructions, where a division takes twelve."""
    if multiplier is None:
        quotient = n // divisor
    else:
        quotient = (n.to(tl.uint32).to(tl.uint64) * multiplier.to(tl.uint32) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, n - quotient * divisor


@triton.jit(
    do_not_specialize=["count", "Q", "size", "size_multiplier", "size_shift", "period", "multiplier", "shift"],
    do_not_specialize_on_alignment=["source"],
)
def shift_elements(
    source, target, count, Q, size, size_multiplier, size_shift, period, multiplier, shift, strides,
    BLOCK: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """The equation, for each of `count` elements. `size` is Q·R, and `period` is R + 1 or, with BACKWARD, R.

    The multipliers are None where indices need 64 bits, and `strides` for a contiguous source.
    """
    at = tl.program_id(0).to(tl.int64 if multiplier is None else tl.int32) * BLOCK + tl.arange(0, BLOCK)
    b, n = _divmod(at, size, size_multiplier, size_shift)
    # In its flattened matrix the target is at n, and the source at n + distance.
    if BACKWARD:
        distance = _divmod(n, period, multiplier, shift)[0] + 1 - Q
        kept = n + distance >= 0
        i, j = _divmod(n + distance, period, multiplier, shift)
    else:
        r, c = _divmod(n + Q, period, multiplier, shift)
        distance, kept, i, j = Q - 1 - r, c > 0, r, c - 1
    if strides is None:
        source += at + distance
    else:
        source += b.to(tl.int64) * strides[0] + i.to(tl.int64) * strides[1] + j.to(tl.int64) * strides[2]
    tl.store(target + at, tl.load(source, kept & (at < count), other=0.0), at < count)


@triton.jit
def _copy_vectors(source, target, offset, start, count, first, VECTORS: tl.constexpr, VECTOR: tl.constexpr):
    """Of `count` vectors in each row, from any `offset` to an aligned `start`, copies VECTORS from the `first` on.

    Misaligned accesses would be one element wide, so each vector is cut out of two aligned ones.
    """
    # Rows are the middle axis, because Triton gives neighbouring threads to the first.
    vector = first + tl.arange(0, VECTORS)[:, None, None]
    offset, start, live = offset[None, :], start[None, :], vector < count[None, :, None]
    word = 2 * vector + tl.arange(0, 2)[None, None, :]
    source = source.to(tl.pointer_type(tl.uint64)) + (offset // VECTOR * 2)[:, :, None] + word
    a, b = tl.split(tl.load(source, live))
    c, d = tl.split(tl.load(source + 2, live))
    bits = (offset % VECTOR).to(tl.uint32) * (128 // VECTOR)
    a, b, c = tl.where(bits < 64, a, b), tl.where(bits < 64, b, c), tl.where(bits < 64, c, d)
    bits %= 64
    # A shift by all 64 bits is undefined, so the left one is made in two steps.
    words = tl.join(a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits))
    tl.store(target.to(tl.pointer_type(tl.uint64)) + (start // VECTOR * 2)[:, :, None] + word, words, live)


@triton.jit(do_not_specialize=["rows", "Q", "R", "blocks", "batch_stride", "row_stride"])
def shift_rows(
    source, target, rows, Q, R, blocks, batch_stride, row_stride,
    ROWS: tl.constexpr, VECTORS: tl.constexpr, VECTOR: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Row r of x lies in the flattened y from r·(R + 1) + 1 - Q on, behind a zero. What falls before 0 is dropped.

    So either direction copies one contiguous run for each row, and writes at most one zero. A program takes ROWS
    runs, and one of their `blocks` of VECTORS vectors. VECTOR is the number of elements in 16 bytes.
    """
    block = tl.program_id(0) % blocks
    # In the type of `rows`, which mostly spares a division in 64 bits.
    row = (tl.program_id(0) // blocks).to(rows.dtype) * ROWS + tl.arange(0, ROWS)
    b, r = (row // Q).to(tl.int64), (row % Q).to(tl.int64)
    position = r * R + r + 1 - Q
    in_y, in_row = tl.maximum(position, 0), tl.maximum(-position, 0)
    length = tl.where(row < rows, R - in_row, 0)
    if BACKWARD:
        start, offset = (b * Q + r) * R + in_row, b * batch_stride + in_y
        # What was dropped is the start of the flattened x, and shorter than Q, so each row can zero one element.
        zero, has_zero = b * Q * R + r, r + row % Q // R + 1 < Q
    else:
        start, offset = b * Q * R + in_y, b * batch_stride + r * row_stride + in_row
        zero, has_zero = start - 1, position > 0
    tl.store(target + zero, 0.0, has_zero & (row < rows) & (block == 0))

    # Both ends of a run go element by element, and are long enough that no vector reads beyond it.
    head = VECTOR + (-start & (VECTOR - 1))
    count = tl.maximum(length - head - VECTOR, 0) // VECTOR
    k = tl.arange(0, 4 * VECTOR)[None, :]
    k = tl.where(k < head[:, None], k, k + count[:, None] * VECTOR)
    in_ends = (k < length[:, None]) & (block == 0)
    ends = tl.load(source + offset[:, None] + k, in_ends)
    _copy_vectors(source, target, offset + head, start + head, count, block.to(tl.int64) * VECTORS, VECTORS, VECTOR)
    tl.store(target + start[:, None] + k, ends, in_ends)
