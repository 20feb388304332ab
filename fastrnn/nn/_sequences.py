"""Brings padded or packed input to one form, with time on axis 0, and results back to the caller's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._compiler.loop import Steps, choose
from .._compiler.trees import leaves as all_leaves
from .._compiler.trees import map_tensors, outline, tensors
from ..ops._runtime import private
from ..ops._runtime.snapshot import snapshot


class Layout(NamedTuple):
    batch_first: bool
    packed: PackedSequence | None = None
    rows: Tensor | None = None  # Where each packed row lies in [T*B]

    def restore(self, ys: Any) -> Any:
        if self.packed is not None:
            return map_tensors(self._pack, ys)
        return map_tensors(_swap, ys) if self.batch_first else ys

    def _pack(self, y: Tensor) -> PackedSequence:
        assert self.packed is not None and self.rows is not None
        return PackedSequence(y.flatten(0, 1).index_select(0, self.rows), *self.packed[1:])


def read(xs: Any, state: Any, lengths: Any, batch_first: bool, reverse: bool) -> tuple[Steps, Layout]:
    leaves = [leaf for leaf in all_leaves(xs, _is_packed) if leaf is not None]
    if not leaves or not (all(isinstance(x, Tensor) for x in leaves) or all(_is_packed(x) for x in leaves)):
        raise TypeError(
            f"xs must be a tensor or a PackedSequence, or tuples, lists or dicts of one of those; got {outline(xs)}"
        )
    if _is_packed(leaves[0]):
        if lengths is not None:
            raise ValueError("a PackedSequence has its own lengths; leave lengths out")
        xs, valid, layout = _unpack(xs, leaves, state)
    else:
        _check_axes(leaves, batch_first, lengths is not None)
        xs, layout = map_tensors(_swap, xs) if batch_first else xs, Layout(batch_first)
        if lengths is None:
            return Steps(xs, None, reverse), layout
        valid = _valid(lengths, tensors(xs)[0])
    return Steps(_cover_padding(xs, valid, reverse), valid, reverse), layout


def _is_packed(x: object) -> bool:
    return isinstance(x, PackedSequence)


def _swap(x: Tensor) -> Tensor:
    return x.transpose(0, 1) if x.ndim > 1 else x


def _check_axes(leaves: list[Tensor], batch_first: bool, has_lengths: bool) -> None:
    axis = int(batch_first)
    for x in leaves:
        if x.ndim < (2 if batch_first or has_lengths else 1):
            raise ValueError(
                f"each tensor of xs must have time on axis {axis} and the batch on axis {1 - axis}; "
                f"one has shape {list(x.shape)}"
            )
        if x.shape[axis] != leaves[0].shape[axis]:
            raise ValueError(
                f"the tensors of xs must have the same length in time, on axis {axis}; "
                f"they have shapes {[list(leaf.shape) for leaf in leaves]}"
            )
        if has_lengths and x.shape[1 - axis] != leaves[0].shape[1 - axis]:
            raise ValueError(
                f"with lengths, the tensors of xs must have the same batch, on axis {1 - axis}; "
                f"they have shapes {[list(leaf.shape) for leaf in leaves]}"
            )
    if leaves[0].shape[axis] == 0:
        raise ValueError(f"xs has no time steps: its shape is {list(leaves[0].shape)}, with time on axis {axis}")


def _valid(lengths: Any, x: Tensor) -> Tensor:
    steps, batch = x.shape[:2]
    if not isinstance(lengths, Tensor):
        lengths = torch.tensor(lengths, device="cpu")
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be whole numbers; got {lengths.dtype}")
    if lengths.shape != (batch,):
        raise ValueError(f"lengths has shape {list(lengths.shape)}; expected [{batch}], one for each sequence")
    lengths = lengths.long()
    in_range = ((lengths >= 0) & (lengths <= steps)).all()
    if not _can_read(lengths):
        private.assert_on_device(in_range, "lengths must lie between 0 and the number of time steps")
    elif not in_range:
        raise ValueError(f"lengths must lie between 0 and the {steps} time steps; got {lengths.tolist()}")
    return torch.arange(steps, device=x.device)[:, None] < _upload(lengths, x.device)


def _can_read(x: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling() or type(x) is not Tensor or x.is_meta or private.in_func_transform():
        return False
    return not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _upload(x: Tensor, device: torch.device) -> Tensor:
    # From unpinned memory the copy has read its source when it returns, and need not wait for the GPU.
    return snapshot(x).to(device, non_blocking=True) if x.is_cpu and device.type != "cpu" else x.to(device)


def _cover_padding(xs: Any, valid: Tensor, reverse: bool) -> Any:
    """Puts each sequence's first real x in place of its padding.

    Zeros would not do: a cell may divide by its input, and a gradient of zero does not stop a NaN.
    """
    lengths = valid.sum(0)
    sequences = torch.where(lengths > 0, torch.arange(lengths.shape[0], device=valid.device), lengths.argmax())
    times = (lengths[sequences] - 1).clamp(min=0) if reverse else torch.zeros_like(lengths)
    return map_tensors(lambda x: choose(valid, x, x[times, sequences], "xs"), xs)


def _unpack(xs: Any, leaves: list[PackedSequence], state: Any) -> tuple[Any, Tensor, Layout]:
    first = leaves[0]
    data, sizes, order = first.data, first.batch_sizes, first.sorted_indices
    for other in leaves[1:]:
        if not (_same(other.batch_sizes, sizes) and _same(other.sorted_indices, order)):
            raise ValueError("the PackedSequences of xs must have the same lengths, in the same order")
    batch: Any  # A trace would keep what len or int returns as a constant.
    if order is not None:
        batch = order.shape[0]
    elif torch.compiler.is_dynamo_compiling() and state is not None:
        batch = len(tensors(state)[0])  # The compiler cannot read batch_sizes.
    else:
        batch = sizes[0] if torch.jit.is_tracing() else int(sizes[0])
    steps, sizes = len(sizes), _upload(sizes, data.device)
    ends, rows = sizes.cumsum(0), torch.arange(data.shape[0], device=data.device)
    times = torch.searchsorted(ends, rows, right=True)
    places = rows - (ends - sizes)[times]
    rows = times * batch + (places if order is None else order[places])

    def pad(x: Tensor) -> Tensor:
        return x.new_zeros(steps * batch, *x.shape[1:]).index_copy(0, rows, x).unflatten(0, (steps, batch))

    padded = private.tree_map(lambda x: None if x is None else pad(x.data), xs, is_leaf=_is_packed)
    return padded, pad(torch.ones_like(rows, dtype=torch.bool)), Layout(False, first, rows)


def _same(a: Tensor | None, b: Tensor | None) -> bool:
    if a is b or a is None or b is None:
        return a is b
    if a.shape != b.shape or _can_read(a):
        return a.shape == b.shape and torch.equal(a, b)
    private.assert_on_device((a == b).all(), "the PackedSequences of xs must have the same lengths")
    return True
