"""From the cases that a user gives to the tasks of each family."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...factory._case import DTYPES, Case
from .._core.comparison import Comparison
from .._select.registry import BUILT_IN, UnknownName, nn_runners
from .._select.selection import select, unreached
from .task import CaseSpec, Selection, Task


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # each family's first
    notices: list[str] = field(default_factory=list)
    script_runners: list[str] = field(default_factory=list)  # which a worker cannot find by their names


def make_plan(specs: Sequence[CaseSpec], selection: Selection, device: torch.device) -> Plan:
    """A family gets one task for all the cases that differ only in what it ignores. Raises ValueError."""
    plan, labels, may_be_skipped = Plan(), set(), set()
    by_options: dict[tuple[str, ...], list[Comparison]] = {}
    # Before users' files are loaded, since whatever those register, a worker will have too.
    added = {name for name, runner in nn_runners.items() if runner is not BUILT_IN.get(name)}
    for spec in specs:
        if spec.options not in by_options:
            by_options[spec.options] = comparisons_at(spec, selection, device)
            plan.notices += [notice for notice in unreached(by_options[spec.options]) if notice not in plan.notices]
        for comparison in by_options[spec.options]:
            family, label = comparison.family, _label(comparison, spec)
            if label in labels:
                continue
            labels.add(label)
            if family.name not in may_be_skipped and family.objection(resized(comparison, spec).case):
                comparisons_at(spec, selection, device)  # Raises if the user named a runner of this family.
                may_be_skipped.add(family.name)
            plan.comparisons.setdefault(family.name, comparison)
            plan.tasks.append(Task(label, family.name, tuple(runner.name for runner in comparison.runners), spec))
    chosen = (runner for comparison in plan.comparisons.values() for runner in comparison.runners)
    plan.script_runners = [runner.name for runner in chosen if runner.name in added and runner.source is None]
    return plan


def comparisons_at(spec: CaseSpec, selection: Selection, device: torch.device) -> list[Comparison]:
    try:
        return select(*selection, spec.options, Case(device=device, **_case_fields(spec)))
    except (ValueError, UnknownName) as error:
        raise ValueError(f"{spec.origin}{error}") from error


def resized(comparison: Comparison, spec: CaseSpec) -> Comparison:
    """For another case with the same options, without loading users' files again."""
    return replace(comparison, case=replace(comparison.case, **_case_fields(spec)))


def _case_fields(spec: CaseSpec) -> dict[str, Any]:
    return {**spec.values, "dtype": DTYPES[spec.values["dtype"]], "tf32": spec.values["dtype"] == "tf32"}


def _label(comparison: Comparison, spec: CaseSpec) -> str:
    sizes = [f"{size}={value}" for size, value in spec.values.items() if size in comparison.family.sizes]
    options = [f"{key}={str(value).lower()}" for key, value in comparison.case.options.items()]
    return " ".join([comparison.family.name, spec.values["dtype"], *sizes, *options, f"seed={spec.values['seed']}"])
