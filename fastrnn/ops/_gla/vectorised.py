"""Gated linear attention in matrix products, for any gates.

Blocks of tokens are merged in pairs until they are chunks. In each merge the later block attends to the earlier
one, with both sides' decays measured from the border between them. Decays are only ever multiplied, never
divided or subtracted as logarithms, so strong gates and -inf neither overflow nor cancel.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._runtime.composite import is_fixed
from .._scan.composite import scan
from .sequences import cut_into_chunks, unpadded


class _Side(NamedTuple):
    """The key or the value side of every block, as [blocks, size, features]."""

    reader: Tensor | None  # q, or 1 for values, times the decay from the block's start through each token
    writer: Tensor  # k or v, times the decay from after each token to the block's end
    decay: Tensor | None  # over the whole block


def attend(inputs: Sequence[Tensor | None], S: Tensor, reverse: bool) -> tuple[Tensor, Tensor]:
    """The unscaled o and the last state."""
    assert inputs[0] is not None
    B, T, H, _ = inputs[0].shape
    size, chunks = cut_into_chunks(T)

    def tokens(x: Tensor) -> Tensor:
        x = x.to(S.dtype).transpose(1, 2)
        # Padding has gates of 0 and no key, so it leaves the state alone.
        return F.pad(x.flip(2) if reverse else x, (0, 0, 0, chunks * size - T)).flatten(0, 2)[:, None]

    q, k, v, gk, gv = (None if x is None else tokens(x) for x in inputs)
    assert q is not None and k is not None and v is not None
    key_decay, value_decay = (None if gate is None else gate.exp() for gate in (gk, gv))
    keys, values = _Side(_times(q, key_decay), k, key_decay), _Side(value_decay, v, value_decay)
    o = (q * k).sum(-1, keepdim=True) * v
    for _ in range(size.bit_length() - 1):
        (early_keys, late_keys), (early_values, late_values) = _split(keys), _split(values)
        assert late_keys.reader is not None
        early, late = _halves(o)
        crossing = _times(
            late_keys.reader @ early_keys.writer.transpose(-1, -2) @ early_values.writer, late_values.reader
        )
        o = torch.cat((early, late + crossing), 1)
        keys, values = _merge(early_keys, late_keys), _merge(early_values, late_values)

    def by_chunk(x: Tensor) -> Tensor:
        return x.reshape(B, H, chunks, *x.shape[1:]).permute(2, 0, 1, 3, 4)

    decays = [by_chunk(keys.decay.transpose(-1, -2))] if keys.decay is not None else []
    decays += [by_chunk(values.decay)] if values.decay is not None else []
    entries, S = (_carry if is_fixed(T) else _carry_by_scan)(
        S, decays, by_chunk(keys.writer.transpose(-1, -2) @ values.writer)
    )
    assert keys.reader is not None
    o = o + _times(keys.reader @ entries.flatten(0, 2), values.reader)
    o = unpadded(o.reshape(B, H, chunks * size, v.shape[-1]), 2, T)
    return (o.flip(2) if reverse else o).transpose(1, 2), S


def _carry(S: Tensor, decays: list[Tensor], written: Tensor) -> tuple[Tensor, Tensor]:
    """The state before each chunk, as [B, H, chunks, K, V], and after the last."""
    entries = []
    for own, *of_chunk in zip(written.unbind(), *[decay.unbind() for decay in decays], strict=True):
        entries.append(S)
        for decay in of_chunk:
            S = decay * S
        S = S + own
    return torch.stack(entries, 2), S


def _carry_by_scan(S: Tensor, decays: list[Tensor], written: Tensor) -> tuple[Tensor, Tensor]:
    states = scan(math.prod(decays, start=torch.ones_like(written[..., :1, :1])), written, S, False)
    return torch.cat((S[None], states))[:-1].permute(1, 2, 0, 3, 4), states[-1]


def _times(x: Tensor, decay: Tensor | None) -> Tensor:
    return x if decay is None else x * decay


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    return x.reshape(x.shape[0] // 2, 2, *x.shape[1:]).unbind(1)


def _split(side: _Side) -> tuple[_Side, _Side]:
    early, late = zip(*((None, None) if x is None else _halves(x) for x in side), strict=True)
    return _Side._make(early), _Side._make(late)


def _merge(early: _Side, late: _Side) -> _Side:
    reader = None
    if early.reader is not None and late.reader is not None:
        reader = torch.cat((early.reader, _times(late.reader, early.decay)), 1)
    writer = torch.cat((_times(early.writer, late.decay), late.writer), 1)
    return _Side(reader, writer, None if early.decay is None else _times(early.decay, late.decay))
