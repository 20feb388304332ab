"""The trials of a runner, as a table. A trial is data: its values, how they lie in memory, and how it is called."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch

from ..._defaults import WARM_CALL
from ..._values import unknown_name
from ...factory._case import Case
from ...factory._family import Family
from ...factory._regimes import Regime, shrunk
from .._core.runner import Instance
from .inputs import Arrangement, Update, inputs_of
from .oracle import DEFAULT

# Beyond so many inputs or outputs, several are frozen or used together.
MOST_GROUPS = 4


@dataclass(frozen=True)
class Trial:
    regime: Regime = DEFAULT
    about: str = ""  # completes a failure's message
    _: KW_ONLY
    poisoned: bool = True  # new memory holds NaN
    update: Update = "copy"  # how the values take the place of earlier ones
    arrangement: Arrangement = "contiguous"  # of the inputs and the incoming gradients
    moves: int | None = None  # how many of the inputs are arranged so; None is all
    mode: Callable[[], AbstractContextManager[object]] = nullcontext
    backward: bool = True
    frozen: Literal["none", "each", "all"] | tuple[int, ...] = "none"  # places among the leaves
    outputs_apart: bool = False  # a call for each output, in which the others go unused; their gradients add up
    expanded: Literal["gradients", "inputs", None] = None  # with strides of 0, against their plain copies
    second_forward: bool = False  # on other values, before backward; its own backward comes after
    second_backward: bool = False  # the one whose gradients count
    in_fp32: bool = False  # for a 16-bit case
    # False runs code uncompiled where it would be compiled again, which takes long and uses up the compiler's limit.
    compiles: bool = True
    optional: bool = False  # What it asks for is a courtesy, so any error counts as a refusal.
    minor: bool = False  # Refusing it is so usual that only the verdict says so, and not the results' note.

    @property
    def needs_gradients(self) -> bool:
        return self.frozen == "each" or self.outputs_apart or self.expanded == "gradients" or self.second_backward


# The gradients change too, or a linear function could remember its backward's result.
FRESH = Regime("fresh", lambda tensors, case: shrunk(tensors, 1 / 4, case.seed or 0), gradient_scale=-1)
_EVAL = replace(FRESH, name="eval", options={"training": False})
PLAIN = Trial(poisoned=False)


def _usage(name: str, about: str, values: Regime = DEFAULT, **how: Any) -> Trial:
    return Trial(replace(values, name=name), about, compiles=False, **how)


_forward_only = partial(_usage, values=FRESH, backward=False)

# At the requested size. TorchScript rewrites its graphs over the first calls, so every one of them is judged.
WARM_UP = (PLAIN, Trial(), *[PLAIN] * (WARM_CALL - 2))
# From the family's small case, after the family's own regimes.
TRIALS = (
    Trial(FRESH, "after its values change in place", update="step"),
    Trial(Regime("second_forward"), "when another forward comes before backward", second_forward=True),
    Trial(Regime("second_backward"), "when backward runs twice", second_backward=True, optional=True),
    Trial(Regime("strided"), "on tensors with gaps", arrangement="strided", optional=True),
    Trial(Regime("transposed"), "on transposed tensors", arrangement="transposed", optional=True),
    _usage("offset", "on views that start inside their storage", arrangement="offset", optional=True),
    _usage("padded", "on rows with padding between them", arrangement="padded", optional=True),
    _usage("expanded", "when the incoming gradient is expanded, as from y.sum()", expanded="gradients", optional=True),
    _usage(
        "broadcast",
        "on inputs that are expanded, as h0 often is",
        expanded="inputs",
        arrangement="expanded rows",
        backward=False,
        optional=True,
        minor=True,
    ),
    _usage("unused", "when the loss leaves an output unused", outputs_apart=True),
    _usage("frozen", "with {frozen} frozen", frozen="each"),
    _usage("loaded", "after its weights are loaded", FRESH, update="load"),
    _forward_only("no_grad", "without gradients, after its values change", mode=torch.no_grad, update="step"),
    _forward_only("eval", "in eval mode, after loading", values=_EVAL, mode=torch.no_grad, update="load"),
    _usage("eval", "in eval mode", _EVAL, optional=True, minor=True),
    # Last on the bundle that they share, since what it caches in this mode is of no use in another.
    _forward_only(
        "inference_mode",
        "in inference mode, frozen, after loading",
        mode=torch.inference_mode,
        frozen="all",
        update="load",
        optional=True,
    ),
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

    def form_of(self, family: Family) -> Family:
        """With the reference for this mode."""
        reference = family.inference_reference
        return replace(family, reference=reference) if self.inference and reference else family

    def covers(self, trial: Trial, case: Case) -> bool:
        return not (
            (self.regimes and trial.regime.name not in self.regimes)
            or (trial.in_fp32 and case.dtype.itemsize != 2)
            or (trial.needs_gradients and not self.gradients)
            or (trial.regime.reveal and self.inference)
        )


def trials_of(family: Family) -> list[Trial]:
    return [*map(Trial, family.regimes), *TRIALS]


def check_regime_names(names: Iterable[str], families: Iterable[Family]) -> None:
    known = dict.fromkeys([DEFAULT.name, *(trial.regime.name for family in families for trial in trials_of(family))])
    for name in names:
        if name not in known:
            raise ValueError(f"{unknown_name('regime', name, known)} (of {', '.join(known)})")


def with_each_frozen(trial: Trial, instance: Instance) -> list[Trial]:
    """Each input, every other parameter, all the inputs, all the parameters, and everything."""
    is_input = {id(x) for x in inputs_of(instance)}
    inputs = tuple(place for place, x in enumerate(instance.leaves) if id(x) in is_input)
    parameters = tuple(place for place, x in enumerate(instance.leaves) if id(x) not in is_input)
    groups = [*(inputs[start::MOST_GROUPS] for start in range(MOST_GROUPS)), parameters[0::2], parameters[1::2]]
    return [
        replace(trial, frozen=group, backward=len(group) < len(instance.leaves))
        for group in dict.fromkeys(filter(None, [*groups, inputs, parameters, inputs + parameters]))
    ]
