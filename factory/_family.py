"""A family is one mathematical function; its runners are implementations of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ._bundle import tensors_in
from ._case import SIZES, Case
from ._regimes import SIZE_REGIMES, Regime, few_tokens_and_weights
from ._regimes import Tensors as Tensors

Reference = Callable[[Tensors, Case], Tensors]


@dataclass(frozen=True)
class Option:
    default: Any
    parse: Callable[[str], Any]  # raises ValueError with what it expected


@dataclass(frozen=True)
class Work:
    """The least that any implementation does for a case."""

    tokens: int
    operations: int  # multiplications and additions in forward's matrix products; backward has twice as many
    forward_elements: int  # read or written, in the case's dtype
    backward_elements: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Family:
    """One mathematical function: its seeded tensors, its reference, and where to try its implementations."""

    name: str
    control: str  # the runner that the others are compared with
    draw: Callable[[Case], Tensors]  # inputs, then parameters, from the case's seed
    reference: Reference  # plain PyTorch; from those tensors to the outputs, by name
    sizes: tuple[str, ...] = tuple(SIZES)
    regimes: tuple[Regime, ...] = SIZE_REGIMES
    small: Callable[[Case], Case] = few_tokens_and_weights  # what the regimes start from
    # Of the inputs and outputs that have one. A function is asked only when they are needed.
    time_axes: Mapping[str, int] | Callable[[Case], Mapping[str, int]] = field(default_factory=dict)
    yardsticks: tuple[Reference, ...] = ()  # for runners that declare none of their own
    # False promises that the reference stays in float64 when given it, which spares watching its every operation.
    may_cast: bool = True
    options: Mapping[str, Option] = field(default_factory=dict)
    group: str | None = None  # the key in --print-json, where it is not the name
    objection: Callable[[Case], str | None] = lambda case: None  # why these sizes make no sense, if so
    # Where training is random, the keywords that make it deterministic.
    determinism: Callable[[Case], dict[str, Any]] = lambda case: {}
    work: Callable[[Case], Work] | None = None
    inference_reference: Reference | None = None  # where eval mode computes another function
    may_jump: bool = False  # It may have thresholds, where one rounding decides a whole result.

    def axes(self, case: Case) -> Mapping[str, int]:
        return self.time_axes(case) if callable(self.time_axes) else self.time_axes

    def option(self, case: Case, name: str) -> Any:
        return case.options.get(name, self.options[name].default)


@dataclass(frozen=True)
class Layout:
    """How a runner's bundle maps to its family's tensors, where their order or shapes differ."""

    # From the bundle's distinct tensors (or their gradients), inputs first, to the family's.
    tensors: Callable[[list[Tensor], Case], list[Tensor]] = lambda tensors, case: tensors
    # From what forward returns to the family's outputs, less those in `omits`.
    outputs: Callable[[Any], list[Tensor]] = tensors_in
    omits: tuple[str, ...] = ()


def elementwise_work(case: Case, forward: int, backward: int) -> Work:
    """For an operation that reads or writes so many tensors of T·B·H elements, and has no matrix products."""
    tokens = case.seqLength * case.miniBatch
    return Work(tokens, 0, forward * tokens * case.hiddenSize, backward * tokens * case.hiddenSize)
