"""The checks of a call with `reset`. torch.nn's `forward` cannot take such a call, and so cannot raise its errors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence


def time_first(reset: Any, input: Tensor | PackedSequence, batch: int | None, batch_first: bool) -> Tensor:
    """`reset` as [T, B]. `batch` is None where the compiler cannot see it."""
    x = input.data if isinstance(input, PackedSequence) else input
    if not isinstance(reset, Tensor):
        raise TypeError(f"reset must be a boolean tensor, got {type(reset).__name__}")
    if reset.dtype != torch.bool:
        raise TypeError(f"reset has dtype {reset.dtype}; expected torch.bool")
    if reset.device != x.device:
        raise ValueError(f"reset is on device {reset.device}; expected {x.device}, where the input is")

    axis, axes = (1, "[B, T]") if batch_first else (0, "[T, B]")
    if isinstance(input, PackedSequence):
        steps = input.batch_sizes.shape[0]
        if reset.ndim != 2 or reset.shape[axis] < steps or (batch is not None and reset.shape[1 - axis] != batch):
            raise ValueError(
                f"reset has shape {list(reset.shape)}; expected {axes}, padded to at least {steps} steps"
                + ("" if batch is None else f", for {batch} sequences")
            )
    elif reset.shape != x.shape[:-1]:
        axes = axes if x.ndim == 3 else "[T]"
        raise ValueError(f"reset has shape {list(reset.shape)}; expected {list(x.shape[:-1])}, the input's {axes}")
    return reset.unsqueeze(1) if reset.ndim == 1 else reset.t() if batch_first else reset


def check_call(
    layer: nn.RNNBase, x: Any, hx: Any, batch_sizes: Tensor | None, is_autocast: bool
) -> tuple[Tensor, ...] | None:
    """Returns the state as a tuple."""
    if not isinstance(x, Tensor):
        raise TypeError(f"input must be a tensor or a PackedSequence, got {type(x).__name__}")
    if x.ndim not in (2, 3):
        raise ValueError(f"input has shape {list(x.shape)}; expected 2 or 3 dimensions")
    is_unbatched = x.ndim == 2 and batch_sizes is None
    batched = x.unsqueeze(0 if layer.batch_first else 1) if is_unbatched else x
    layer.check_input(batched, batch_sizes)
    if batch_sizes is None and batched.shape[1 if layer.batch_first else 0] == 0:
        raise RuntimeError("the input has no time steps")
    if hx is None:
        return None

    is_lstm = layer.mode == "LSTM"
    state = tuple(hx) if is_lstm and isinstance(hx, (tuple, list)) else (hx,)
    if len(state) != 1 + is_lstm or not all(isinstance(part, Tensor) for part in state):
        raise TypeError(f"hx must be {'a pair of tensors' if is_lstm else 'a tensor'}")
    rows, batch, width = layer.get_expected_hidden_size(batched, batch_sizes)
    for name, part, size in zip(("h", "c"), state, (width, layer.hidden_size), strict=False):
        shape = [rows, size] if is_unbatched else [rows, batch, size]
        if list(part.shape) != shape:
            raise RuntimeError(f"hx's {name} has shape {list(part.shape)}; expected {shape}")
        if part.device != x.device:
            raise RuntimeError(f"hx's {name} is on device {part.device}; expected {x.device}, where the input is")
        if part.dtype != x.dtype and not is_autocast:
            raise RuntimeError(f"hx's {name} has dtype {part.dtype}; expected the input's, {x.dtype}")
    return state
