import pytest
import torch
from torch import nn

from fastrnn.nn import PolyNorm
from fastrnn.ops._poly_norm.reference import poly_norm_reference

from ..helpers import TOLERANCE, assert_close


def test_starting_state():
    layer = PolyNorm()
    torch.testing.assert_close(layer.state_dict(), {"weight": torch.full((3,), 1 / 3), "bias": torch.zeros(1)})
    assert repr(layer) == "PolyNorm(eps=1e-06)"
    with pytest.raises(ValueError, match="eps is -1"):
        PolyNorm(-1)


def test_reassigned_parameters_and_eps_are_used(device):
    layer, x = PolyNorm().to(device), torch.randn(5, 40, device=device)
    layer(x)
    layer.weight, layer.bias = (nn.Parameter(torch.randn(size, device=device)) for size in (3, 1))
    layer.eps = 0.5
    results = [
        [y, *torch.autograd.grad(y, list(layer.parameters()), x + 1)]
        for y in (layer(x), poly_norm_reference(x, layer.weight, layer.bias, 0.5))
    ]
    for ours, theirs in zip(*results, strict=True):
        assert_close(ours, theirs, TOLERANCE[torch.float32])


def test_autocast_changes_nothing(device):
    layer, x = PolyNorm().to(device), torch.randn(5, 40, device=device).half()
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.float16 and torch.equal(y, layer(x))


def test_backend_names_the_path(hardware):
    x = torch.ones(2, device=hardware)
    assert PolyNorm().backend(x) == {"cpu": "pytorch (cpu)", "cuda": "triton"}[hardware]
    assert PolyNorm().backend(x.double()) == "pytorch (float64)"


def test_compiled_once_for_changing_shapes_and_eps(device):
    layer = PolyNorm().to(device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, layer.eps in (3, 1e-6), (5, 0.5):
        x = torch.randn(rows, 40, device=device, requires_grad=True)
        results = [[y, *torch.autograd.grad(y, [x, *layer.parameters()], x)] for y in (compiled(x), layer(x))]
        torch.testing.assert_close(*results, rtol=0, atol=0)
