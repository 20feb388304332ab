import copy
import importlib.util
import json
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parent.parent
# Largest error over the largest magnitude: some tens of roundings in fp32, a few in 16 bits.
TOLERANCE = {
    torch.float64: 1e-12,
    torch.complex128: 1e-12,
    torch.float32: 4e-6,
    torch.complex64: 4e-6,
    torch.float16: 3e-3,
    torch.bfloat16: 2.4e-2,
}
REAL_DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def load_script(name, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # Scripts add the checkout to it.
    spec = importlib.util.spec_from_file_location(name, ROOT / "scripts" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float64))


def assert_close(actual, expected, tolerance, name="result"):
    assert actual.shape == expected.shape, name
    if expected.numel():
        error = (widened(actual) - widened(expected)).abs().max()
        assert error <= tolerance * expected.abs().max(), f"{name}: error {error:.2e} of {expected.abs().max():.2e}"


def assert_matches(function, reference, *inputs, module=None, long_sums=False, slack=1):
    """Outputs and all gradients agree with the reference in float64. A module is passed as the first argument.

    Rounding grows with the length of a sum, so `long_sums` also allows four times the reference's own error.
    """
    cotangents = []

    def evaluate(call, wide):
        arguments = [x if x is None else (widened(x) if wide else x).detach().requires_grad_() for x in inputs]
        leaves = {f"input {index}": x for index, x in enumerate(arguments) if x is not None}
        if module is not None:
            arguments.insert(0, copy.deepcopy(module).double() if wide else module)
            leaves |= dict(arguments[0].named_parameters())
        outputs = [y for y in tree_leaves(call(*arguments)) if y is not None]
        cotangents[:] = cotangents or [torch.randn_like(y) for y in outputs]
        given = [g.to(y.dtype) for g, y in zip(cotangents, outputs, strict=True)]
        grads = torch.autograd.grad(outputs, list(leaves.values()), given, materialize_grads=True)
        named = {f"output {index}": y.detach() for index, y in enumerate(outputs)}
        return named | {f"gradient of {name}": g for name, g in zip(leaves, grads, strict=True)}

    tolerance = slack * max(TOLERANCE[x.dtype] for x in inputs if x is not None)
    actual, expected = evaluate(function, wide=False), evaluate(reference, wide=True)
    honest = evaluate(reference, wide=False) if long_sums else expected
    assert actual.keys() == expected.keys()
    for name, exact in expected.items():
        lost = ((honest[name] - exact).abs().max() / exact.abs().max()).item() if long_sums else 0
        assert_close(actual[name], exact, max(tolerance, 4 * lost), name)


def golden_cases(name):
    path = ROOT.parent / "shared" / "golden" / f"{name}.json"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="the golden files are absent"))]
    return [pytest.param(case, id=case["name"]) for case in json.loads(path.read_text())]


def assert_golden(case, outputs, leaves, tolerance):
    def expected(group, name, like):
        return torch.tensor(case[group][name], dtype=like.dtype, device=like.device)

    loss = sum((y * expected("cotangents", name, y)).sum() for name, y in outputs.items())
    grads = dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))
    for group, results in ("outputs", outputs), ("grads", grads):
        assert results.keys() == case[group].keys()
        for name, result in results.items():
            want = expected(group, name, result)
            assert result.shape == want.shape
            assert (result - want).abs().max() <= tolerance * max(1, want.abs().max()), f"{group} {name}"


def transposing_saved_tensors():
    """Backward gets the same values with other strides, as it may from an offloading hook."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.transpose(0, -1).contiguous(), lambda x: x.transpose(0, -1)
    )
