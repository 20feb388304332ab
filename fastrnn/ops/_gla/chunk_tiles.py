"""What the chunked kernels share: where a chunk lies, how operands are rounded, and sums of gates."""

import triton
import triton.language as tl

from .._runtime.triton_math import INTERPRETED, LOG2E

# exp of this is 0 in fp32. Lower gates are raised to it, since a product with a mask would turn -inf into NaN.
_RESET = tl.constexpr(-128.0)
# fp32 gates are split into two 16-bit parts. This factor keeps those near 0 clear of fp16's subnormals.
_GATE_UNIT = tl.constexpr(256.0)
# The most that mild gates sum to in a chunk. Half of it is 56 bits, which leaves 70 of fp32's exponents to the data.
MILD = tl.constexpr(77.0)
# The [C, C] masks. For each token: the gates through it, those after it, and half the difference of the two. Then, for
# blocks of 2, 4, ... C tokens, the gates between a token and its block's middle.
THROUGH, AFTER, CENTRED, HALVINGS = (tl.constexpr(kind) for kind in range(4))
RUN_TIME = ["N", "T", "H", "head_first", "reverse"]


@triton.jit
def find_sequence(offsets, n, T, C: tl.constexpr):
    """Sequence n's first token, its length, and the number of its first chunk."""
    if offsets is None:
        start, length, first_chunk = n.to(tl.int64) * T, T, n * tl.cdiv(T, C)
    else:
        start = tl.load(offsets + n).to(tl.int64)
        length = (tl.load(offsets + n + 1) - start).to(tl.int32)
        first_chunk = (start // C).to(tl.int32) + n  # No earlier sequence's chunks reach this far.
    return start, length, first_chunk


@triton.jit
def find_tokens(start, length, head, T, H, head_first, reverse):
    """The row of a sequence's first step in a [·, features] view, and the rows from one step to the next."""
    stride = tl.where(head_first != 0, 1, H)
    row = start * H + head.to(tl.int64) * tl.where(head_first != 0, T, 1)
    return row + (reverse * (length - 1)).to(tl.int64) * stride, (1 - 2 * reverse) * stride


@triton.jit
def find_chunk(slot, offsets, N, T, H, head_first, reverse, C: tl.constexpr):
    """As find_tokens, for slot = chunk·H + head, and the steps left from there: none between packed sequences."""
    chunk = slot // H
    if offsets is None:
        n = chunk // tl.cdiv(T, C)
    else:
        n, above = 0, N
        while above - n > 1:
            middle = (n + above) // 2
            reached = find_sequence(offsets, middle, T, C)[2] <= chunk
            n, above = tl.where(reached, middle, n), tl.where(reached, above, middle)
    start, length, first_chunk = find_sequence(offsets, n, T, C)
    row, stride = find_tokens(start, length, slot % H, T, H, head_first, reverse)
    done = (chunk - first_chunk) * C
    return row + done.to(tl.int64) * stride, stride, tl.where(done < 0, 0, length - done)


@triton.jit
def tile(row, stride, left, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr, C: tl.constexpr):
    """[C, BLOCK] of a tensor with WIDTH features: a 64-bit base, 32-bit offsets from it, and a mask."""
    i, feature = tl.arange(0, C)[:, None], first + tl.arange(0, BLOCK)[None, :]
    return row * WIDTH, i * stride * WIDTH + feature, (i < left) & (feature < WIDTH)


@triton.jit
def load(tensor, place):
    base, at, live = place
    x = tl.load(tensor + base + at, live, other=0.0)
    return x.to(tl.float32) if x.dtype.primitive_bitwidth == 64 else x


@triton.jit
def either(q, k, place, reads):
    """Queries in some rows and keys in the others. Loading them anew costs less than the registers to keep them."""
    if q.dtype == k.dtype:
        x = load(tl.where(reads, q, k), place)
    else:
        x = tl.where(reads, load(q, place).to(tl.float32), load(k, place).to(tl.float32))
    return x


@triton.jit
def store(tensor, place, x):
    base, at, live = place
    tl.store(tensor + base + at, x, live)


@triton.jit
def store_transposed(tensor, place, x):
    store(tensor, place, x.to(tensor.dtype.element_ty).T)


@triton.jit
def rounded(x, PRECISION: tl.constexpr):
    """An operand for `product`. Left to themselves, tensor cores would truncate to tf32, which biases sums."""
    if PRECISION == "bf16":
        if x.dtype == tl.float32:
            # With .to(), a value that is widened again is converted alone, at an eighth of the rate.
            result = tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
        else:
            result = x.to(tl.bfloat16)
    elif PRECISION == "tf32x3" or x.dtype.primitive_bitwidth == 16:
        result = x.to(tl.float32)
    elif INTERPRETED:
        result = ((x.to(tl.float32).to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    else:
        result = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x.to(tl.float32)], tl.float32, True, 1)
    return result


@triton.jit
def product(a, b, total, PRECISION: tl.constexpr):
    return tl.dot(a, b, total, input_precision="tf32x3" if PRECISION == "tf32x3" else "tf32")


@triton.jit
def finished(total):
    """Ends a loop's products before its next loads start.

    On Hopper, Triton lets those overwrite an operand that is still in use, if the loop also reads it outside a product.
    """
    return total if INTERPRETED else tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, False, 1)


@triton.jit
def load_gates(g, place):
    """Missing gates are 0."""
    return tl.zeros(place[1].shape, tl.float16) if g is None else load(g, place)


@triton.jit
def clamped(gates):
    """NaN stays NaN."""
    if gates.dtype == tl.bfloat16:
        # Triton would widen each to compare it. 0xC300 is _RESET.
        clamp: tl.constexpr = "{ .reg .b32 low; mov.b32 low, 0xC300C300; max.NaN.bf16x2 $0, $1, low; }"
        result = tl.inline_asm_elementwise(clamp, "=r,r", [gates], tl.bfloat16, True, 2)
    else:
        result = tl.where(gates < _RESET, _RESET, gates).to(gates.dtype)
    return result


@triton.jit
def _weigh(weights, part, total, TOKENS_LAST: tl.constexpr):
    return tl.dot(part, weights.T, total) if TOKENS_LAST else tl.dot(weights, part, total)


@triton.jit
def gate_sums(weights, gates, TOKENS_LAST: tl.constexpr):
    """Each token's weighted sum of the gates, in bits. `weights` is [token, gate]."""
    if gates.dtype.primitive_bitwidth == 16:
        sums = _weigh(weights, gates.to(weights.dtype), None, TOKENS_LAST) * LOG2E
    else:
        high = (gates * _GATE_UNIT).to(weights.dtype)
        low = (gates * _GATE_UNIT - high.to(tl.float32)).to(weights.dtype)
        sums = _weigh(weights, high, _weigh(weights, low, None, TOKENS_LAST), TOKENS_LAST) * (LOG2E / _GATE_UNIT)
    return sums


@triton.constexpr_function
def count_halvings(C):
    return C.bit_length() - 1


@triton.jit
def is_mild(total, limit, PRECISION: tl.constexpr):
    """Large exponents that cancel cost a few bits, which full precision cannot spare."""
    return False if PRECISION == "tf32x3" else tl.max(tl.abs(total)) < limit


@triton.jit
def fill_masks(masks, C: tl.constexpr):
    """One mask a program. Loading one costs a tenth of the instructions that building it does."""
    kind, token, gate = tl.program_id(0), tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    half = 1 << tl.maximum(kind - HALVINGS, 0)
    ones = ((token & -half) == (gate & -half)) & ((gate <= token) == ((token & half) != 0))
    ones = tl.where(kind == AFTER, gate > token, tl.where(kind < HALVINGS, gate <= token, ones))
    tl.store(masks + (kind * C + token) * C + gate, ones.to(tl.float32) - tl.where(kind == CENTRED, 0.5, 0.0))


@triton.jit
def mask(masks, kind, C: tl.constexpr):
    return tl.load(masks + kind * (C * C) + (tl.arange(0, C)[:, None] * C + tl.arange(0, C)[None, :]))


@triton.jit
def across_border(i, j, half):
    """Whether two tokens lie in opposite halves of one block of 2·half."""
    return ((i & -half) ^ half) == (j & -half)
