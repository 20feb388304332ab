"""Checks of how a runner behaves that need no oracle. Each returns its failures."""

import torch
from torch import Tensor

from ..factory._bundle import tensors_in
from ._runner import Instance
from ._score import Check, distance, norms, widened


def check_not_cached(instance: Instance) -> list[Check]:
    """Timing repeats one call, so a runner that remembered its result would look fast."""
    before = _flat_outputs(instance)
    originals = [leaf.detach().clone() for leaf in instance.leaves]
    _assign(instance, [original / 2 for original in originals])
    try:
        after = _flat_outputs(instance)
    finally:
        _assign(instance, originals)
    if before.any() and torch.equal(before, after):
        return [Check("outputs", "fail", note="stay the same when the inputs change, as if cached")]
    return []


def check_randomness(instance: Instance) -> list[Check]:
    """What can be asked of a runner whose values are random: that they are finite, and really random."""
    # Up to fifty calls, since a tiny case can repeat by chance.
    calls = (_flat_outputs(instance) for _ in range(50))
    first = next(calls)
    if not first.isfinite().all():
        return [Check("outputs", "fail", note="have NaN or infinity with randomness on")]
    if all(torch.equal(first, outputs) for outputs in calls):
        return [Check("outputs", "fail", note="never change between calls, but should be random")]
    return []


def check_own_backward(instance: Instance, allowed: float) -> list[Check]:
    """The bundle's `backward` is what gets timed, so it must leave the gradients that autograd finds."""
    instance.clear_gradients()
    with instance.context():
        arguments = instance.backward_arguments(instance.forward())
        instance.backward(arguments)
        left = [leaf.grad for leaf in instance.leaves]
        instance.clear_gradients()
        if missing := sum(grad is None for grad in left):
            return [Check("backward", "fail", note=f"leaves {missing} of {len(left)} tensors without a gradient")]
        if len(arguments) != 2 or not all(isinstance(argument, Tensor) for argument in arguments):
            return []
        output, _ = instance.backward_arguments(instance.forward())
        expected = torch.autograd.grad(output, instance.leaves, arguments[1])
    for ours, theirs in zip(tensors_in(left), map(widened, expected), strict=True):
        # Each side may be as far as `allowed` from the truth.
        if distance(ours, theirs).rms > 2 * allowed * norms(theirs).rms:
            return [Check("backward", "fail", note="leaves other gradients than autograd finds for its output")]
    return []


def _flat_outputs(instance: Instance) -> Tensor:
    with instance.context():
        return torch.cat([y.detach().flatten() for y in tensors_in(instance.forward())])


@torch.no_grad()
def _assign(instance: Instance, values: list[Tensor]) -> None:
    for leaf, value in zip(instance.leaves, values, strict=True):
        leaf.copy_(value)
