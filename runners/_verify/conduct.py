"""Checks of how a runner behaves that need no float64. Each returns its failures."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...factory._bundle import is_floating, tensors_in
from ...factory._family import Tensors
from ...factory._regimes import other_values
from ...ops._runtime import private
from .._core.contents import held_tensors
from .._core.errors import defined_at
from .._core.outcome import GRADIENT, Check
from .._core.runner import Instance
from .inputs import arranged, assign, overwrite, restoring
from .judge import Judge
from .oracle import Oracle
from .score import distance, norms
from .trials import Trial

ALL_TENSORS = "inputs and params"
_LARGE = 0.02  # of the signal


def check_start(instance: Instance, drawn: Tensors) -> list[Check]:
    checks = _check_holds(instance, drawn, "does not start from the control's seeded values")
    place = defined_at(instance.runner.creator)
    return [replace(check, note=f"{check.note}, in the creator{place}") for check in checks] if place else checks


def check_unchanged(instance: Instance, given: Tensors) -> list[Check]:
    return _check_holds(instance, given, "was changed by the call")


def _check_holds(instance: Instance, expected: Tensors, complaint: str) -> list[Check]:
    """`complaint` is for a tensor whose values differ."""
    try:
        with torch.no_grad():
            tensors = instance.runner.layout.tensors(instance.tensors, instance.case)
    except (RuntimeError, IndexError):  # The layout does not fit them.
        tensors = instance.tensors
    if len(tensors) != len(expected):
        return [Check(ALL_TENSORS, "fail", note=f"hold {len(tensors)} tensors; expected {', '.join(expected)}")]
    checks = []
    for (name, wanted), found in zip(expected.items(), tensors, strict=True):
        ours, theirs = (f"{list(x.shape)} {x.dtype} on {x.device}" for x in (found, wanted))
        if ours != theirs:
            checks.append(Check(name, "fail", note=f"is {ours}; expected {theirs}"))
        elif not _are_equal(found, wanted):
            checks.append(Check(name, "fail", note=complaint))
    return checks


def check_not_cached(instance: Instance, oracle: Oracle, before: Sequence[Tensor]) -> list[Check]:
    """Timing repeats one call, so a runner that remembered its result would look fast."""
    with restoring(instance) as originals:
        overwrite(instance, list(map(other_values, originals)))
        with instance.context():
            after = instance.runner.layout.outputs(instance.forward())
        unchanged = len(before) == len(after) and all(map(torch.equal, before, after))
    # A function such as a sign or a normalisation rightly ignores the scale of its inputs.
    if unchanged and oracle.depends_on_scale():
        return [Check("outputs", "fail", note="stay the same when the inputs change, as if cached")]
    return []


def check_randomness(instance: Instance) -> list[Check]:
    """What can be asked of a runner whose values are random: that they are finite, and really random."""

    def flat_outputs() -> Tensor:
        with instance.context():
            return torch.cat([y.detach().flatten() for y in tensors_in(instance.forward())])

    calls = (flat_outputs() for _ in range(50))  # A tiny case can repeat by chance.
    first = next(calls)
    if not first.isfinite().all():
        return [Check("outputs", "fail", note="have NaN or infinity with randomness on")]
    if all(torch.equal(first, outputs) for outputs in calls):
        return [Check("outputs", "fail", note="never change between calls, but should be random")]
    return []


def check_own_backward(judge: Judge, checks: list[Check]) -> list[Check]:
    """The bundle's `backward` is what gets timed, so it must leave the gradients that autograd finds."""
    if len(judge.truth.exact) == len(judge.truth.outputs):
        return []
    instance = judge.instance
    arrived: dict[int, Tensor] = {}

    def tapped(y: Tensor) -> Tensor:
        if y.requires_grad:
            y = y.view_as(y)  # The hook then sees only what comes from outside, not from another output.
            key = id(y)
            y.register_hook(lambda grad: arrived.update({key: grad.clone()}))
        return y

    instance.clear_gradients()
    with instance.context():
        out = instance.forward()
        arguments = instance.backward_arguments(out)
        if not is_pair(arguments):
            out = private.tree_map_only(Tensor, tapped, out)
            arguments = instance.backward_arguments(out)
        given = [x.clone() for x in tensors_in(arguments[1])] if is_pair(arguments) else None
        instance.backward(arguments)
        left = [leaf.grad for leaf in instance.leaves]
        instance.clear_gradients()
    if all(grad is None for grad in left):
        return [Check("backward", "fail", note="leaves no gradients")]
    with instance.context():  # Once more, since it may reset what a call changes.
        if given is None:
            places = [place for place, y in enumerate(_outputs(out)) if id(y) in arrived]
            given = [arrived[id(_outputs(out)[place])] for place in places]
            again = _outputs(instance.forward())
            outputs = [again[place] for place in places]
        else:
            outputs = tensors_in(instance.backward_arguments(instance.forward())[0])
        if not given:
            return [
                Check("backward", "inconclusive", note="takes no (output, gradient), and sends none through autograd")
            ]
        if not any(x.any() for x in given) and any(x.numel() for x in given):
            return [Check("backward", "fail", note="starts from gradients that are all zero, which run faster")]
        expected = instance.differentiate.gradients(outputs, given)
    if missing := sum(ours is None and theirs is not None for ours, theirs in zip(left, expected, strict=True)):
        return [Check("backward", "fail", note=f"leaves {missing} of {len(left)} tensors without a gradient")]
    if not agree(left, expected, most_allowed(checks), judge.cancelling()):
        return [Check("backward", "fail", note="leaves other gradients than autograd finds for its output")]
    return []


def check_expanded(judge: Judge, trial: Trial) -> list[Check]:
    """`y.sum()` and `y.sum(0)` hand backward tensors with strides of 0, which must act as their plain copies do."""
    constant = {
        name: torch.full_like(x, 0.75 - place % 5) for place, (name, x) in enumerate(judge.oracle.cotangents.items())
    }
    plain, checks = judge.call(trial, constant).results, {}
    for arrangement in "expanded", "expanded rows":
        results = judge.call(replace(trial, arrangement=arrangement), constant).results
        for name in (name for name in plain if name.startswith(GRADIENT)):
            usual = judge.allowed(name)
            assert usual.limits and usual.allowed is not None
            allowed = 4 * (usual.limits.rms + usual.allowed * norms(plain[name]).rms)
            if not (_are_equal(results[name], plain[name]) or distance(results[name], plain[name]).rms <= allowed):
                checks[name] = Check(name, "fail", note="changes")
            checks.setdefault(name, Check(name, "pass"))
    return list(checks.values())


def check_expanded_inputs(judge: Judge, trial: Trial) -> list[Check]:
    """Equal rows may be a degenerate case that magnifies rounding, so only a large difference counts."""
    assign(judge.instance, judge.oracle.tensors)
    with restoring(judge.instance):
        with arranged(judge.instance, trial.arrangement, trial.moves):
            expanded = {name: y.clone() for name, y in judge.call(trial).results.items()}
        plain = {name: y.clone() for name, y in judge.call(trial).results.items()}  # The rows have stayed equal.
    checks = []
    for name, y in plain.items():
        usual, exact = judge.allowed(name).limits, judge.truth.exact[name]
        if usual and is_floating(y) and name in expanded and norms(y).max < math.inf:
            allowed = 4 * usual.rms + _LARGE * (exact.signal.rms + norms(y).rms)
            is_same = distance(expanded[name], y).rms <= allowed
            checks.append(Check(name, "pass") if is_same else Check(name, "fail", note="changes"))
    return checks


def most_allowed(checks: list[Check]) -> float:
    return max((check.allowed or 0 for check in checks), default=0)


def agree(
    ours: Sequence[Tensor | None], theirs: Sequence[Tensor | None], allowed: float, noisy: Collection[int] = ()
) -> bool:
    """Each side may be as far as `allowed`, a relative RMS error, from the truth.

    At the places in `noisy` both hold only rounding error, which atomic sums change from call to call.
    """
    compared = (pair for place, pair in enumerate(zip(ours, theirs, strict=True)) if place not in noisy)
    pairs = ((a.to_dense(), b.to_dense()) for a, b in compared if a is not None and b is not None)
    return all(
        _are_equal(a, b) or (is_floating(a) and distance(a, b).rms <= 2 * allowed * norms(b).rms) for a, b in pairs
    )


def is_pair(arguments: Any) -> bool:
    """Outputs, and a gradient for each."""
    if len(arguments) != 2:
        return False
    outputs, gradients = map(tensors_in, arguments)
    return bool(outputs) and [y.shape for y in outputs] == [g.shape for g in gradients]


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _outputs(out: object) -> list[Tensor]:
    return list(held_tensors(out, "").values())
