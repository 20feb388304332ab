"""Crosses flags that have several values, with each other and with the rows of a cases file."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .task import Point

MOST_CASES = 100_000


@dataclass(frozen=True)
class Row:
    """Values that take the place of the flags'."""

    values: Mapping[str, Any] = field(default_factory=dict)  # sizes, dtype and seed
    options: Mapping[str, str] = field(default_factory=dict)
    origin: str = ""


def cross(values: Mapping[str, Sequence[Any]], options: Sequence[str], rows: Sequence[Row]) -> list[Point]:
    """`values` has every size, the dtype and the seed. An option is KEY=A or KEY=A,B. The last axis changes fastest."""
    flag_axes = {name: list(dict.fromkeys(choices)) for name, choices in values.items()}
    option_axes = [(option.partition("=")[0], _alternatives(option)) for option in options]

    def axes(row: Row) -> list[list[Any]]:
        return [
            *([row.values[name]] if name in row.values else axis for name, axis in flag_axes.items()),
            *(axis for key, axis in option_axes if key not in row.options),
            *([f"{key}={text}"] for key, text in row.options.items()),
        ]

    count = sum(math.prod(map(len, axes(row))) for row in rows)
    if count > MOST_CASES:
        raise ValueError(f"this sweep has {count:,} cases, and the most is {MOST_CASES:,}; give fewer values")
    points = []
    for row in rows:
        for choice in itertools.product(*axes(row)):
            sizes = dict(zip(flag_axes, choice, strict=False))
            dtype, seed = sizes.pop("dtype"), sizes.pop("seed")
            points.append(Point(sizes, dtype, seed, choice[len(flag_axes) :], row.origin))
    return points


def _alternatives(option: str) -> list[str]:
    key, equals, texts = option.partition("=")
    return [f"{key}{equals}{text.strip()}" for text in dict.fromkeys(texts.split(","))]
