"""From a list of sequences to a PackedSequence, and on to a padded tensor, in one indexed copy each way.

PyTorch's pack_sequence and pad_packed_sequence make a copy and an autograd node for each sequence. That takes longer
than cuDNN's LSTM, and would hide the layers that the family compares.
"""

import functools

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def pack(sequences: list[Tensor]) -> tuple[PackedSequence, Tensor]:
    """Also gives each token's row in the padded [T·B, ·]."""
    batch_sizes, indices, sizes = _indices(tuple([sequence.shape[0] for sequence in sequences]))
    targets, places, order, inverse = indices.to(sequences[0].device).split_with_sizes(sizes)
    tokens = torch.cat(sequences)
    # A gather's backward would add into zeros; this one's is a plain gather.
    packed = torch.empty_like(tokens).index_copy_(0, targets, tokens)
    return PackedSequence(packed, batch_sizes, order, inverse), places


def pad(data: Tensor, places: Tensor, steps: int, batch: int) -> Tensor:
    return data.new_zeros(steps * batch, data.shape[1]).index_copy_(0, places, data).view(steps, batch, -1)


@functools.lru_cache(maxsize=64)
@torch.inference_mode(False)
def _indices(of_sequences: tuple[int, ...]) -> tuple[Tensor, Tensor, list[int]]:
    """On the CPU, as a data loader would prepare them."""
    if min(of_sequences) < 1:
        raise ValueError("every sequence needs at least one step")
    lengths = torch.tensor(of_sequences, device="cpu")
    order = lengths.argsort(descending=True, stable=True)
    times, ranks = (torch.arange(max(of_sequences), device="cpu")[:, None] < lengths[order]).nonzero(as_tuple=True)
    owners, starts = order[ranks], lengths.cumsum(0) - lengths
    parts = [(starts[owners] + times).argsort(), times * len(lengths) + owners, order, order.argsort()]
    return times.bincount(), torch.cat(parts), [len(part) for part in parts]
