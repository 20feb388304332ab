"""Checks of the delta rule's arguments."""

from torch import Tensor

from .._gla.arguments import check_keys, check_state
from .._runtime.checks import REAL, check_shape, check_tensors, given


def check_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    state_v_first: bool,
) -> None:
    check_tensors(REAL, q=q, k=k, v=v, **given(g=g, beta=beta, initial_state=initial_state))
    check_keys(q, k, v, "B, T, H")
    (B, T, key_heads, K), (H, V) = q.shape, v.shape[2:]
    check_shape("v", v, (B, T, H, V), "the B, T of q")
    if key_heads != H and (not 0 < key_heads < H or H % key_heads):
        raise ValueError(f"v has {H} heads; expected a multiple of the {key_heads} of q and k")
    if g is not None and g.shape not in ((B, T, H), (B, T, H, 1), (B, T, H, K)):
        raise ValueError(
            f"g has shape {list(g.shape)}; expected {[B, T, H]} (the B, T, H of v) or {[B, T, H, K]} (and the K of k)"
        )
    check_shape("beta", beta, (B, T, H), "the B, T, H of v")
    check_state(initial_state, cu_seqlens, q, H, V, state_v_first)
