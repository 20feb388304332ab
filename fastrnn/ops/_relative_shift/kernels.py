"""Row r of x lies in the flattened y from r·(R + 1) + 1 - Q on, behind a zero. What falls before 0 is dropped.

So either direction copies one run of elements for each row, and writes at most one zero.
"""

import triton
import triton.language as tl


@triton.jit
def _copy_vectors(source, target, offset, start, count, vector, VECTOR: tl.constexpr):
    """Copies `count` vectors of 16 bytes from any `offset` to an aligned `start`, in elements.

    Misaligned accesses would be one element wide, so each vector is cut out of two aligned ones.
    """
    word = 2 * vector[:, :, None] + tl.arange(0, 2)[None, None, :]
    live = (vector < count)[:, :, None]
    source = source.to(tl.pointer_type(tl.uint64)) + (offset // VECTOR * 2)[:, :, None] + word
    a, b = tl.split(tl.load(source, live))
    c, d = tl.split(tl.load(source + 2, live))
    bits = (offset % VECTOR).to(tl.uint32) * (128 // VECTOR)
    a, b, c = tl.where(bits < 64, a, b), tl.where(bits < 64, b, c), tl.where(bits < 64, c, d)
    bits %= 64
    # A shift by all 64 bits is undefined, so the left one is made in two steps.
    words = tl.join(a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits))
    tl.store(target.to(tl.pointer_type(tl.uint64)) + (start // VECTOR * 2)[:, :, None] + word, words, live)


@triton.jit(do_not_specialize=["rows", "Q", "R", "blocks", "batch_stride", "row_stride", "wrap"])
def shift_kernel(
    source, target, rows, Q, R, blocks, batch_stride, row_stride, column_stride, wrap,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """Copies x to y, or dy to dx, in tiles of ROWS runs and one of their `blocks` of COLUMNS.

    VECTOR is the number of elements in 16 bytes where the source's runs are contiguous, and else 1. `wrap` is the
    gap between the rows of dy, if there is one: a run spans two of them.
    """
    block = tl.program_id(0) % blocks
    # In the type of `rows`, since a division in 64 bits takes five times as long.
    row = (tl.program_id(0) // blocks).to(rows.dtype) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows
    b, r = (row // Q).to(tl.int64), (row % Q).to(tl.int64)
    position = r * R + r + 1 - Q
    in_y, in_row = tl.maximum(position, 0), tl.maximum(-position, 0)
    length = tl.where(live, R - in_row, 0)

    if BACKWARD:
        start, offset = (b * Q + r) * R + in_row, b * batch_stride + in_y * column_stride
        if wrap is not None:
            offset += in_y // R * wrap
        # What was dropped is the start of the flattened x, and shorter than Q, so each row can zero one element.
        zero, has_zero = b * Q * R + r, r + (row % Q) // R + 1 < Q
    else:
        start, offset = b * Q * R + in_y, b * batch_stride + r * row_stride + in_row * column_stride
        zero, has_zero = start - 1, position > 0
    tl.store(target + zero, 0.0, live & has_zero & (block == 0))

    if VECTOR == 1:
        k = block.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        offset += k * column_stride
        if wrap is not None:
            offset += tl.where(k < R - in_y % R, 0, wrap)
        tl.store(target + start + k, tl.load(source + offset, k < length), k < length)
    else:
        # Both ends of a run go element by element, and are long enough that no vector reads beyond it.
        head = VECTOR + (-start & (VECTOR - 1))
        count = tl.maximum(length - head - VECTOR, 0) // VECTOR
        k = tl.arange(0, 4 * VECTOR)[None, :]
        in_head = k < head
        k = tl.where(in_head, k, k + count * VECTOR)
        in_ends = (k < length) & (block == 0)
        ends = tl.load(source + offset + k, in_ends)
        vector = block.to(tl.int64) * (COLUMNS // VECTOR) + tl.arange(0, COLUMNS // VECTOR)[None, :]
        _copy_vectors(source, target, offset + head, start + head, count, vector, VECTOR)
        tl.store(target + start + k, ends, in_ends)
