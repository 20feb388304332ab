"""The layers that have no kernels of their own, as cores that are written down for the generated kernels.

They are an LSTM with a projection, h' = W_hr·(σ(o)·tanh(c')); an RNN, h' = tanh(a + b) or relu(a + b); and any of
the cells with `reset`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.backend import Backend, fallback
from ..._runtime.private import assume_constant_result
from .. import chip, precision
from ..padding import Padding
from . import choice, operation
from .cores import GATES, Spec

__all__ = ["GATES", "Spec", "backend", "layer"]
_ANY_BATCH = 1 << 31


def backend(spec: Spec, device: torch.device, batch: int) -> Backend:
    if torch.compiler.is_compiling():
        # The batch size may be symbolic, so the compiler is left one comparison to guard.
        if batch <= _largest_batch(device, *spec):
            return Backend(True, "cuda")
        return fallback("outside the kernels' range")
    found = chip.describe(device)
    if isinstance(found, str):
        return fallback(found)
    if spec.dtype not in precision.DTYPES:
        return fallback(str(spec.dtype).removeprefix("torch."))
    return _choose(found, spec, precision.current(spec.dtype), batch)


def layer(
    cell: str,
    x: Tensor,
    state: Sequence[Tensor] | None,
    weights: Sequence[Sequence[Tensor]],
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    reset: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Like `_rnn.layer`, and a direction's weights may end with w_hr. `reset` is [T, B], in the states' order."""
    directions, count = len(weights), len(weights[0])
    padding = Padding(x, state, directions, batch_sizes, order, reset, on_kernels=True)
    joined = list(weights[0]) if directions == 1 else [torch.cat(pair) for pair in zip(*weights, strict=True)]
    biases, w_hr = joined[2:4] if count >= 4 else [None, None], joined[-1] if count % 2 else None
    h0, c0 = (None, None) if state is None else (state[0], state[1] if cell == "lstm" else None)
    tensors = padding.pad(x), h0, c0, *joined[:2], *biases, w_hr
    save = wants_dw = False
    if torch.is_grad_enabled():
        save = any([t is not None and t.requires_grad for t in tensors])  # noqa: C419
        wants_dw = any([w is not None and w.requires_grad for w in (*joined[:2], w_hr)])  # noqa: C419
    declared = "" if torch.compiler.is_compiling() else precision.current(x.dtype)
    function = operation.with_two_states if cell == "lstm" else operation.with_one_state
    flags = padding.cut, padding.valid
    y, *final = function(*tensors, *flags, cell, directions, declared, save, x.requires_grad, wants_dw)
    return padding.pack(y), tuple(final)


@functools.lru_cache(maxsize=4096)
def _choose(found: chip.Chip, spec: Spec, declared: str, batch: int) -> Backend:
    layouts = choice.for_training(found, spec, declared, batch)
    if not layouts:
        return fallback("weights too large for the chip")
    if not (spec.has_cut or choice.wins(found, spec, declared, batch)):
        return fallback(f"cuDNN suits a batch of {batch} at this size")
    kinds = ", ".join(dict.fromkeys(layout.describe() for layout in layouts))
    is_split = any(layout.schedule.core.heads < spec.directions for layout in layouts)
    return Backend(True, f"cuda (generated, {kinds}{'; directions in turn' * is_split}{precision.remark(declared)})")


@assume_constant_result
def _largest_batch(device: torch.device, *fields: Any) -> int:
    spec, found = Spec(*fields), chip.describe(device)
    if isinstance(found, str) or spec.dtype not in precision.DTYPES:
        return 0
    declared = precision.current(spec.dtype)
    if spec.has_cut:  # cuDNN cannot serve.
        return _ANY_BATCH if choice.for_training(found, spec, declared, 1) else 0
    return choice.largest_batch(found, spec, declared)
