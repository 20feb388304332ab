"""The activations of reference.ACTIVATIONS, for kernels."""

import triton
import triton.language as tl

from .._runtime.triton_math import exp, expm1, sigmoid_pair


@triton.jit
def activate(x, ACT: tl.constexpr):
    """Returns the value and the slope. The compiler drops whichever goes unused."""
    if ACT == "silu":
        on, off = sigmoid_pair(x)
        value = x * on
        slope = on + value * off
    elif ACT == "gelu":
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * cdf, cdf + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACT == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)
    elif ACT == "leak":
        slope = tl.where(x > 0, 1.0, 0.01)
        value = x * slope
    elif ACT == "sigmoid":
        value, off = sigmoid_pair(x)
        slope = value * off
    elif ACT == "exp":
        value = exp(x)
        slope = value
    elif ACT == "none":
        value, slope = x, tl.full(x.shape, 1, tl.float32)
    else:
        below = tl.where(x > 0, 0.0, x)
        value, slope = tl.where(x > 0, x, expm1(below)), exp(below)
        if ACT == "1+elu":
            value += 1
        elif ACT == "2+elu":
            value += 2
        else:
            tl.static_assert(ACT == "elu")
    return value, slope
