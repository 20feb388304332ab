"""One layer of PyTorch's LSTM, GRU or RNN as an operation that torch.compile does not look into.

Left to itself, the compiler unrolls the time loop, which loses cuDNN and compiles again for each length. It also fails
on packed input, and on CPU on an LSTM whose input needs no gradient. An operation cannot hand an autograd graph to its
backward, so backward runs the layer again.
"""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops import _rnn
from ..ops._rnn import loop, written
from ..ops._runtime.autograd import UNGRAPHED


def layer(
    cell: str,
    x: Tensor,
    state: tuple[Tensor, ...] | None,
    weights: list[list[Tensor]],
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Like `written.layer`, but on any device and dtype."""
    if state is None:
        if reset is not None:
            batch: Any = reset.shape[1]
        else:
            batch = x.shape[1] if batch_sizes is None else batch_sizes[0].item() if order is None else order.shape[0]
        state = loop.zero_state(cell, x, batch, weights)
    tensors = [x, *state, *[weight for group in weights for weight in group]]
    y, *final = _forward(tensors, batch_sizes, order, reset, cell)
    return y, tuple(final)


def _evaluate(
    tensors: Sequence[Tensor],
    batch_sizes: Tensor | None,
    order: Tensor | None,
    reset: Tensor | None,
    cell: str,
    train: bool,
) -> list[Tensor]:
    """[x, *state, *weights] to [y, *final state]."""
    parts = 2 if cell == "lstm" else 1
    x, state, weights = tensors[0], tuple(tensors[1 : 1 + parts]), list(tensors[1 + parts :])
    directions, batch, hidden = state[-1].shape
    count = len(weights) // directions
    groups = [weights[start : start + count] for start in range(0, len(weights), count)]
    if reset is not None:
        with _single_layer_on(x.device):
            y, final = loop.layer(cell, x, state, groups, batch_sizes, order, reset)
        return [y, *final]
    if batch_sizes is not None:
        if batch_sizes[0] != batch:
            raise RuntimeError(f"hx or sorted_indices is for {batch} sequences; the input has {int(batch_sizes[0])}")
        # The compiler may not have known the batch size, and so could not choose the kernels.
        projection, is_plain = state[0].shape[2] if count % 2 else 0, count % 2 == 0 and cell in _rnn.CELLS
        if is_plain:
            backend = _rnn.backend(
                cell, x.device, x.dtype, hidden, directions, len(batch_sizes), batch, x.shape[1], True
            )
        else:
            spec = written.Spec(cell, x.dtype, hidden, projection, directions, count >= 4, False, True)
            backend = written.backend(spec, x.device, batch)
        if backend.kernels:
            y, final = (_rnn.layer if is_plain else written.layer)(cell, x, state, groups, batch_sizes, order)
            return [y, *final]

    if order is not None:
        state = tuple(part.index_select(1, order) for part in state)
    function: Any = getattr(torch, cell)
    arguments = state if cell == "lstm" else state[0], weights, count >= 4, 1, 0.0, train, directions == 2
    with _single_layer_on(x.device):
        y, *final = function(x, *arguments, False) if batch_sizes is None else function(x, batch_sizes, *arguments)
    return [y, *(final if order is None else [part.index_select(1, order.argsort()) for part in final])]


@contextlib.contextmanager
def _single_layer_on(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type == "cuda":
            # cuDNN copies one layer's weights out of the stack's buffer, and advises a call that would not help.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "RNN module weights are not part of")
        yield


def _owned(results: Sequence[Tensor]) -> list[Tensor]:
    """An operation's results must have the strides that it promised, and share no memory."""
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


@torch.library.custom_op("fastrnn::pytorch_rnn", mutates_args=(), tags=UNGRAPHED)
def _forward(
    tensors: list[Tensor], batch_sizes: Tensor | None, order: Tensor | None, reset: Tensor | None, cell: str
) -> list[Tensor]:
    return _owned(_evaluate(tensors, batch_sizes, order, reset, cell, train=False))


@torch.library.custom_op("fastrnn::pytorch_rnn_backward", mutates_args=(), tags=UNGRAPHED)
def _backward(
    grads: list[Tensor],
    tensors: list[Tensor],
    batch_sizes: Tensor | None,
    order: Tensor | None,
    reset: Tensor | None,
    cell: str,
) -> list[Tensor]:
    # An operation runs below autograd, where enable_grad alone has no effect.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        found = torch.autograd.grad(_evaluate(leaves, batch_sizes, order, reset, cell, train=True), leaves, grads)
    return _owned(found)


@_forward.register_fake
def _allocate(
    tensors: list[Tensor], batch_sizes: Tensor | None, order: Tensor | None, reset: Tensor | None, cell: str
) -> list[Tensor]:
    x, *state = tensors[: 3 if cell == "lstm" else 2]
    directions, _, width = state[0].shape
    return [x.new_empty(*x.shape[:-1], directions * width), *[part.new_empty(part.shape) for part in state]]


@_backward.register_fake
def _allocate_grads(grads: list[Tensor], tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    tensors, *indices, ctx.cell = inputs
    ctx.save_for_backward(*tensors, *indices)


def _gradients(ctx: Any, grads: list[Tensor]) -> tuple[list[Tensor], None, None, None, None]:
    *tensors, batch_sizes, order, reset = ctx.saved_tensors
    return _backward(grads, tensors, batch_sizes, order, reset, ctx.cell), None, None, None, None


_forward.register_autograd(_gradients, setup_context=_save)
