"""States and packed sequences for the PyTorch paths of linear attention, which are written for a plain batch."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from .._runtime.checks import state_dtype
from .._runtime.composite import is_fixed, why_composite, without_autocast
from .arguments import check_offset_values

# From q, k, v and the gates, and the state before them, to the unscaled o and the state after.
Attention = Callable[[Sequence[Tensor | None], Tensor], tuple[Tensor, Tensor]]
_CHUNK = 64


def attend_sequences(
    attention: Attention,
    inputs: Sequence[Tensor | None],
    initial: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float,
    state_v_first: bool,
) -> list[Tensor]:
    """o and the final state, differentiable by autograd."""
    q, _, v, *_ = inputs
    assert q is not None and v is not None
    if initial is None:
        sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        initial = q.new_zeros(sequences, v.shape[2], q.shape[3], v.shape[3], dtype=state_dtype(q.dtype))
    elif state_v_first:
        initial = initial.transpose(-1, -2)
    initial = initial.to(state_dtype(q.dtype))
    with without_autocast(q):
        if cu_seqlens is None:
            o, final = attention(inputs, initial)
        elif why_composite():
            o, final = _attend_padded(attention, inputs, initial, cu_seqlens.to(q.device).long())
        else:
            check_offset_values(cu_seqlens, q.shape[1])
            lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
            pieces = [[None] * len(lengths) if x is None else x.split(lengths, 1) for x in inputs]
            results = [attention(own, state) for state, *own in zip(initial.split(1), *pieces, strict=True)]
            o, final = torch.cat([o for o, _ in results], 1), torch.cat([state for _, state in results])
    return [(o * scale).to(q.dtype).contiguous(), (final.transpose(-1, -2) if state_v_first else final).contiguous()]


def cut_into_chunks(T: int) -> tuple[int, int]:
    """Their size, a power of two, and their number."""
    if not is_fixed(T):
        # torch.export would take one chunk for a special case, and cannot divide by a size that is a sum.
        return _CHUNK, (T + 2 * _CHUNK - 1) // _CHUNK
    size = min(_CHUNK, 1 << max(T - 1, 0).bit_length())
    return size, max(1, -(-T // size))


def unpadded(x: Tensor, axis: int, T: int) -> Tensor:
    """Of a slice, torch.export would ask whether it is the whole."""
    return x.narrow(axis, 0, T) if is_fixed(T) else x.index_select(axis, torch.arange(T, device=x.device))


def _attend_padded(
    attention: Attention, inputs: Sequence[Tensor | None], S: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Reads no offsets. Each sequence gets all T tokens, with zeros for the others', which leave its state alone."""
    assert inputs[0] is not None
    t = torch.arange(inputs[0].shape[1], device=S.device)
    is_own = ((offsets[:-1, None] <= t) & (t < offsets[1:, None]))[..., None, None]
    o, final = attention([None if x is None else torch.where(is_own, x, 0) for x in inputs], S)
    return torch.where(is_own, o, 0).sum(0, keepdim=True), final
