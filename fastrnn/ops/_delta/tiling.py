"""How the chunked kernels cut up their work. Nothing that is compiled depends on T."""

import functools

from .._gla.chunk_tiling import Launch, Padded, Tiling


@functools.cache
def choose_tiling(padded: Padded, precision: str, hopper: bool) -> Tiling:
    """The largest tiles that fit: in 227 KB of shared memory on Hopper, and in 99 KB elsewhere."""
    _, K, V = padded
    BK, BV = min(K, 64), min(V, 64)
    if precision != "bf16":
        return Tiling(Launch(32, 4, 1), Launch(32 if K <= 128 else 16, 4, 1), Launch(32, 4, 1), 32)
    if hopper:
        return Tiling(Launch(BK, 4, 1), Launch(BV, 4, 3) if K <= 128 else Launch(32, 4, 1), Launch(BK, 4, 2), BV)
    return Tiling(Launch(32, 4, 1), Launch(32, 4, 2 if K <= 64 else 1), Launch(32, 4, 1), BV)
