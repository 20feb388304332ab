"""Checks a built runner against its family's oracle. It knows no family by name."""

import time
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..factory._family import Tensors
from ._conduct import check_not_cached, check_own_backward
from ._oracle import Expectation, Oracle, gradient_name
from ._runner import Instance, is_floating
from ._score import Check, judge

# TorchScript profiles, then rewrites, its forward and its backward over the first four calls.
WARM_CALL = 5


@dataclass(frozen=True)
class Verification:
    checks: list[Check]
    results: Tensors = field(default_factory=dict)
    first_call_ms: float | None = None


def verify(instance: Instance, oracle: Oracle, gradients: bool, inference: bool = False) -> Verification:
    """Judges the first call and a warmed-up one; each tensor keeps its worse verdict."""
    if differing := _differences(instance, oracle, "does not start from the control's seeded values"):
        return Verification(differing)
    with torch.set_grad_enabled(not inference):
        expectation = oracle.expect(instance, gradients)
        instance.synchronize()
        start = time.perf_counter()
        results, faults = _call(instance, oracle, expectation, gradients)
        instance.synchronize()
        first_call_ms = 1e3 * (time.perf_counter() - start)
        first = _judge_all(results, faults, expectation)
        for _ in range(WARM_CALL - 1):
            results, faults = _call(instance, oracle, expectation, gradients)
        warm = _judge_all(results, faults, expectation)
        checks = [_worse(*pair) for pair in zip(first, warm, strict=True)]
        checks = _differences(instance, oracle, "was changed by the call") + checks
        if all(check.verdict != "fail" for check in checks):
            allowed = max(check.allowed or 0 for check in checks)
            checks += check_not_cached(instance) or (check_own_backward(instance, allowed) if gradients else [])
    return Verification(checks, results, first_call_ms)


def _worse(first: Check, warm: Check) -> Check:
    check = max(first, warm, key=lambda check: check.severity)
    if (first.verdict == "fail") == (warm.verdict == "fail"):
        return check
    return replace(check, note=f"{check.note}, only {'on the first call' if check is first else 'after warming up'}")


def _differences(instance: Instance, oracle: Oracle, complaint: str) -> list[Check]:
    with torch.no_grad():
        tensors = instance.runner.layout.tensors(instance.tensors, instance.case)
    if len(tensors) != len(oracle.tensors):
        expected = ", ".join(oracle.tensors)
        return [Check("inputs and params", "fail", note=f"hold {len(tensors)} tensors; expected {expected}")]
    return [
        Check(name, "fail", note=complaint)
        for (name, drawn), found in zip(oracle.tensors.items(), tensors, strict=True)
        if (found.dtype, found.device) != (drawn.dtype, drawn.device) or not torch.equal(found, drawn)
    ]


def _call(
    instance: Instance, oracle: Oracle, expectation: Expectation, gradients: bool
) -> tuple[Tensors, dict[str, str]]:
    """Returns outputs and gradients by name, and what is wrong with those that cannot be scored."""
    layout = instance.runner.layout
    names = [name for name in oracle.family.outputs if name not in layout.omits]
    with instance.context():
        returned = layout.outputs(instance.forward())
        if len(returned) != len(names):
            complaint = f"is missing or out of place: forward returned {len(returned)} tensors for {', '.join(names)}"
            return {}, dict.fromkeys(names, complaint)
        outputs = dict(zip(names, returned, strict=True))
        results = {name: y.detach() for name, y in outputs.items()}
        well_formed = all(
            (y.shape, y.device) == (expectation.values[name].shape, expectation.values[name].device)
            and y.dtype == expectation.dtypes[name]
            for name, y in outputs.items()
        )
        if not (gradients and well_formed):
            return results, {}
        attached = {name: y for name, y in outputs.items() if y.requires_grad}
        faults = {name: "is detached: no gradient flows through it" for name in outputs if name not in attached}
        if not attached:
            return results, faults
        cotangents = [oracle.cotangent(name).clone() for name in attached]
        grads = torch.autograd.grad(list(attached.values()), instance.leaves, cotangents, allow_unused=True)
        for name, cotangent in zip(attached, cotangents, strict=True):
            if not torch.equal(cotangent, oracle.cotangent(name)):
                faults[name] = "has its incoming gradient overwritten by backward"

    found = {id(leaf): grad for leaf, grad in zip(instance.leaves, grads, strict=True)}

    def arranged(pieces: list[Tensor]) -> Tensors:
        named = zip(oracle.tensors, layout.tensors(pieces, instance.case), strict=True)
        return {gradient_name(name): tensor for name, tensor in named if is_floating(tensor)}

    results |= arranged([torch.zeros_like(x) if (grad := found.get(id(x))) is None else grad for x in instance.tensors])
    if any(grad is None for grad in grads):
        absent = arranged([torch.full_like(x, found.get(id(x)) is None) for x in instance.tensors])
        faults |= {name: "is missing" for name, marks in absent.items() if marks.any()}
    return results, faults


def _judge_all(results: Tensors, faults: dict[str, str], expectation: Expectation) -> list[Check]:
    checks = []
    for name, exact in expectation.values.items():
        if name in faults or name not in results:
            checks.append(Check(name, "fail", note=faults.get(name, "could not be taken from these outputs")))
        else:
            yardsticks = [distances[name] for distances in expectation.yardsticks]
            checks.append(judge(name, results[name], exact, expectation.dtypes[name], yardsticks, expectation.tf32))
    return checks
