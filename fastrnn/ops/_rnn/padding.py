"""Packed input as [T, B], in the states' order, and the flags that tell each step of its padding and its resets."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.composite import is_recorded
from .._runtime.snapshot import host_operation, outlasting
from . import packing


class Padding:
    """`valid` and `cut` are [T, B, directions], or None. Where `cut` is true, the state is zero before that step."""

    def __init__(
        self,
        x: Tensor,
        state: Sequence[Tensor] | None,
        directions: int,
        batch_sizes: Tensor | None,
        order: Tensor | None,
        reset: Tensor | None,
        on_kernels: bool,
    ) -> None:
        self._rows: Tensor | None = None
        self.valid: Tensor | None = None
        self.cut: Tensor | None = None
        if batch_sizes is not None:
            self._steps, self._batch = batch_sizes.shape[0], count_sequences(state, batch_sizes, order, reset)
            self._rows = _rows(batch_sizes, order, x.shape[0], self._batch, x.device, on_kernels)
            self.valid = self.pad(x.new_ones(x.shape[0], directions, dtype=torch.bool))
            if reset is not None:
                reset = reset[: self._steps] & self.valid[..., 0]
        if reset is not None:
            # In reverse, the step that follows the border between t and t − 1 is t − 1.
            ways = [reset] if directions == 1 else [reset, torch.cat([reset[1:], torch.zeros_like(reset[:1])])]
            self.cut = torch.stack(ways, -1)

    def pad(self, x: Tensor) -> Tensor:
        if self._rows is None:
            return x
        padded = x.new_zeros(self._steps * self._batch, x.shape[1]).index_copy(0, self._rows, x)
        return padded.view(self._steps, self._batch, x.shape[1])

    def pack(self, y: Tensor) -> Tensor:
        return y if self._rows is None else outlasting(y.flatten(0, 1).index_select(0, self._rows))


def count_sequences(
    state: Sequence[Tensor] | None, batch_sizes: Tensor, order: Tensor | None, reset: Tensor | None
) -> int:
    """From shapes where those tell, since the compiler sees no values."""
    if order is not None:
        return order.shape[0]
    if state is not None:
        return state[0].shape[1]
    return int(batch_sizes[0]) if reset is None else reset.shape[1]


def _find_rows(
    batch_sizes: Tensor, order: Tensor | None, tokens: int, batch: int, device: torch.device, on_kernels: bool
) -> Tensor:
    """Where each packed row lies in [T·B]."""
    firsts = list(itertools.accumulate(packing.checked(batch_sizes, tokens, batch)[:-1], initial=0))
    if is_recorded():  # A list would become a constant.
        starts = (batch_sizes.cumsum(0) - batch_sizes).to(device)
    elif on_kernels:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            starts = packing.upload(firsts, device).long()
    else:
        starts = torch.tensor(firsts, device=device)
    rows = torch.arange(tokens, device=device)
    times = torch.searchsorted(starts, rows, right=True) - 1
    places = rows - starts[times]
    return times * batch + (places if order is None else order[places])


_rows = host_operation(
    "padded_rows",
    _find_rows,
    lambda batch_sizes, order, tokens, batch, device, on_kernels: torch.empty(tokens, dtype=torch.int64, device=device),
)
