import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from fastrnn.nn import GRU, LSTM, RNN, convert

from .rnn_helpers import FP32, H, I, assert_same


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.LSTM(I, H, batch_first=True)
        self.others = nn.ModuleList([nn.GRU(H, H, 2, dropout=0.5), nn.RNN(H, H)])
        self.shared = self.others[0]

    def forward(self, x):
        for layer in self.first, *self.others, self.shared:
            x = layer(x)[0]
        return x


def test_results_parameters_and_mode_stay(rnn_device):
    model, x = Model().to(rnn_device).eval(), torch.randn(2, 3, I, device=rnn_device)
    model.first.weight_ih_l0.requires_grad_(False)
    expected, parameters, keys = model(x), list(model.parameters()), list(model.state_dict())
    assert convert(model) is model
    assert [type(layer) for layer in (model.first, *model.others)] == [LSTM, GRU, RNN]
    assert model.shared is model.others[0]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == keys
    assert not model.first.weight_ih_l0.requires_grad
    assert not any(module.training for module in model.modules())
    assert_same(model(x), expected, FP32)


def test_a_bare_layer_keeps_its_hooks_and_converts_once():
    layer, calls = nn.GRU(I, H), []
    layer.register_forward_hook(lambda module, *_: calls.append(type(module)))
    assert convert(convert(layer)) is layer
    layer(torch.ones(2, I))
    assert calls == [GRU]


def test_a_converted_model_pickles():
    model, x = convert(Model().eval()), torch.randn(2, 3, I)
    loaded = pickle.loads(pickle.dumps(model))
    assert type(loaded.first) is LSTM
    assert_same(loaded(x), model(x))


def test_parametrisations_stay_and_can_be_removed(rnn_device):
    with torch.no_grad():  # Otherwise the layer caches a weight with a graph, which cannot be copied.
        layer = parametrizations.weight_norm(nn.LSTM(I, H, device=rnn_device), "weight_hh_l0")
        twin, x = copy.deepcopy(layer), torch.randn(3, 2, I, device=rnn_device)
    convert(layer)
    assert isinstance(layer, LSTM)
    assert isinstance(twin, nn.LSTM)
    assert_same(layer(x), twin(x), FP32)
    parametrize.remove_parametrizations(layer, "weight_hh_l0")
    assert type(layer) is LSTM
    assert_same(layer(x), twin(x), FP32)


def test_a_subclass_is_left_with_a_warning():
    class Custom(nn.LSTM):
        pass

    model = nn.ModuleDict({"encoder": Custom(I, H)})
    with pytest.warns(UserWarning, match="encoder is not converted: Custom is a subclass of torch.nn.LSTM"):
        convert(model)
    assert type(model["encoder"]) is Custom


def test_only_modules_are_accepted():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        convert([nn.LSTM(I, H)])
