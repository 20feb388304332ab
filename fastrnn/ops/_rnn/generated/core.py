"""A core: what one unit of one sequence does in a step, and where it needs the other units.

Units come in heads of equal size, and are numbered across the heads. A value with `units` is one number for each of
that many units in each head. With 0 it is one number for each head. Products and reductions are the stages, at which
the units of a head meet, or of all heads if the stage is wide.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from .operations import COMPARISONS


class Place(NamedTuple):
    """Where each unit's element lies in a row; or each head's. Every `period` units, if any, start `jump` further."""

    start: int = 0
    stride: int = 1
    period: int = 0
    jump: int = 0

    def offsets(self, count: int) -> np.ndarray:
        runs, within = np.divmod(np.arange(count), self.period or count)
        offsets: np.ndarray = self.start + within * self.stride + runs * self.jump
        return offsets

    @staticmethod
    def of(offsets: np.ndarray) -> "Place | None":
        start, gaps = int(offsets[0]), np.diff(offsets)
        place = Place(start, int(gaps[0]) if len(gaps) else 0)
        for period in np.flatnonzero(gaps != place.stride)[:1] + 1:
            place = place._replace(period=int(period), jump=int(offsets[period]) - start)
        return place if np.array_equal(place.offsets(len(offsets)), offsets) else None


SAME = Place(0, 0)  # For all


@dataclass(eq=False)
class Array:
    """Contiguous, as [steps, sequences, width] without the axes that it lacks."""

    name: str
    dtype: torch.dtype
    width: int
    by_step: bool
    by_sequence: bool = True
    is_optional: bool = False  # At a null address it reads as zeros, and takes no stores.

    def load(self, place: Place, units: int) -> "Value":
        return Value("load", (), self.dtype, units, (self, place), self.name)


class Access(NamedTuple):
    array: Array
    place: Place
    units: int


Operand: TypeAlias = "Value | float"


@dataclass(eq=False)
class Value:
    op: str  # "literal", "load", "carry", a stage's "result", or one of OPERATIONS
    args: tuple["Value", ...]
    dtype: torch.dtype
    units: int
    detail: Any = None
    name: str = ""

    def inputs(self) -> Sequence["Value"]:
        return self.detail[0].operands if self.op == "result" else self.args

    def access(self) -> Access:
        """Of a load."""
        return Access(self.detail[0], self.detail[1], self.units)

    def named(self, name: str) -> "Value":
        self.name = name
        return self

    def to(self, dtype: torch.dtype) -> "Value":
        if self.op == "literal" and dtype.is_floating_point:
            return literal(torch.tensor(float(self.detail), dtype=dtype, device="cpu").item(), dtype)
        return self if dtype == self.dtype else apply("cast", self, dtype=dtype)

    def __add__(self, other: Operand) -> "Value":
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> "Value":
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> "Value":
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> "Value":
        return apply("mul", self, other)


def literal(number: float, dtype: torch.dtype = torch.float32) -> Value:
    return Value("literal", (), dtype, 0, number)


def apply(op: str, *operands: Operand, dtype: torch.dtype | None = None) -> Value:
    """C++ promotes the operands, and the result is rounded to `dtype`: by default, the last value's."""
    like = [x.dtype for x in operands if isinstance(x, Value)][-1]
    args = tuple(
        x if isinstance(x, Value) else literal(x, torch.float32 if like.is_floating_point else like) for x in operands
    )
    units = {x.units for x in args} - {0}
    assert len(units) <= 1, f"{op} of values with {units} units"
    return Value(op, args, dtype or (torch.bool if op in COMPARISONS else like), max(units, default=0))


@dataclass(eq=False)
class Product:
    """Of the operands with a constant matrix, which each head picks from a stack. Results are float32."""

    name: str
    operands: list[Value]
    units: int
    rows: list[Place]  # Of each operand
    result_units: int
    matrix: Place = SAME
    is_wide: bool = False
    columns: list[Place] = field(default_factory=list)  # Of each result

    def result(self, columns: Place) -> Value:
        if columns not in self.columns:
            self.columns.append(columns)
        return Value("result", (), torch.float32, self.result_units, (self, self.columns.index(columns)), "product")


@dataclass(eq=False)
class Reduction:
    """Over all its operands' units. Moments are the mean, and the sum of squared distances from it."""

    kind: Literal["sum", "max", "moments"]
    operands: list[Value]
    units: int
    is_wide: bool = False

    def result(self, index: int = 0) -> Value:
        name = ("mean", "spread")[index] if self.kind == "moments" else self.kind
        return Value("result", (), torch.float32, 0, (self, index), name)


class Carry(NamedTuple):
    value: Value
    first: Value
    following: Value


def carried(name: str, dtype: torch.dtype, units: int) -> Value:
    return Value("carry", (), dtype, units, None, name)


class Store(NamedTuple):
    array: Array
    place: Place
    value: Value
    units: int
    # A carry's "last" value is the one after the last step. A "total" is the sum over all steps, in float32.
    when: Literal["step", "last", "total"] = "step"

    def access(self) -> Access:
        return Access(self.array, self.place, self.units)


class Core(NamedTuple):
    heads: int
    carries: list[Carry]
    stores: list[Store]


def in_order(values: Iterable[Value]) -> list[Value]:
    """With all that they need, each after its inputs."""
    found: dict[Value, None] = {}
    todo = [(value, False) for value in reversed(list(values))]
    while todo:
        value, is_ready = todo.pop()
        if is_ready:
            found[value] = None
        elif value not in found:
            todo += [(value, True), *((source, False) for source in reversed(value.inputs()))]
    return list(found)


def depths(values: Iterable[Value]) -> dict[Value, int]:
    """The rounds of stages that each waits for, with all that they need."""
    depth: dict[Value, int] = {}
    for value in in_order(values):
        depth[value] = max([0, *(depth[source] for source in value.inputs())]) + (value.op == "result")
    return depth
