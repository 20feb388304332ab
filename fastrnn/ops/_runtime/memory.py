"""Kernels read memory, and not every tensor's memory holds its values."""

from torch import Tensor


def stored(x: Tensor) -> Tensor:
    """A negated or conjugate view has other signs there, and a zero tensor, like sgn's gradient, has no memory."""
    if x._python_dispatch:  # type: ignore[attr-defined]
        raise TypeError(f"fastrnn's kernels take plain tensors, not a {type(x).__name__}")
    return x.clone() if x.is_neg() or x.is_conj() or x._is_zerotensor() else x


def dense(x: Tensor) -> Tensor:
    return stored(x).contiguous()
