import copy
import pickle
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from fastrnn.nn import GRU, LSTM, RNN, Recurrent, convert, revert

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
    assert not isinstance(twin, LSTM)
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


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_one_warning_names_all_that_stays_slow_and_each_remedy():
    class Custom(nn.GRU):
        pass

    model = nn.ModuleDict({"gains": nn.LSTM(I, H), "first": nn.LSTMCell(I, H), "second": nn.GRUCell(I, H)})
    model.update({"own": Custom(I, H), "frozen": torch.jit.script(nn.RNN(I, H))})
    with pytest.warns(UserWarning, match="not converted") as caught:
        convert(model)
    (warning,) = caught
    cells, subclass, scripted = str(warning.message).splitlines()
    assert cells.startswith("first, second are not converted") and "fastrnn.nn.Recurrent" in cells
    assert subclass.startswith("own is") and "fastrnn.nn.GRU" in subclass
    assert scripted.startswith("frozen is") and "TorchScript" in scripted
    assert warning.filename == __file__


def test_nothing_is_said_of_what_is_fast():
    class Custom(LSTM):
        pass

    cell = nn.GRUCell(I, H)
    model = nn.ModuleList([cell, Recurrent(cell), Recurrent(nn.Sequential(nn.RNNCell(I, H))), Custom(I, H), GRU(I, H)])
    with warnings.catch_warnings(action="error"):
        assert [type(module) for module in convert(model)] == [nn.GRUCell, Recurrent, Recurrent, Custom, GRU]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_a_reverted_model_is_scripted_and_quantised():
    model, x = convert(Model().eval()), torch.randn(2, 3, I)
    expected, parameters = model(x), list(model.parameters())
    assert revert(model) is model
    assert [type(layer) for layer in (model.first, *model.others)] == [nn.LSTM, nn.GRU, nn.RNN]
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert_same(model(x), expected)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_same(torch.jit.script(nn.Sequential(model.first))(x), model.first(x))
    assert type(torch.ao.quantization.quantize_dynamic(model).first) is torch.ao.nn.quantized.dynamic.LSTM
    assert b"fastrnn" not in pickle.dumps(model.others)


def test_a_reverted_layer_keeps_its_parametrisation_and_present_weights(rnn_device):
    layer = parametrizations.weight_norm(GRU(I, H, device=rnn_device), "weight_hh_l0")
    layer.parametrizations.weight_hh_l0.original0.data *= 2
    expected = layer(x := torch.randn(3, 2, I, device=rnn_device))
    assert not isinstance(revert(layer), GRU)
    assert_same(layer(x), expected, FP32)
    assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is nn.GRU


def test_revert_leaves_a_subclass_with_a_warning():
    class Custom(RNN):
        pass

    with pytest.warns(UserWarning, match="the model is not reverted: Custom is a subclass of fastrnn.nn.RNN"):
        assert type(revert(Custom(I, H))) is Custom


def test_a_forward_kept_on_the_instance_follows_the_class():
    layer, x = nn.GRU(I, H), torch.randn(3, 2, I)
    layer.kept, layer.forward = layer.forward, lambda *args, **kwargs: layer.kept(*args, **kwargs)
    expected = layer(x)
    assert_same(convert(layer)(x, reset=torch.zeros(3, 2, dtype=torch.bool)), expected, FP32)
    assert_same(revert(layer)(x), expected)


@pytest.mark.parametrize("kind", [LSTM, GRU, RNN])
def test_a_forward_that_a_wrapper_holds_runs_after_revert(kind):
    layer, x = kind(I, H), torch.randn(3, 2, I)
    held, expected = layer.forward, layer(x)
    layer.forward = lambda *args, **kwargs: held(*args, **kwargs)
    assert_same(revert(layer)(x), expected)
    with pytest.raises(TypeError, match="reset"):
        layer(x, reset=torch.zeros(3, 2, dtype=torch.bool))


@pytest.mark.parametrize("function", [convert, revert])
def test_only_modules_are_accepted(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        function([nn.LSTM(I, H)])
