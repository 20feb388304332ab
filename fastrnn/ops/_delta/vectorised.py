"""The gated delta rule in matrix products, for any gates. chunk_kernels.py gives the notation.

As in GLA's path, decays are never divided or subtracted as logarithms, so strong gates and -inf are safe.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from .._gla.sequences import cut_into_chunks, unpadded
from .._runtime.composite import is_fixed
from .._scan.composite import scan
from .reference import NORM_EPS


def attend(inputs: Sequence[Tensor | None], S: Tensor, normalize: bool) -> tuple[Tensor, Tensor]:
    """The unscaled o and the last state. g and beta have four axes."""
    assert inputs[2] is not None
    B, T, H, V = inputs[2].shape
    size, chunks = cut_into_chunks(T)

    def by_chunk(x: Tensor) -> Tensor:
        """Padding has gates of 0 and no key, so it leaves the state alone."""
        x = F.pad(x.to(S.dtype), (0, 0, 0, 0, 0, chunks * size - T))
        x = x.reshape(B, chunks, size, *x.shape[2:]).permute(1, 0, 3, 2, 4)
        groups = H // max(x.shape[2], 1)
        return x[:, :, :, None].expand(-1, -1, -1, groups, -1, -1).reshape(chunks * B * H, size, x.shape[4])

    q, k, v, g, beta = (None if x is None else by_chunk(x) for x in inputs)
    assert q is not None and k is not None and v is not None
    if normalize:
        q, k = (x / (x.square().sum(-1, keepdim=True) + NORM_EPS).sqrt() for x in (q, k))
    g = torch.zeros_like(k[..., :1]) if g is None else g
    readers, writers = torch.stack((q, k)), k if beta is None else k * beta
    pairs = _pairs_by_head(readers, writers, g) if g.shape[2] == 1 else _pairs_by_channel(readers, writers, g, size)
    scores, overlaps = pairs.unbind()
    through = g.cumsum(1).exp()
    queries, keys = (readers * through).unbind()
    writers = writers * F.pad(g[:, 1:], (0, 0, 0, 1)).flip(1).cumsum(1).flip(1).exp()
    inverse = _invert(overlaps)
    steps = through[:, -1, :, None], writers.transpose(1, 2), inverse @ keys, inverse @ v
    entries, residuals, last = (_carry if is_fixed(T) else _carry_by_scan)(
        S.flatten(0, 1), *(x.reshape(chunks, B * H, *x.shape[1:]) for x in steps)
    )
    o = (queries @ entries.flatten(0, 1) + scores @ residuals.flatten(0, 1)).reshape(chunks, B, H, size, V)
    return unpadded(o.permute(1, 0, 3, 2, 4).reshape(B, chunks * size, H, V), 1, T), last.reshape(S.shape)


def _pairs_by_head(readers: Tensor, writers: Tensor, g: Tensor) -> Tensor:
    """Σ reader_i·writer_j·exp(b_i - b_j) for j <= i, and 0 for later writers."""
    token = torch.arange(g.shape[1], device=g.device)
    between = torch.where(token < token[:, None], g, 0).cumsum(1).exp()
    return (readers @ writers.transpose(1, 2)) * torch.where(token <= token[:, None], between, 0)


def _pairs_by_channel(readers: Tensor, writers: Tensor, g: Tensor, size: int) -> Tensor:
    """Blocks of tokens are merged in pairs, with both sides' decays measured from the border between them."""
    pairs = (readers * writers).sum(-1).reshape(2, -1, 1, 1)
    decay, writers = g.exp().flatten(0, 1)[:, None], writers.flatten(0, 1)[:, None]
    readers = readers.flatten(1, 2)[:, :, None] * decay
    for _ in range(size.bit_length() - 1):
        (early_readers, late_readers), (early_writers, late_writers) = _halves(readers), _halves(writers)
        (early_decay, late_decay), (early, late) = _halves(decay), _halves(pairs)
        pairs = _join(early, late, late_readers @ early_writers.transpose(1, 2))
        readers = torch.cat((early_readers, late_readers * early_decay), -2)
        writers, decay = torch.cat((early_writers * late_decay, late_writers), -2), early_decay * late_decay
    return pairs


def _invert(overlaps: Tensor) -> Tensor:
    """Of the identity plus what lies below the diagonal. ONNX has no triangular solver, and this is as stable."""
    if overlaps.shape[1] == 1:
        return torch.ones_like(overlaps)
    top, bottom = overlaps.chunk(2, 1)
    (early, _), (crossing, late) = top.chunk(2, 2), bottom.chunk(2, 2)
    early, late = _halves(_invert(torch.stack((early, late), 1).flatten(0, 1)))
    return _join(early, late, -(late @ crossing @ early))


def _halves(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks.reshape(*blocks.shape[:-3], blocks.shape[-3] // 2, 2, *blocks.shape[-2:]).unbind(-3)


def _join(early: Tensor, late: Tensor, crossing: Tensor) -> Tensor:
    """A lower triangular matrix from its three blocks."""
    return torch.cat((F.pad(early, (0, early.shape[-1])), torch.cat((crossing, late), -1)), -2)


def _carry(S: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state before each chunk, each chunk's residuals, and the last state."""
    entries, residuals = [], []
    for decay, writers, erasers, values in zip(*(x.unbind() for x in steps), strict=True):
        entries.append(S)
        residuals.append(values - erasers @ S)
        S = decay * S + writers @ residuals[-1]
    return torch.stack(entries), torch.stack(residuals), S


def _carry_by_scan(
    S: Tensor, decays: Tensor, writers: Tensor, erasers: Tensor, values: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    transitions = decays * torch.eye(S.shape[1], dtype=S.dtype, device=S.device) - writers @ erasers
    states = scan(transitions, writers @ values, S, False, torch.matmul)
    entries = torch.cat((S[None], states))[:-1]
    return entries, values - erasers @ entries, states[-1]
