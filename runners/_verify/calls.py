"""One forward and backward of a runner, with its outputs and gradients under the family's names."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...factory._bundle import is_floating, tensors_in
from ...factory._family import Tensors
from .._core.contents import misplaced
from .._core.runner import Instance
from .._select.own_family import BY_PATH
from .oracle import GRADIENT, Oracle, Truth
from .placing import Arrangement, among_nans
from .score import malformed


@dataclass(frozen=True)
class Manner:
    """How a call is made."""

    poisoned: bool = False  # torch.empty gives NaN
    arrangement: Arrangement = "contiguous"  # of the incoming gradients
    second_forward: bool = False  # on other values, before backward; its own backward comes after
    second_backward: bool = False  # the one whose gradients count


@dataclass(frozen=True)
class Call:
    results: Tensors
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with those that cannot be scored


def call(instance: Instance, oracle: Oracle, truth: Truth, manner: Manner) -> Call:
    with instance.context(), _poisoned_memory() if manner.poisoned else nullcontext():
        out = instance.forward()
        returned = instance.runner.layout.outputs(out)
        if len(returned) != len(truth.outputs):
            expected = ", ".join(truth.outputs)
            complaint = f"is missing or out of place: forward returned {len(returned)} tensors for {expected}"
            return Call({}, dict.fromkeys(truth.outputs, complaint))
        if instance.runner.layout is BY_PATH and (complaints := misplaced(out, truth.outputs)):
            return Call({}, complaints)
        second_backward = _second_forward(instance) if manner.second_forward else None
        outputs = dict(zip(truth.outputs, returned, strict=True))
        results = {name: y.detach() for name, y in outputs.items()}
        if len(truth.exact) == len(outputs) or any(malformed(y, truth.exact[name]) for name, y in outputs.items()):
            return Call(results)
        # Where the reference detaches an output and the runner does not, the gradients then show it.
        attached = {name: y for name, y in outputs.items() if y.requires_grad}
        detached = (name for name in outputs if name not in attached and name not in truth.unconnected)
        faults = dict.fromkeys(detached, "is detached: no gradient flows through it")
        if not attached:
            return Call(results, faults)
        for _ in range(1 + manner.second_backward):
            cotangents = [among_nans(oracle.cotangents[name], manner.arrangement) for name in attached]
            retain = manner.second_backward
            grads = torch.autograd.grad([*attached.values()], instance.leaves, cotangents, retain, allow_unused=True)
        if second_backward:
            second_backward()
    for name, cotangent in zip(attached, cotangents, strict=True):
        if not torch.equal(cotangent, oracle.cotangents[name]):
            faults[name] = "has its incoming gradient overwritten by backward"
    gradients, missing = _by_name(instance, oracle, grads)
    # No gradient is as good as a zero one, such as the first gate's in a scan of one step.
    needed = (name for name in missing if truth.exact[name].value.any())
    return Call(results | gradients, faults | dict.fromkeys(needed, "is missing"))


def _by_name(instance: Instance, oracle: Oracle, grads: tuple[Any, ...]) -> tuple[Tensors, set[str]]:
    found = {id(leaf): grad for leaf, grad in zip(instance.leaves, grads, strict=True)}

    def arranged(pieces: list[Tensor]) -> Tensors:
        named = zip(oracle.tensors, instance.runner.layout.tensors(pieces, instance.case), strict=True)
        return {GRADIENT + name: tensor for name, tensor in named if is_floating(tensor)}

    gradients = arranged(
        [torch.zeros_like(x) if (grad := found.get(id(x))) is None else grad.to_dense() for x in instance.tensors]
    )
    if all(grad is not None for grad in grads):
        return gradients, set()
    absent = arranged([torch.full_like(x, found.get(id(x)) is None) for x in instance.tensors])
    return gradients, {name for name, marks in absent.items() if marks.any()}


def _second_forward(instance: Instance) -> Callable[[], object]:
    """Returns its backward, which overwrites any gradients that are handed out in a shared workspace."""
    inputs = tree_map_only(Tensor, _halved, instance.bundle.inputs)
    outputs = [y for y in instance.runner.layout.outputs(instance.bundle.forward(*inputs)) if y.requires_grad]
    leaves = [x for x in [*tensors_in(inputs), *instance.leaves] if x.requires_grad]
    cotangents = [y.new_ones(y.shape) for y in outputs]
    return lambda: outputs and torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def _halved(x: Tensor) -> Tensor:
    return (x.detach() / 2).requires_grad_(x.requires_grad) if is_floating(x) else x


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """PyTorch fills new memory with NaN in its deterministic mode, also for backward, C++ and TorchScript."""
    C: Any = torch._C
    mode, warn_only = C._get_deterministic_algorithms(), C._get_deterministic_algorithms_warn_only()
    fills = C._get_deterministic_fill_uninitialized_memory()
    # The public switch would import Inductor.
    C._set_deterministic_algorithms(True, warn_only=True)
    C._set_deterministic_fill_uninitialized_memory(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?is).*deterministic")
            yield
    finally:
        C._set_deterministic_algorithms(mode, warn_only=warn_only)
        C._set_deterministic_fill_uninitialized_memory(fills)
