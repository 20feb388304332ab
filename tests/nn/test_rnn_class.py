"""LSTM, GRU and RNN are instances of the classes that they replace, and what tests or changes a class still works."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import fx, nn
from torch.nn.utils import parametrizations, parametrize

from fastrnn.nn import GRU, LSTM, RNN, convert

from ..helpers import ROOT
from .rnn_helpers import FP32, H, I, assert_same

PAIRS = {LSTM: nn.LSTM, GRU: nn.GRU, RNN: nn.RNN}
kinds = pytest.mark.parametrize("kind", PAIRS)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Model(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0]


def assert_compiles(model, x):
    assert_same(torch.compile(model, fullgraph=True, backend="eager")(x), model(x), FP32)


@kinds
def test_a_layer_is_of_the_class_that_it_replaces_and_no_other(kind):
    layer = kind(I, H)
    assert [base for base in PAIRS.values() if isinstance(layer, base)] == [PAIRS[kind]]
    assert issubclass(kind, PAIRS[kind]) and layer.__class__ is kind
    assert not isinstance(PAIRS[kind](I, H), kind)


def test_an_initialiser_that_tests_the_class_reaches_a_converted_layer():
    model = convert(Model(nn.LSTM(I, H)))
    model.apply(lambda module: nn.init.ones_(module.bias_hh_l0) if isinstance(module, nn.LSTM) else None)
    assert model.rnn.bias_hh_l0.eq(1).all()
    assert_compiles(model, torch.randn(3, 2, I))


@kinds
def test_compiled_code_sees_the_same_class(kind):
    layer, base = kind(I, H), PAIRS[kind]

    def function(x):
        answers = isinstance(layer, base), isinstance(layer, (nn.Linear, base)), issubclass(type(layer), base)
        return layer(x)[0], (*answers, layer.__class__ is kind)

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.randn(3, 2, I))[1] == (True,) * 4


def test_the_compiler_still_refuses_torchs_own_layer():
    x = torch.randn(3, 2, I)
    assert_compiles(Model(LSTM(I, H)), x)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="LSTM"):
        assert_compiles(Model(nn.LSTM(I, H)), x)


def test_eager_code_does_not_depend_on_the_compilers_insides(monkeypatch):
    monkeypatch.setattr("torch._dynamo.variables.builder.VariableBuilder", type("Changed", (), {}))
    assert LSTM(I, H).__class__ is LSTM


@pytest.mark.parametrize("compiled", ["layer", "lambda x: layer(x)"])
def test_a_layer_loads_no_compiler_and_compiles_once_that_is_loaded(compiled):
    code = f"""
import copy, sys, torch, fastrnn.nn
from torch import nn
layer, x = copy.deepcopy(fastrnn.nn.GRU(2, 3)), torch.ones(4, 1, 2)
assert not isinstance(layer, nn.LSTM) and "torch._dynamo" not in sys.modules
torch.compile({compiled}, fullgraph=True, backend="eager")(x)
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, timeout=300)


class Doubling(GRU):
    def __init__(self):
        super().__init__(I, H)

    def forward(self, x):
        return 2 * super().forward(x)[0]


@pytest.mark.parametrize("make", [lambda: LSTM(I, H), lambda: RNN(I, H, 1, "relu"), Doubling])
@pytest.mark.parametrize(
    "duplicate",
    [
        copy.copy,
        copy.deepcopy,
        lambda layer: pickle.loads(pickle.dumps(layer)),
        lambda layer: pickle.loads(pickle.dumps(layer, protocol=1)),
    ],
)
def test_copies_keep_the_class(make, duplicate):
    layer, x = make(), torch.randn(3, 2, I)
    twin = duplicate(layer)
    assert type(twin) is type(layer)
    assert_same(twin(x), layer(x))


@kinds
def test_a_replica_keeps_the_class(kind):
    assert type(kind(I, H)._replicate_for_data_parallel()) is kind


def test_a_subclass_compiles():
    assert_compiles(Doubling(), torch.randn(3, 2, I))


@kinds
def test_parametrising_a_layer_keeps_it_ours(kind):
    with torch.no_grad():  # Otherwise the layer caches a weight with a graph, which cannot be copied.
        layer = copy.deepcopy(parametrizations.weight_norm(kind(I, H), "weight_hh_l0"))
    assert isinstance(layer, kind) and isinstance(layer, PAIRS[kind])
    assert not hasattr(kind, "weight_hh_l0")
    assert_compiles(Model(layer), torch.randn(3, 2, I))
    assert type(parametrize.remove_parametrizations(layer, "weight_hh_l0")) is kind


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_older_weight_norm_compiles():
    assert_compiles(Model(nn.utils.weight_norm(LSTM(I, H), "weight_hh_l0")), torch.randn(3, 2, I))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*deprecated")
def test_dynamic_quantisation_passes_a_layer_by():
    model, x = nn.Sequential(Model(LSTM(I, H)), nn.Linear(H, 2)), torch.randn(3, 2, I)
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert (type(quantised[0].rnn), type(quantised[1])) == (LSTM, torch.ao.nn.quantized.dynamic.Linear)
    assert_same(quantised[0](x), model[0](x))


@pytest.mark.parametrize(
    ("kind", "options"), [(GRU, {"proj_size": 1}), (RNN, {"proj_size": 0}), (RNN, {"nonlinearity": "gelu"})]
)
def test_a_constructor_refuses_in_pytorchs_words(kind, options):
    with pytest.raises(ValueError) as theirs:
        PAIRS[kind](I, H, **options)
    with pytest.raises(ValueError) as ours:
        kind(I, H, **options)
    assert str(ours.value) == str(theirs.value)


@kinds
def test_flatten_parameters_in_forward_compiles(rnn_device, kind, monkeypatch):
    class Flattening(Model):
        def forward(self, x):
            self.rnn.flatten_parameters()
            return super().forward(x)

    model, calls, flatten = Flattening(kind(I, H, device=rnn_device)), [], nn.RNNBase.flatten_parameters
    # On a CPU, PyTorch returns before it comes to what cannot be traced.
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", lambda self: calls.append(flatten(self)))
    assert_compiles(model, torch.randn(3, 2, I, device=rnn_device))
    assert len(calls) == 1  # The eager call's


@kinds
def test_symbolic_tracing_keeps_the_layer_as_a_leaf(kind):
    model, x = Model(kind(I, H)), torch.randn(3, 2, I)
    traced = fx.symbolic_trace(model)
    assert traced.rnn is model.rnn
    assert_same(traced(x), model(x))


def test_symbolic_tracing_runs_nothing_twice():
    hooked = LSTM(I, H)
    hooked.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    for model in Model(hooked), Model(Doubling()):
        with pytest.raises(fx.proxy.TraceError):
            fx.symbolic_trace(model)
