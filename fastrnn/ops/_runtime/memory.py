"""Kernels read memory, and not every tensor's memory holds its values."""

from torch import Tensor

from .private import has_python_dispatch, is_zero_tensor


def stored(x: Tensor) -> Tensor:
    """A negated or conjugate view has other signs there, and a zero tensor, like sgn's gradient, has no memory."""
    if has_python_dispatch(x):
        raise TypeError(f"fastrnn's kernels take plain tensors, not a {type(x).__name__}")
    return x.clone() if x.is_neg() or x.is_conj() or is_zero_tensor(x) else x


def dense(x: Tensor) -> Tensor:
    return stored(x).contiguous()
