"""What the tests of LSTM, GRU and RNN share."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from fastrnn.nn import GRU, LSTM

from ..helpers import TOLERANCE, assert_close, assert_matches

# The emulator compiles once for each hidden size, so nearly all tests share one.
I, H = 3, 20  # noqa: E741
# For comparing two fp32 results. One may be cuDNN's, which is about 1e-5 off at small sizes.
FP32 = 5e-5 if torch.cuda.is_available() else TOLERANCE[torch.float32]

cells = pytest.mark.parametrize("kind", [LSTM, GRU])


def original(layer):
    """torch.nn's layer on the same parameters."""
    twin = copy.copy(layer)
    twin.__class__ = getattr(nn, layer.mode.partition("_")[0])
    return twin


def random_state(layer, *batch):
    rows, like = layer.num_layers * (1 + layer.bidirectional), layer.weight_ih_l0
    widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 2 if layer.mode == "LSTM" else 1]
    return [torch.randn(rows, *batch, width).to(like) for width in widths]


def as_hx(state):
    return None if not state else state[0] if len(state) == 1 else tuple(state)


def call(layer, x, *state, lengths=None, enforce_sorted=False):
    """[y, *final state], with y padded again if `lengths` packs x."""
    if lengths is None:
        return tree_leaves(layer(x, as_hx(state)))
    y, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted), as_hx(state))
    return [pad_packed_sequence(y)[0], *tree_leaves(final)]


def assert_like_torch(layer, *inputs, use=call, **options):
    assert_matches(
        lambda m, *given: use(m, *given, **options),
        lambda m, *given: use(original(m), *given, **options),
        *inputs,
        module=layer,
    )


def assert_same(actual, expected, tolerance=0):
    for ours, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert_close(ours, theirs, tolerance)
