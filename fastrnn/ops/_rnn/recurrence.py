"""Launching the kernels that go through time. The structures mirror those of the CUDA sources."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _driver
from .plan import Plan
from .tiling import VECTOR, Tiling

_GATHER_THREADS = 256
_Pointer = ctypes.c_void_p


class Batch(ctypes.Structure):
    _fields_ = (
        *[(name, _Pointer) for name in ("lengths", "offsets", "order")],
        ("tokens", ctypes.c_int64),
        *[(name, ctypes.c_int) for name in ("steps", "sequences", "directions", "rows", "tiles")],
    )


class _Gather(ctypes.Structure):
    _fields_ = (("w_hh", _Pointer * 2), ("fragments", _Pointer), ("scales", _Pointer))


def _arguments(tensors: int) -> type[ctypes.Structure]:
    buffers = [(name, _Pointer) for name in ("fragments", "scales", "mailboxes")]
    fields = [("batch", Batch), *buffers, ("tensors", _Pointer * tensors)]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


_Forward, _Backward = _arguments(12), _arguments(10)


def run(plan: Plan, batch: Batch, w_hh: Sequence[Tensor], tensors: Sequence[Tensor | None]) -> None:
    """`tensors` are contiguous, and in the order of the kernel's Arguments."""
    tiling, device = plan.tiling, w_hh[0].device
    gather, recur = _kernels(tiling, batch.lengths is not None, device)
    teams = plan.teams * batch.directions

    warps = batch.directions * tiling.blocks * tiling.warps
    fragment_bytes = warps * tiling.fragments * 32 * VECTOR
    weights = torch.empty(fragment_bytes // 4 + warps, dtype=torch.int32, device=device)
    fragments = weights.data_ptr()
    buffer = fragments, fragments + fragment_bytes
    gather.launch(_Gather(_pointers(w_hh), *buffer), warps, _GATHER_THREADS, _GATHER_THREADS // 8)

    mailboxes = None
    if tiling.mailbox_vectors:
        mailboxes = torch.zeros(teams * plan.tiles * tiling.mailbox_vectors * 4, dtype=torch.int32, device=device)
    batch.rows, batch.tiles = plan.rows, plan.tiles
    structure = _Backward if tiling.backward else _Forward
    arguments = structure(batch, *buffer, *_pointers([mailboxes]), _pointers(tensors))
    shared = tiling.shared_bytes + plan.tiles * tiling.tile_bytes
    recur.launch(arguments, teams * tiling.blocks, tiling.threads, shared, cooperative=mailboxes is not None)


@functools.cache
def _kernels(tiling: Tiling, packed: bool, device: torch.device) -> list[_driver.Kernel]:
    return [_driver.kernel(tiling.source, tiling.macros(packed), name, device) for name in ("gather", "recur")]


def _pointers(tensors: Sequence[Tensor | None]) -> tuple[int | None, ...]:
    return tuple([None if tensor is None else tensor.data_ptr() for tensor in tensors])
