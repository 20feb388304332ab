"""From the cases that a user gives to the tasks of each family."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...factory._case import DTYPES, Case
from .._core.comparison import Comparison
from .._select.registry import BUILT_IN, UnknownName, nn_runners
from .._select.selection import select, unreached
from .task import Point, Selection, Task


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # each family's first
    notices: list[str] = field(default_factory=list)
    script_runners: list[str] = field(default_factory=list)  # which a worker cannot find by their names


def make_plan(points: Sequence[Point], selection: Selection, device: torch.device) -> Plan:
    """A family gets one task for all the points that differ only in what it ignores. Raises ValueError."""
    plan, labels = Plan(), set()
    by_options: dict[tuple[str, ...], list[Comparison]] = {}
    may_be_skipped = set()
    # Before users' files are loaded, since whatever those register, a worker will have too.
    added = {name for name, runner in nn_runners.items() if runner is not BUILT_IN.get(name)}
    for point in points:
        if point.options not in by_options:
            by_options[point.options] = comparisons_at(point, selection, device)
            plan.notices += [notice for notice in unreached(by_options[point.options]) if notice not in plan.notices]
        for comparison in by_options[point.options]:
            family, label = comparison.family, _label(comparison, point)
            if label in labels:
                continue
            labels.add(label)
            if family.name not in may_be_skipped and family.objection(moved(comparison, point).case):
                comparisons_at(point, selection, device)  # Raises if the user named a runner of this family.
                may_be_skipped.add(family.name)
            plan.comparisons.setdefault(family.name, comparison)
            plan.tasks.append(Task(label, family.name, tuple(runner.name for runner in comparison.runners), point))
    chosen = (runner for comparison in plan.comparisons.values() for runner in comparison.runners)
    plan.script_runners = [runner.name for runner in chosen if runner.name in added and runner.source is None]
    return plan


def comparisons_at(point: Point, selection: Selection, device: torch.device) -> list[Comparison]:
    case = Case(device=device, **_case_fields(point))
    try:
        return select(selection.names, selection.implied, selection.controls, point.options, case)
    except (ValueError, UnknownName) as error:
        raise ValueError(f"{point.origin}{error}") from error


def moved(comparison: Comparison, point: Point) -> Comparison:
    """To another point with the same options, without loading users' files again."""
    return replace(comparison, case=replace(comparison.case, **_case_fields(point)))


def _case_fields(point: Point) -> dict[str, Any]:
    return {**point.sizes, "dtype": DTYPES[point.dtype], "tf32": point.dtype == "tf32", "seed": point.seed}


def _label(comparison: Comparison, point: Point) -> str:
    sizes = [f"{size}={value}" for size, value in point.sizes.items() if size in comparison.family.sizes]
    options = [f"{key}={str(value).lower()}" for key, value in comparison.case.options.items()]
    return " ".join([comparison.family.name, point.dtype, *sizes, *options, f"seed={point.seed}"])
