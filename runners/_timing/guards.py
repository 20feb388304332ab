"""Verifies what was timed, after the timing, with fresh values in the same buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ...factory._bundle import tensors_in
from .._core.contents import held_tensors
from .._core.outcome import Check
from .._core.runner import Instance
from .._verify.calls import Manner
from .._verify.conduct import agree, is_pair
from .._verify.judging import Judge
from .._verify.oracle import Oracle
from .._verify.placing import assign, overwrite
from .._verify.trials import FRESH
from .._verify.verification import Scope
from .clocks import Replay

AFTER_TIMING = replace(FRESH, name="after_timing")


def check_timed_call(instance: Instance, oracle: Oracle, scope: Scope) -> list[Check]:
    with _holding(instance, oracle), torch.set_grad_enabled(not scope.inference):
        judge = Judge(instance, oracle, scope.gradients and instance.has_backward)
        return [replace(check, regime=AFTER_TIMING.name) for check in judge.checks(judge.call(Manner()))]


def replays_all_work(instance: Instance, replay: Replay, oracle: Oracle, scope: Scope, allowed: float) -> bool:
    """A graph holds only what capture saw: not work on a stream of the runner's own, nor on the host."""
    with _holding(instance, oracle):
        with instance.context():
            replay()
        with instance.context(), torch.set_grad_enabled(not scope.inference):
            out = instance.forward()
            if not agree(replay.outputs, [y.detach() for y in held_tensors(out, "").values()], allowed):
                return False
            if not is_pair(replay.arguments):
                return True
            outputs = tensors_in(instance.backward_arguments(out)[0])
            gradients = torch.autograd.grad(
                outputs, instance.leaves, tensors_in(replay.arguments[1]), allow_unused=True
            )
        return agree(replay.gradients, gradients, allowed) or agree(
            replay.gradients, gradients, allowed, Judge(instance, oracle, True).cancelling()
        )


@contextmanager
def _holding(instance: Instance, oracle: Oracle) -> Iterator[None]:
    originals = [leaf.detach().clone() for leaf in instance.leaves]
    assign(instance, oracle.tensors)
    try:
        yield
    finally:
        overwrite(instance, originals)
