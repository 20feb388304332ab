"""The last step of backward, where value heads share a key head or q and k are normalised."""

import triton
import triton.language as tl

from .tiles import EPS


@triton.jit(do_not_specialize=["rows"])
def gather_gradients(
    x, terms, dx, rows, K: tl.constexpr, KP: tl.constexpr, ROWS: tl.constexpr, GROUP: tl.constexpr,
    NORMALIZE: tl.constexpr,
):  # fmt: skip
    """Sums the value heads' terms, and takes away what would only change a normalised row's length."""
    row, channel = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, KP)[None, :]
    live = (row < rows) & (channel < K)
    total = tl.zeros((ROWS, KP), tl.float32)
    for head in range(GROUP):
        total += tl.load(terms + (row * GROUP + head) * K + channel, live, other=0.0).to(tl.float32)
    if NORMALIZE:
        own = tl.load(x + row * K + channel, live, other=0.0).to(tl.float32)
        total -= own * (tl.sum(own * total, 1) / (tl.sum(own * own, 1) + EPS))[:, None]
    tl.store(dx + row * K + channel, total, live)
