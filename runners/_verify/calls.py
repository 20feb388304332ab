"""Carries out a trial: forward and backward, with the outputs and gradients under the family's names."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...factory._bundle import is_floating, tensors_in, widened
from ...factory._compilers import without_compiling
from ...factory._regimes import Tensors, other_values
from ...ops._runtime import private
from .._core.contents import misplaced
from .._core.outcome import GRADIENT
from .._core.runner import Instance
from .._select.own_family import BY_PATH
from .inputs import among_nans, freezing, poisoning
from .oracle import Oracle, Truth
from .score import malformed
from .trials import MOST_GROUPS, Trial


@dataclass(frozen=True)
class Call:
    trial: Trial
    results: Tensors
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with those that cannot be scored
    unasked: tuple[str, ...] = ()  # gradients


def call(instance: Instance, oracle: Oracle, truth: Truth, trial: Trial, cotangents: Tensors | None = None) -> Call:
    """Backward runs if `truth` has gradients, from the oracle's cotangents unless others are given."""
    cotangents = cotangents or oracle.cotangents
    frozen = instance.leaves if trial.frozen == "all" else [instance.leaves[place] for place in _frozen(trial)]
    with freezing(frozen), nullcontext() if trial.compiles else without_compiling():
        if not trial.outputs_apart:
            return _call(instance, oracle, truth, trial, cotangents)
        connected = [name for name in truth.outputs if name not in truth.unconnected]
        groups = filter(None, (connected[start::MOST_GROUPS] for start in range(MOST_GROUPS)))
        parts = ({name: cotangents[name] for name in used} for used in groups)
        return _added([_call(instance, oracle, truth, trial, part) for part in parts])


def _call(instance: Instance, oracle: Oracle, truth: Truth, trial: Trial, cotangents: Tensors) -> Call:
    with instance.context(), trial.mode(), poisoning(instance.case.device) if trial.poisoned else nullcontext():
        out = instance.forward()
        returned = instance.runner.layout.outputs(out)
        if len(returned) != len(truth.outputs):
            expected = ", ".join(truth.outputs)
            complaint = f"is missing or out of place: forward returned {len(returned)} tensors for {expected}"
            return Call(trial, {}, dict.fromkeys(truth.outputs, complaint))
        if instance.runner.layout is BY_PATH and (complaints := misplaced(out, truth.outputs)):
            return Call(trial, {}, complaints)
        later_backward = _second_forward(instance) if trial.second_forward else None
        outputs = dict(zip(truth.outputs, returned, strict=True))
        results = {name: y.detach() for name, y in outputs.items()}
        if not trial.backward:
            return Call(trial, results, unasked=tuple(truth.exact.keys() - outputs.keys()))
        if len(truth.exact) == len(outputs) or any(malformed(y, truth.exact[name]) for name, y in outputs.items()):
            return Call(trial, results)
        # Where the reference detaches an output and the runner does not, the gradients then show it.
        attached = {name: y for name, y in outputs.items() if y.requires_grad and name in cotangents}
        detached = (name for name, y in outputs.items() if not y.requires_grad and name not in truth.unconnected)
        faults = {} if _frozen(trial) else dict.fromkeys(detached, "is detached: no gradient flows through it")
        if not attached:  # With something frozen, backward would raise, as it does after a reentrant checkpoint.
            return Call(trial, results, faults, tuple(truth.exact.keys() - outputs.keys()) if _frozen(trial) else ())
        for _ in range(1 + trial.second_backward):
            given = [among_nans(cotangents[name], trial.arrangement) for name in attached]
            grads = instance.differentiate.gradients([*attached.values()], given, retain=trial.second_backward)
        if later_backward:
            later_backward()
    for name, cotangent in zip(attached, given, strict=True):
        if not torch.equal(cotangent, cotangents[name]):
            faults[name] = "has its incoming gradient overwritten by backward"
    found = {id(leaf): grad.to_dense() for leaf, grad in zip(instance.leaves, grads, strict=True) if grad is not None}
    results |= _by_name(instance, oracle, lambda x: found[id(x)] if id(x) in found else torch.zeros_like(x))
    if len(found) == len(grads):
        return Call(trial, results, faults)
    frozen = _marked(instance, oracle, lambda x: not x.requires_grad)
    # No gradient is as good as a zero one, such as the first gate's in a scan of one step.
    absent = () if trial.outputs_apart else _marked(instance, oracle, lambda x: id(x) not in found)
    faults |= {name: "is missing" for name in absent if name not in frozen and truth.exact[name].value.any()}
    return Call(trial, results, faults, frozen)


def _frozen(trial: Trial) -> tuple[int, ...]:
    return trial.frozen if isinstance(trial.frozen, tuple) else ()


def _by_name(instance: Instance, oracle: Oracle, piece_for: Callable[[Tensor], Tensor]) -> Tensors:
    """From something shaped like each of the bundle's tensors to the same for each of the family's gradients."""
    pieces = instance.runner.layout.tensors(list(map(piece_for, instance.tensors)), instance.case)
    return {GRADIENT + name: x for name, x in zip(oracle.tensors, pieces, strict=True) if is_floating(x)}


def _marked(instance: Instance, oracle: Oracle, holds: Callable[[Tensor], bool]) -> tuple[str, ...]:
    marks = _by_name(instance, oracle, lambda x: torch.full_like(x, holds(x)))
    return tuple(name for name, mark in marks.items() if mark.any())


def _added(calls: list[Call]) -> Call:
    if broken := [one for one in calls if one.faults or one.results.keys() != calls[0].results.keys()]:
        return broken[0]
    totals = {
        name: torch.stack([widened(one.results[name]) for one in calls]).sum(0).to(x.dtype)
        for name, x in calls[0].results.items()
        if name.startswith(GRADIENT)
    }
    return replace(calls[0], results=calls[0].results | totals)


def _second_forward(instance: Instance) -> Callable[[], object]:
    """Returns its backward, which overwrites any gradients that are handed out in a shared workspace."""
    inputs = private.tree_map_only(
        Tensor, lambda x: other_values(x).requires_grad_(x.requires_grad), instance.bundle.inputs
    )
    outputs = [y for y in instance.runner.layout.outputs(instance.bundle.forward(*inputs)) if y.requires_grad]
    cotangents = [y.new_ones(y.shape) for y in outputs]
    return lambda: outputs and instance.differentiate.gradients(outputs, cotangents, also=tensors_in(inputs))
