"""From the cases that a user gives to the tasks of each family."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...factory._case import DTYPES, Case
from .._core.comparison import Comparison, timed_together
from .._select.loading import REGISTERED_BY_FILES
from .._select.options import option_texts, unreached
from .._select.registry import BUILT_IN, UnknownName, nn_runners
from .._select.selection import select
from .task import CaseSpec, Selection, Task


@dataclass
class Plan:
    tasks: list[Task] = field(default_factory=list)
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # each family's first
    notices: list[str] = field(default_factory=list)
    script_runners: list[str] = field(default_factory=list)  # which a worker cannot find by their names

    def group_of(self, task: Task) -> list[Comparison]:
        return [self.comparisons[family] for family in task.families]


def make_plan(specs: Sequence[CaseSpec], selection: Selection, device: torch.device) -> Plan:
    """A family gets one task for all the cases that differ only in what it ignores. Raises ValueError."""
    plan, labels, may_be_skipped = Plan(), set(), set()
    by_options: dict[tuple[str, ...], list[Comparison]] = {}
    for spec in specs:
        if spec.options not in by_options:
            by_options[spec.options] = comparisons_at(spec, selection, device)
            plan.notices += [notice for notice in unreached(by_options[spec.options]) if notice not in plan.notices]
        for group in timed_together(by_options[spec.options]):
            if (label := _label(group, spec)) in labels:
                continue
            labels.add(label)
            for comparison in group:
                family = comparison.family
                if family.name not in may_be_skipped and family.objection(resized(comparison, spec).case):
                    comparisons_at(spec, selection, device)  # Raises if the user named a runner of this family.
                    may_be_skipped.add(family.name)
                plan.comparisons.setdefault(family.name, comparison)
            runners = tuple(runner.name for comparison in group for runner in comparison.runners)
            plan.tasks.append(Task(label, tuple(comparison.family.name for comparison in group), runners, spec))
    added = {name for name, runner in nn_runners.items() if runner is not BUILT_IN.get(name)} - REGISTERED_BY_FILES
    chosen = (runner for comparison in plan.comparisons.values() for runner in comparison.runners)
    plan.script_runners = [runner.name for runner in chosen if runner.name in added and runner.source is None]
    return plan


def comparisons_at(spec: CaseSpec, selection: Selection, device: torch.device) -> list[Comparison]:
    case = Case(device=device, **_case_fields(spec))
    try:
        names, implied, controls, versus, cells = selection
        return select(names, implied, controls, spec.options, case, versus, cells)
    except (ValueError, UnknownName) as error:
        raise ValueError(f"{spec.origin}{error}") from error


def resized(comparison: Comparison, spec: CaseSpec) -> Comparison:
    """For another case with the same options, without loading users' files again."""
    return replace(comparison, case=replace(comparison.case, **_case_fields(spec)))


def _case_fields(spec: CaseSpec) -> dict[str, Any]:
    return {**spec.values, "dtype": DTYPES[spec.values["dtype"]], "tf32": spec.values["dtype"] == "tf32"}


def _label(group: Sequence[Comparison], spec: CaseSpec) -> str:
    families = "+".join(sorted(each.family.name for each in group))
    sizes = [f"{size}={n}" for size, n in spec.values.items() if any(size in each.family.sizes for each in group)]
    options = dict.fromkeys(text for each in group for text in option_texts(each.case.options))
    return " ".join([families, spec.values["dtype"], *sizes, *options, f"seed={spec.values['seed']}"])
