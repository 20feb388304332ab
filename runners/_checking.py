"""Builds and verifies the runners of a contest."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .._unsupported import Unsupported
from ..factory._family import Tensors
from ._conduct import check_randomness
from ._contexts import on_device, tf32_switches
from ._oracle import Oracle
from ._outcome import Outcome
from ._runner import Instance, RNNRunner
from ._score import distance, norms, widened
from ._selection import Contest
from ._verification import verify


@contextmanager
def running(contest: Contest) -> Iterator[None]:
    """One device and one precision for all its runners."""
    with on_device(contest.case), tf32_switches(contest.case.tf32):
        yield


def build(runner: RNNRunner, contest: Contest, **overrides: object) -> Instance:
    if objection := contest.family.objection(contest.case):
        raise Unsupported(objection)
    return Instance(runner, contest.case, **overrides)


def check(
    instance: Instance, contest: Contest, oracle: Oracle, outcome: Outcome, gradients: bool, inference: bool = False
) -> Tensors:
    """Records the verdict in `outcome`, and returns the runner's outputs and gradients."""
    runner, overrides = instance.runner, {} if inference else contest.family.determinism(contest.case)
    if runner.unverifiable:
        outcome.notes.append(runner.unverifiable)
        return {}
    randomness = check_randomness(instance) if overrides else []
    if overrides:
        instance = build(runner, contest, **overrides)
        outcome.notes.append("verified with " + ", ".join(f"{key}={value}" for key, value in overrides.items()))
    if gradients and not instance.has_backward:
        gradients = False
        outcome.notes.append("gradients are not checked, as it has no backward")
    verification = verify(instance, oracle, gradients, inference)
    outcome.record_checks(verification.checks + randomness)
    outcome.first_call_ms = None if overrides else verification.first_call_ms
    return verification.results


def check_contest(contest: Contest, gradients: bool, graphs: bool = False) -> Iterator[Outcome]:
    """Yields each runner's outcome as soon as it is known. One that fails does not stop the others."""
    oracle = Oracle(contest.family, contest.case)
    control_results: Tensors = {}

    def examine(runner: RNNRunner, outcome: Outcome) -> None:
        instance = build(runner, contest)
        results = check(instance, contest, oracle, outcome, gradients)
        if outcome.is_control:
            control_results.update(results)
        else:
            # Gradients differ by design when one of the two lacks an output.
            same_loss = runner.layout.omits == contest.control.layout.omits
            comparable = {name: x for name, x in results.items() if same_loss or name in contest.family.outputs}
            outcome.from_control = _differences(comparable, control_results)
        with instance.context():
            outcome.backend = runner.backend(instance.bundle, contest.case)
        if graphs and outcome.backend.startswith("TorchScript"):
            outcome.graph = str(torch.jit.last_executed_optimized_graph())

    for runner in contest.runners:
        outcome = Outcome(runner, runner is contest.control)
        try:
            with running(contest):
                examine(runner, outcome)
        except Exception as error:
            outcome.record_failure(error)
        yield outcome


def _differences(results: Tensors, control: Tensors) -> dict[str, float]:
    differences = {}
    for name, ours in results.items():
        if name in control and (control[name].shape, control[name].device) == (ours.shape, ours.device):
            theirs = widened(control[name])
            differences[name] = distance(ours, theirs).rms / (norms(theirs).rms or 1)
    return differences
