"""How the chunked kernels cut up their work. Nothing that is compiled depends on T."""

import functools
from typing import NamedTuple

MAX_FEATURES = 256
# Each segment begins by reading the summaries of all those before it.
_MAX_SEGMENTS = 32


class Padded(NamedTuple):
    """The sizes of the buffers that pass between kernels."""

    C: int
    K: int
    V: int


class Launch(NamedTuple):
    block: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    prepare: Launch  # the block is of K
    carry: Launch  # of V
    gradients: Launch  # of K
    gradient_columns: int


@functools.cache
def pad(K: int, V: int, precision: str) -> Padded:
    """No operand of a wgmma may have rows of under 128 bytes: for those, Triton's ptxas may lose the address."""
    C = 32 if precision == "tf32x3" else 64  # Full precision holds every operand twice, in 32 bits.
    return Padded(C, max(C, 1 << (K - 1).bit_length()), C if V <= C else -(-V // 64) * 64)


@functools.cache
def choose_tiling(padded: Padded, precision: str, hopper: bool) -> Tiling:
    """Measured on an H100. Other cards get tiles that fit in 99 KB of shared memory."""
    K = padded.K
    if precision == "tf32x3":
        return Tiling(Launch(32, 4, 1), Launch(32 if K <= 128 else 16, 4, 1), Launch(32, 4, 1), 32)
    if precision == "tf32":
        carry = Launch(32, 4, 2 if hopper else 1) if K <= 128 else Launch(32, 8, 1)
        if hopper:
            return Tiling(Launch(64, 4, 1), carry, Launch(64, 4, 2), 32)
        return Tiling(Launch(32, 4, 1), carry, Launch(32, 4, 1), 32)
    if hopper:
        prepare, carry = (Launch(K, 4, 1), Launch(64, 4, 3)) if K <= 128 else (Launch(64, 4, 1), Launch(32, 4, 2))
        return Tiling(prepare, carry, Launch(64, 4, 3), 64)
    return Tiling(Launch(32, 4, 1), Launch(64, 4 if K <= 64 else 8, 2 if K <= 128 else 1), Launch(32, 4, 1), 64)


def count_segments(programs: int, chunks: int, processors: int) -> int:
    """Splitting time adds a pass over keys and values, which pays when most of the GPU would idle for long."""
    segments = min(processors // programs, chunks // 8, _MAX_SEGMENTS)
    return segments if segments >= 3 else 1
