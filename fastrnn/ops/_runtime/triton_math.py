"""Elementary functions for kernels."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

# The interpreter has no libdevice; its own exp is NumPy's, which is as accurate.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def exp(x):
    """Accurate for any x. tl.exp's relative error grows with |x|."""
    return tl.exp(x) if INTERPRETED else libdevice.exp(x)


@triton.jit
def expm1(x):
    return (tl.exp(x.to(tl.float64)) - 1).to(tl.float32) if INTERPRETED else libdevice.expm1(x)


@triton.jit
def reciprocal(x):
    """One instruction, good to 1 ulp for normal x; a division adds several more to cover denormals."""
    if INTERPRETED:
        result = 1 / x
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result


@triton.jit
def sigmoid_pair(x):
    """sigmoid(x) and sigmoid(-x) from one exponential, neither by subtraction from 1."""
    small = tl.exp2(tl.abs(x) * -LOG2E)
    large = reciprocal(1 + small)
    small *= large
    return tl.where(x >= 0, large, small), tl.where(x >= 0, small, large)


@triton.jit
def tanh(x, EXACT: tl.constexpr):
    """The hardware's own is good to 2⁻¹¹."""
    if INTERPRETED:
        result = (1 - 2 / (tl.exp(2 * x.to(tl.float64)) + 1)).to(tl.float32)
    elif EXACT:
        result = libdevice.tanh(x)
    else:
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    return result
