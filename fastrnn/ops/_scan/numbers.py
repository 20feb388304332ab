"""Real or complex numbers inside a kernel, as tuples of one or two fp32 tensors."""

import triton
import triton.language as tl


@triton.jit
def times(a, b):
    if len(a) == 2:
        product = (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0])
    else:
        product = (a[0] * b[0],)
    return product


@triton.jit
def advance(a, h, x):
    """a·h + x, ordered so that it is all fused multiply-adds."""
    if len(a) == 2:
        state = (x[0] + a[0] * h[0] - a[1] * h[1], x[1] + a[0] * h[1] + a[1] * h[0])
    else:
        state = (x[0] + a[0] * h[0],)
    return state


@triton.jit
def plus(a, b):
    return (a[0] + b[0], a[1] + b[1]) if len(a) == 2 else (a[0] + b[0],)


@triton.jit
def scaled(a, factor):
    return (a[0] * factor, a[1] * factor) if len(a) == 2 else (a[0] * factor,)


@triton.jit
def conj(a):
    return (a[0], -a[1]) if len(a) == 2 else a


@triton.jit
def inner(a, b):
    """Re(a·conj(b))."""
    return a[0] * b[0] + a[1] * b[1] if len(a) == 2 else a[0] * b[0]


@triton.jit
def kept(mask, a):
    """a where mask holds, else 0."""
    return (tl.where(mask, a[0], 0.0), tl.where(mask, a[1], 0.0)) if len(a) == 2 else (tl.where(mask, a[0], 0.0),)


@triton.jit
def constant(real: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr):
    value = tl.full((ROWS, WIDTH), real, tl.float32)
    return (value, tl.zeros_like(value)) if PARTS == 2 else (value,)


@triton.jit
def load_interleaved(pointers, mask, PARTS: tl.constexpr):
    """From [rows, width·PARTS] addresses. Masked entries are 0."""
    return split_parts(tl.load(pointers, mask, other=0.0).to(tl.float32), PARTS)


@triton.jit
def split_parts(values, PARTS: tl.constexpr):
    if PARTS == 2:
        real, imag = tl.split(tl.reshape(values, (values.shape[0], values.shape[1] // 2, 2)))
        number = (real, imag)
    else:
        number = (values,)
    return number


@triton.jit
def store_interleaved(pointers, a, mask):
    values = tl.reshape(tl.join(a[0], a[1]), (a[0].shape[0], a[0].shape[1] * 2)) if len(a) == 2 else a[0]
    tl.store(pointers, values, mask)
