"""How the chunked kernels cut up their work. Nothing that is compiled depends on T."""

import functools

from .._gla.chunk_tiling import Launch, Padded, Tiling


@functools.cache
def choose_tiling(padded: Padded, precision: str, hopper: bool) -> Tiling:
    """Tiles that spill few registers, and fit in 227 KB of shared memory on Hopper and in 99 KB elsewhere."""
    _, K, V = padded
    narrow, BV = Launch(32, 4, 1), min(V, 64)
    if precision != "bf16":
        return Tiling(narrow, Launch(32 if K <= 128 else 16, 4, 1), narrow, 32)
    if hopper:
        return Tiling(narrow, Launch(BV, 4, 3) if K <= 128 else narrow, Launch(32, 4, 2), BV)
    return Tiling(narrow, Launch(32, 4, 2 if K <= 64 else 1), narrow, BV)
