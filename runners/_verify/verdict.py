"""From a runner to its verdict: the one engine behind the commands and the Python functions."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...factory._regimes import Tensors
from .._core import backends
from .._core.comparison import Comparison, build, running
from .._core.outcome import GRADIENT, Check, Outcome
from .._core.runner import Instance, RNNRunner
from .conduct import (
    ALL_TENSORS,
    check_randomness,
)
from .oracle import Oracles
from .score import distance, has_failure, norms
from .trials import Scope
from .verification import Verification

_OTHER_CELL = "it is judged as one of the {} family; for another cell, give its reference as --control FILE.py:CREATOR"


def verify_runner(
    instance: Instance, comparison: Comparison, oracles: Oracles, outcome: Outcome, scope: Scope
) -> Tensors:
    """Records the verdict in `outcome`, and returns the runner's outputs and gradients at the requested size."""
    if instance.runner.unverifiable:
        outcome.notes.append(instance.runner.unverifiable)
        return {}
    checks: list[Check] = []
    if overrides := {} if scope.inference else comparison.family.determinism(comparison.case):
        checks += check_randomness(instance)
        instance = build(instance.runner, comparison, **overrides)
        outcome.notes.append("verified with " + ", ".join(f"{key}={value}" for key, value in overrides.items()))
    if scope.gradients and not instance.has_backward:
        scope = replace(scope, gradients=False)
        outcome.notes.append("gradients are not checked, as it has no backward")

    verification = Verification(instance, oracles, scope)
    with torch.set_grad_enabled(not scope.inference):
        checks[:0] = verification.at_requested_size()
        if not has_failure(checks):
            checks += verification.in_trials()

    outcome.record_checks(checks)
    if instance.runner.spec and not comparison.control.spec and any(check.tensor == ALL_TENSORS for check in checks):
        outcome.notes.append(_OTHER_CELL.format(comparison.family.name))
    if scope.gradients and outcome.status == "ok" and not any(check.tensor.startswith(GRADIENT) for check in checks):
        outcome.notes.append("gradients are not checked, as the reference has none")
    if not checks:
        outcome.notes.append(f"regime {', '.join(scope.regimes)} does not apply to this case")
    outcome.first_call_ms = None if overrides else verification.first_call_ms
    return verification.results


def verify_all(comparison: Comparison, scope: Scope, graphs: bool = False) -> Iterator[Outcome]:
    """Yields each runner's outcome as soon as it is known. One that fails does not stop the others."""
    oracles = Oracles(scope.form_of(comparison.family))
    control_results: Tensors = {}

    def examine(runner: RNNRunner, outcome: Outcome) -> None:
        instance = build(runner, comparison, **scope.overrides)
        outcome.notes += filter(None, [runner.note(instance.case)])
        results = verify_runner(instance, comparison, oracles, outcome, scope)
        if outcome.is_control:
            control_results.update(results)
        else:
            # Gradients differ by design when one of the two lacks an output.
            same_loss = runner.layout.omits == comparison.control.layout.omits
            comparable = {name: x for name, x in results.items() if same_loss or not name.startswith(GRADIENT)}
            outcome.from_control = _differences(comparable, control_results)
        outcome.backend = instance.backend(scope.inference)
        if runner.backend is backends.recurrent and "+ pytorch" in f"+ {outcome.backend}":
            outcome.notes.append(f"it fell back to the plain loop: {outcome.backend}")
        if graphs and outcome.backend.startswith("TorchScript"):
            outcome.graph = str(torch.jit.last_executed_optimized_graph())

    for runner in comparison.runners:
        outcome = Outcome(runner, runner is comparison.control)
        try:
            with running(comparison):
                examine(runner, outcome)
        except Exception as error:
            outcome.record_failure(error)
        yield outcome


def _differences(results: Tensors, control: Tensors) -> dict[str, float]:
    differences = {}
    for name, ours in results.items():
        theirs = control.get(name)
        if theirs is not None and (theirs.shape, theirs.device, theirs.dtype) == (ours.shape, ours.device, ours.dtype):
            differences[name] = distance(ours, theirs).rms / (norms(theirs).rms or 1)
    return differences
