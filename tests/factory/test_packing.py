import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from fastrnn.factory._packing import pack, pad


@given(st.lists(st.integers(1, 9), min_size=1, max_size=7))
def test_packing_and_padding_agree_with_pytorchs(lengths):
    sequences = [torch.randn(length, 3) for length in lengths]
    packed, places = pack(sequences)
    assert torch.equal(packed.batch_sizes, pack_sequence(sequences, enforce_sorted=False).batch_sizes)
    assert torch.equal(packed.sorted_indices[packed.unsorted_indices], torch.arange(len(lengths)))
    assert torch.equal(pad_packed_sequence(packed)[0], pad_sequence(sequences))
    assert torch.equal(pad(packed.data, places, max(lengths), len(lengths)), pad_sequence(sequences))


def test_an_empty_sequence_is_refused():
    with pytest.raises(ValueError, match="at least one step"):
        pack([torch.ones(2, 3), torch.ones(0, 3)])
