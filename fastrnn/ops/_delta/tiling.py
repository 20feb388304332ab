"""How the chunked kernels cut up their work. Nothing that is compiled depends on T."""

import functools

from .._gla.chunk_tiling import Launch, Padded, Tiling


@functools.cache
def choose_tiling(padded: Padded, precision: str, hopper: bool) -> Tiling:
    """Measured on an H100 in bf16. Other cards get tiles that fit in 99 KB of shared memory."""
    K, narrow = padded.K, Launch(32, 4, 1)
    carry = Launch(32 if K <= 128 else 16, 4, 1)
    if precision == "tf32x3" or (precision == "tf32" and not hopper):
        return Tiling(narrow, carry, narrow, 32)
    if precision == "tf32":
        return Tiling(Launch(64, 4, 1), Launch(32, 8, 2) if K <= 128 else carry, Launch(64, 4, 2), 32)
    if hopper:
        return Tiling(Launch(64, 4, 1), Launch(64, 4, 3) if K <= 128 else narrow, Launch(64, 4, 3), 64)
    return Tiling(narrow, Launch(32, 4, 2 if K <= 64 else 1), narrow, 64)
