"""HGRU calls its projections and its norm whenever a call would do more than use their parameters."""

import contextlib
import functools
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.nn.modules import module as modules

from fastrnn.nn import Hgru1d, HgruReal1d

from ..helpers import ROOT, assert_close

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:Using a non-full backward hook")
PARTS = ["input_proj", "lambda_proj", "gate", "norm"]


def bent(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        return function(*args, **kwargs).cos()

    return call


def patch(owner, name):
    return mock.patch.object(owner, name, bent(getattr(owner, name)))


def only_for(part, hook):
    return lambda module, *rest: hook(module, *rest) if module is part else None


def after(module, args, output):
    return output.cos()


def before(module, args):
    return args[0].cos()


def triple(module, gradients, *_):
    return tuple(3 * gradient for gradient in gradients)


class Scaled(torch.Tensor):
    """Like a quantised weight, it means something other than what its memory holds."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function in (F.linear, F.layer_norm):
            with torch._C.DisableTorchFunctionSubclass():
                return 3 * function(*args, **(kwargs or {}))
        return nn.Parameter.__torch_function__(function, types, args, kwargs or {})


def subclass(part, name):
    return mock.patch.dict(part._parameters, {name: getattr(part, name).detach().as_subclass(Scaled)})


def compile_alone(part):
    torch.compiler.reset()
    part.compile(backend="eager")
    part._compiled_call_impl = bent(part._compiled_call_impl)  # A backend may compute what it likes.
    return contextlib.nullcontext()


CHANGES = {
    "forward": lambda part: patch(part, "forward"),
    "_call_impl": lambda part: patch(part, "_call_impl"),
    "class forward": lambda part: patch(type(part), "forward"),
    "class __call__": lambda part: patch(type(part), "__call__"),
    "class _call_impl": lambda part: patch(type(part), "_call_impl"),
    "functional": lambda part: patch(F, "linear" if type(part) is nn.Linear else "layer_norm"),
    "hook": lambda part: part.register_forward_hook(after),
    "pre-hook": lambda part: part.register_forward_pre_hook(before),
    "backward hook": lambda part: part.register_full_backward_hook(triple),
    "backward pre-hook": lambda part: part.register_full_backward_pre_hook(triple),
    "global hook": lambda part: modules.register_module_forward_hook(only_for(part, after)),
    "global pre-hook": lambda part: modules.register_module_forward_pre_hook(only_for(part, before)),
    "global backward hook": lambda part: modules.register_module_full_backward_hook(only_for(part, triple)),
    "global backward pre-hook": lambda part: modules.register_module_full_backward_pre_hook(only_for(part, triple)),
    "compiled": compile_alone,
    "weight subclass": lambda part: subclass(part, "weight"),
    "bias subclass": lambda part: subclass(part, "bias"),
}


@pytest.fixture(autouse=True)
def kind_of_global_backward_hooks(monkeypatch):
    """PyTorch remembers it after the hook has gone."""
    monkeypatch.setattr(modules, "_global_is_full_backward_hook", None)


def step(function, x):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), *torch.autograd.grad(y.sin().sum(), x)


def assert_follows_the_reference(function, layer, x):
    for actual, expected in zip(step(function, x), step(layer.forward_naive, x), strict=True):
        assert_close(actual, expected, 2e-5)


@pytest.mark.parametrize("change", CHANGES)
def test_the_kernels_stand_aside(kernel_device, change):
    for name in PARTS:
        layer, x = Hgru1d(4).to(kernel_device), torch.randn(5, 2, 4, device=kernel_device)
        assert layer.backend(x).startswith("triton")
        unchanged = step(layer.forward_naive, x)[1]
        with CHANGES[change](getattr(layer, name)):
            assert not torch.allclose(step(layer.forward_naive, x)[1], unchanged, rtol=1e-2)
            assert_follows_the_reference(layer, layer, x)
            assert layer.backend(x) == "pytorch (a projection or the norm is hooked or replaced)"


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_norm_is_called_in_16_bits_on_the_cpu(change):
    layer, x = Hgru1d(8), torch.randn(5, 2, 8)
    with CHANGES[change](layer.norm):
        expected = step(layer, x)
    layer.half()
    with CHANGES[change](layer.norm) if change != "compiled" else contextlib.nullcontext():
        for ours, theirs in zip(step(layer, x.half()), expected, strict=True):
            assert_close(ours, theirs, 2e-2)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("norm", lambda: nn.LayerNorm((2, 4))),
        ("norm", lambda: nn.LayerNorm(4, bias=False)),
        ("gate", lambda: nn.Linear(4, 1)),
    ],
    ids=["norm over two axes", "norm without bias", "one gate for all features"],
)
def test_a_part_of_another_shape(kernel_device, name, make):
    layer, x = HgruReal1d(4), torch.randn(5, 2, 4)
    setattr(layer, name, make())
    expected = layer.forward_naive(x)
    assert_close(layer.to(kernel_device)(x.to(kernel_device)).cpu(), expected, 2e-5)
    assert_close(layer.to("cpu", torch.float16).forward_naive(x.half()), expected, 2e-2)


@pytest.mark.parametrize("change", [None, "forward", "class forward", "hook", "global hook"])
def test_compiled_whole(kernel_device, change):
    layer, x, graphs = Hgru1d(4).to(kernel_device), torch.randn(5, 2, 4, device=kernel_device), []
    torch.compiler.reset()
    function = torch.compile(lambda x: layer(x), fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with CHANGES[change](layer.gate) if change else contextlib.nullcontext():
        assert_follows_the_reference(function, layer, x)
    assert ["hgru_mix" in graph.code for graph in graphs] == [change is None]


def test_a_forward_set_after_compiling(kernel_device):
    """The compiler notices that on torch.nn's own layers."""
    layer, x = Hgru1d(4).to(kernel_device), torch.randn(5, 2, 4, device=kernel_device)
    torch.compiler.reset()
    function = torch.compile(layer, fullgraph=True, backend="eager")
    step(function, x)
    layer.gate.forward = lambda x: x.repeat(1, 1, 2)
    assert_follows_the_reference(function, layer, x)


def test_tracers_do_not_count_as_a_change(kernel_device):
    layer, x = Hgru1d(4).to(kernel_device), torch.randn(5, 2, 4, device=kernel_device)
    assert "hgru_mix" in make_fx(lambda x: layer(x))(x).code


def test_a_patch_that_is_older_than_the_import():
    code = (
        "import torch; own = torch.nn.Linear.forward; torch.nn.Linear.forward = lambda *args: own(*args) + 1\n"
        "from fastrnn.nn._plain import is_torch_nn_unpatched as unpatched\n"
        "print(unpatched()); torch.nn.Linear.forward = own; print(unpatched())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["False", "True"]
