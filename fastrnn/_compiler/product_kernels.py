import triton
import triton.language as tl

from ..ops._runtime.triton_math import INTERPRETED


@triton.jit
def _to_tf32(x):
    """Rounds, as cuBLAS does. The tensor cores alone would truncate."""
    if INTERPRETED:
        result = x
    else:
        result = tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    return result


@triton.jit(do_not_specialize=["M"])
def product(a, w, out, M, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """out[M,N] = a[M,K] @ w[N,K].T, in tf32."""
    m = tl.program_id(1) * BM + tl.arange(0, BM)[:, None]
    n = tl.program_id(0) * BN + tl.arange(0, BN)[None, :]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        rows = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        columns = tl.load(w + n * K + k[:, None], (n < N) & (k[:, None] < K), 0.0)
        total = tl.dot(_to_tf32(rows), _to_tf32(columns), total, input_precision="tf32")
    tl.store(out + m * N + n, total, (m < M) & (n < N))
