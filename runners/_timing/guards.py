"""Checks that what was timed is all of the work: with fresh values in the same buffers, and against the control."""

from dataclasses import replace

import torch

from ...factory._bundle import tensors_in
from .._core.contents import held_tensors
from .._core.outcome import Check
from .._core.runner import Instance
from .._verify.conduct import agree, is_pair
from .._verify.inputs import assign, restoring
from .._verify.judge import Judge
from .._verify.oracle import Oracle
from .._verify.trials import FRESH, PLAIN, Scope
from .clocks import Replay

AFTER_TIMING = replace(FRESH, name="after_timing")


def check_timed_call(instance: Instance, oracle: Oracle, scope: Scope) -> list[Check]:
    with restoring(instance), torch.set_grad_enabled(not scope.inference):
        assign(instance, oracle.tensors)
        judge = Judge(instance, oracle, scope.gradients and instance.has_backward)
        return [replace(check, regime=AFTER_TIMING.name) for check in judge.checks(judge.call(PLAIN))]


def replays_all_work(instance: Instance, replay: Replay, oracle: Oracle, scope: Scope, allowed: float) -> bool:
    """A graph holds only what capture saw: not work on a stream of the runner's own, nor on the host."""
    with restoring(instance):
        assign(instance, oracle.tensors)
        with instance.context():
            replay()
        with instance.context(), torch.set_grad_enabled(not scope.inference):
            out = instance.forward()
            if not agree(replay.outputs, [y.detach() for y in held_tensors(out, "").values()], allowed):
                return False
            if not is_pair(replay.arguments):
                return True
            outputs = tensors_in(instance.backward_arguments(out)[0])
            gradients = instance.differentiate.gradients(outputs, tensors_in(replay.arguments[1]))
        return agree(replay.gradients, gradients, allowed) or agree(
            replay.gradients, gradients, allowed, Judge(instance, oracle, True).cancelling()
        )


def unequal_backward(instance: Instance, control: Instance) -> list[str]:
    """A user's `backward_setup` may pick fewer outputs than the control's, and so skip work."""
    ours, theirs = map(_backward_start, (instance, control))
    sizes = f"its backward starts from {ours} elements of gradient and the control's from {theirs}"
    return [f"warning: {sizes}, so they may not do equal work"] if ours and theirs and ours != theirs else []


def _backward_start(instance: Instance) -> int | None:
    """How many elements of gradient the timed backward is given, where that can be seen."""
    if not instance.has_backward:
        return None
    with instance.context():
        arguments = instance.backward_arguments(instance.forward())
    return sum(x.numel() for x in tensors_in(arguments[1])) if is_pair(arguments) else None
