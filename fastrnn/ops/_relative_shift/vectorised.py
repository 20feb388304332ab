"""The shift as strided copies, with no padded tensor in between."""

from torch import Tensor


def shifted(source: Tensor, backward: bool) -> Tensor:
    return _backward(source) if backward else _forward(source)


def _forward(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape)
    tail, padded = _split(y)
    whole = x.shape[1] - padded.shape[1]
    tail.copy_(x[:, whole - 1, x.shape[2] - tail.shape[1] :])
    padded[..., 0] = 0
    padded[..., 1:] = x[:, whole:]
    return y


def _backward(dy: Tensor) -> Tensor:
    dx = dy.new_empty(dy.shape)
    tail, padded = _split(dy)
    whole = dy.shape[1] - padded.shape[1]
    dx[:, :whole] = 0
    dx[:, whole - 1, dy.shape[2] - tail.shape[1] :] = tail
    dx[:, whole:] = padded[..., 1:]
    return dx


def _split(y: Tensor) -> tuple[Tensor, Tensor]:
    """Flattened, y is the tail of one row of x, and then the later rows, each behind a zero."""
    B, Q, R = y.shape
    rows, tail = divmod(Q * R, R + 1)
    flat = y.flatten(1)
    return flat[:, :tail], flat[:, tail:].view(B, rows, R + 1)
