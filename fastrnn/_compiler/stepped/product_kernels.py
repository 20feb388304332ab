import triton
import triton.language as tl

from ...ops._runtime.triton_math import INTERPRETED


@triton.jit
def _to_tf32(x):
    """Rounds, as cuBLAS does. The tensor cores alone would truncate."""
    if INTERPRETED:
        result = x
    else:
        result = tl.inline_asm_elementwise("cvt.rn.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.jit(do_not_specialize=["M"])
def product(a, w, out, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WARPS: tl.constexpr):
    """out[M,N] = a[M,K] @ w[N,K].T, in tf32. The warps share the sum, not the tile, so each reads an element once."""
    m = tl.program_id(1) * BM + tl.arange(0, BM)
    n = tl.program_id(0) * BN + tl.arange(0, BN)
    share = tl.arange(0, WARPS)[:, None, None] * BK
    total = tl.zeros((WARPS, BM, BN), tl.float32)
    for start in range(0, K, WARPS * BK):
        across = start + share + tl.arange(0, BK)[None, None, :]
        down = start + share + tl.arange(0, BK)[None, :, None]
        rows = tl.load(a + m[None, :, None] * K + across, (m[None, :, None] < M) & (across < K), 0.0)
        columns = tl.load(w + n[None, None, :] * K + down, (n[None, None, :] < N) & (down < K), 0.0)
        total = tl.dot(_to_tf32(rows), _to_tf32(columns), total, input_precision="tf32")
    tl.store(out + m[:, None] * N + n[None, :], tl.sum(total, 0), (m[:, None] < M) & (n[None, :] < N))
