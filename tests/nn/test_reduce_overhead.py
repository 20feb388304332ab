"""Under the compiler's CUDA graphs, which keep what the host chose and overwrite their results at the next call."""

import pytest
import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence
from torch.utils._pytree import tree_leaves, tree_map

from examples import cells
from fastrnn import nn
from fastrnn.ops import delta_rule, gla

from .rnn_helpers import assert_same

pytestmark = pytest.mark.gpu
T, B, H = 6, 3, 16
LAYERS = {
    "lstm": lambda: nn.LSTM(H, H),
    "stacked gru": lambda: nn.GRU(H, H, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(H, 2 * H, 2, proj_size=H),
    "float64 rnn": lambda: nn.RNN(H, H, dtype=torch.float64),
}


def attend(layer, x, state, attention=gla):
    q = x.view(1, T, B, H)
    return attention(q, q.cos() / 4, q.sin(), -q.sigmoid(), initial_state=state, output_final_state=True)


def recur(layer, x, state):
    return layer(x, state or (x.new_zeros(B, H), x.new_zeros(B, H)))


STATEFUL = {name: (make, lambda layer, x, state: layer(x, state)) for name, make in LAYERS.items()} | {
    "cell": (lambda: nn.Recurrent(cells.Lstm(H)), recur),
    "hgru": (lambda: nn.HgruReal1d(H), lambda layer, x, state: layer(x, initial_state=state, output_final_state=True)),
    "gla": (torch.nn.Identity, attend),
    "delta": (torch.nn.Identity, lambda layer, x, state: attend(layer, x, state, delta_rule)),
}


class Model(torch.nn.Module):
    """With work on both sides, which goes into graphs."""

    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer.cuda(), call
        self.scale = torch.nn.Parameter(torch.ones(H).to(next(layer.parameters(), torch.empty(0, device="cuda"))))

    def forward(self, x, rest):
        y, state = self.call(self.layer, x * self.scale, rest)
        return y.square().sum(), state


def compiled(model):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, mode="reduce-overhead")


@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", STATEFUL)
def test_a_state_is_carried_with_no_clone(name, trains):
    make, call = STATEFUL[name]
    model = Model(make(), call)
    xs, found = torch.randn(6, T, B, H).to(model.scale), []
    for function in model, compiled(model):
        state, kept = None, []
        for x in xs:
            with torch.set_grad_enabled(trains):
                loss, state = function(x, state)
            grads = torch.autograd.grad(loss, [*model.parameters()]) if trains else []
            state = tree_map(torch.detach, state)
            kept += [*tree_leaves(state), *[grad.clone() for grad in grads]]
        found.append(kept)
    assert_same(*found, 3e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_packed_input_of_equal_shape_and_other_lengths(name):
    def call(layer, data, packing):
        y, state = layer(PackedSequence(data, *packing))
        return y.data, state

    model = Model(LAYERS[name](), call)
    function = compiled(model)
    for lengths in [[6, 3, 3], [1, 5, 6], [4, 6, 2]] * 2:
        data, *packing = pack_padded_sequence(torch.randn(T, B, H).to(model.scale), lengths, enforce_sorted=False)
        found = []
        for each in function, model:
            loss, state = each(data, packing)
            found.append([loss.detach(), state, torch.autograd.grad(loss, [*model.parameters()])])
        assert_same(*found, 3e-3)
