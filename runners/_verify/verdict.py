"""Builds and verifies the runners of a comparison: the one engine behind the commands and the Python functions."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...factory._family import Tensors
from .._core.comparison import Comparison, build, running
from .._core.errors import Unverifiable
from .._core.outcome import Check, Outcome
from .._core.runner import Instance, RNNRunner
from .conduct import check_randomness
from .oracle import GRADIENT, Oracles
from .score import distance, has_failure, norms
from .trials import Trials
from .verification import Scope, Verification, check_start, verify


def check(instance: Instance, comparison: Comparison, oracles: Oracles, outcome: Outcome, scope: Scope) -> Tensors:
    """Records the verdict in `outcome`, and returns the runner's outputs and gradients at the requested size."""
    runner, overrides = instance.runner, {} if scope.inference else comparison.family.determinism(comparison.case)
    if runner.unverifiable:
        outcome.notes.append(runner.unverifiable)
        return {}
    randomness = check_randomness(instance) if overrides else []
    if overrides:
        instance = build(runner, comparison, **overrides)
        outcome.notes.append("verified with " + ", ".join(f"{key}={value}" for key, value in overrides.items()))
    if scope.gradients and not instance.has_backward:
        scope = replace(scope, gradients=False)
        outcome.notes.append("gradients are not checked, as it has no backward")

    with torch.set_grad_enabled(not scope.inference):
        verification = _at_requested_size(instance, oracles, scope)
        checks = verification.checks + randomness
        if not has_failure(checks):
            checks += Trials(instance, oracles, scope).checks()
    outcome.record_checks(checks)
    has_gradients = any(check.tensor.startswith(GRADIENT) for check in checks)
    if scope.gradients and outcome.status == "ok" and not has_gradients:
        outcome.notes.append("gradients are not checked, as the reference has none")
    if not checks:
        outcome.notes.append(f"regime {', '.join(scope.regimes)} does not apply to this case")
    outcome.first_call_ms = None if overrides else verification.first_call_ms
    return verification.results


def _at_requested_size(instance: Instance, oracles: Oracles, scope: Scope) -> Verification:
    oracle = oracles.get(instance.case)
    try:
        if scope.regimes and "default" not in scope.regimes:
            return Verification(check_start(instance, oracle.tensors))
        return verify(instance, oracle, scope)
    except Unverifiable as reason:
        return Verification([Check("outputs", "inconclusive", note=f"cannot be judged: {reason}")])


def check_comparison(comparison: Comparison, scope: Scope, graphs: bool = False) -> Iterator[Outcome]:
    """Yields each runner's outcome as soon as it is known. One that fails does not stop the others."""
    oracles = Oracles(comparison.family)
    control_results: Tensors = {}

    def examine(runner: RNNRunner, outcome: Outcome) -> None:
        instance = build(runner, comparison, **scope.overrides)
        results = check(instance, comparison, oracles, outcome, scope)
        if outcome.is_control:
            control_results.update(results)
        else:
            # Gradients differ by design when one of the two lacks an output.
            same_loss = runner.layout.omits == comparison.control.layout.omits
            comparable = {name: x for name, x in results.items() if same_loss or not name.startswith(GRADIENT)}
            outcome.from_control = _differences(comparable, control_results)
        outcome.backend = instance.backend(scope.inference)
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
