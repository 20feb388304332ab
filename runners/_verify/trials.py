"""The trials of a runner, as a table, and the call that carries one out."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..._defaults import WARM_CALL
from ..._values import unknown_name
from ...factory._bundle import is_floating, tensors_in
from ...factory._case import Case
from ...factory._family import Family
from ...factory._regimes import Regime, Tensors, shrunk
from ...ops._runtime import private
from .._core.contents import misplaced
from .._core.runner import Instance
from .._select.own_family import BY_PATH
from .inputs import Arrangement, among_nans
from .oracle import DEFAULT, GRADIENT, Oracle, Truth
from .score import malformed


@dataclass(frozen=True)
class Trial:
    """The values and sizes of one call, and how it is made."""

    regime: Regime = DEFAULT
    _: KW_ONLY
    poisoned: bool = True  # new memory holds NaN
    arrangement: Arrangement = "contiguous"  # of the inputs and the incoming gradients
    moves: int | None = None  # how many of the inputs are arranged so; None is all
    second_forward: bool = False  # on other values, before backward; its own backward comes after
    second_backward: bool = False  # the one whose gradients count
    in_fp32: bool = False  # for a 16-bit case
    optional: bool = False  # What it asks for is a courtesy, so any error counts as a refusal.


# The gradients change too, or a linear function could remember its backward's result.
FRESH = Regime("fresh", lambda tensors, case: shrunk(tensors, 1 / 4, case.seed or 0), gradient_scale=-1)
PLAIN = Trial(poisoned=False)

# At the requested size. TorchScript rewrites its graphs over the first calls, so every one of them is judged.
WARM_UP = (PLAIN, Trial(), *[PLAIN] * (WARM_CALL - 2))
# From the family's small case, after the family's own regimes.
TRIALS = (
    Trial(FRESH),
    Trial(Regime("second_forward"), second_forward=True),
    Trial(Regime("second_backward"), second_backward=True, optional=True),
    Trial(Regime("strided"), arrangement="strided", optional=True),
    Trial(Regime("transposed"), arrangement="transposed", optional=True),
    Trial(Regime("fp32"), in_fp32=True, optional=True),
)


@dataclass(frozen=True)
class Scope:
    """What is verified."""

    gradients: bool = True
    inference: bool = False
    regimes: tuple[str, ...] = ()  # all, if empty
    steps: bool = False  # keeps the error at each time step

    @property
    def overrides(self) -> dict[str, object]:
        return {"training": False} if self.inference else {}

    @property
    def flags(self) -> list[str]:
        return ["--inference"] if self.inference else [] if self.gradients else ["--check-grad", "false"]

    def covers(self, trial: Trial, case: Case) -> bool:
        return not (
            (self.regimes and trial.regime.name not in self.regimes)
            or (trial.in_fp32 and case.dtype.itemsize != 2)
            or (trial.second_backward and not self.gradients)
            or (trial.regime.reveal and self.inference)
        )


@dataclass(frozen=True)
class Call:
    results: Tensors  # outputs and gradients, under the family's names
    faults: dict[str, str] = field(default_factory=dict)  # what is wrong with those that cannot be scored


def trials_of(family: Family) -> list[Trial]:
    return [*map(Trial, family.regimes), *TRIALS]


def check_regime_names(names: Iterable[str], families: Iterable[Family]) -> None:
    known = dict.fromkeys([DEFAULT.name, *(trial.regime.name for family in families for trial in trials_of(family))])
    for name in names:
        if name not in known:
            raise ValueError(f"{unknown_name('regime', name, known)} (of {', '.join(known)})")


def call(instance: Instance, oracle: Oracle, truth: Truth, trial: Trial) -> Call:
    """Forward, and backward if `truth` has gradients."""
    with instance.context(), private.filling_new_memory() if trial.poisoned else nullcontext():
        out = instance.forward()
        returned = instance.runner.layout.outputs(out)
        if len(returned) != len(truth.outputs):
            expected = ", ".join(truth.outputs)
            complaint = f"is missing or out of place: forward returned {len(returned)} tensors for {expected}"
            return Call({}, dict.fromkeys(truth.outputs, complaint))
        if instance.runner.layout is BY_PATH and (complaints := misplaced(out, truth.outputs)):
            return Call({}, complaints)
        later_backward = _second_forward(instance) if trial.second_forward else None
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
        for _ in range(1 + trial.second_backward):
            cotangents = [among_nans(oracle.cotangents[name], trial.arrangement) for name in attached]
            retain = trial.second_backward
            grads = torch.autograd.grad([*attached.values()], instance.leaves, cotangents, retain, allow_unused=True)
        if later_backward:
            later_backward()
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
    inputs = private.tree_map_only(Tensor, _halved, instance.bundle.inputs)
    outputs = [y for y in instance.runner.layout.outputs(instance.bundle.forward(*inputs)) if y.requires_grad]
    leaves = [x for x in [*tensors_in(inputs), *instance.leaves] if x.requires_grad]
    cotangents = [y.new_ones(y.shape) for y in outputs]
    return lambda: outputs and torch.autograd.grad(outputs, leaves, cotangents, allow_unused=True)


def _halved(x: Tensor) -> Tensor:
    return (x.detach() / 2).requires_grad_(x.requires_grad) if is_floating(x) else x
