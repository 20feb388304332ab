"""Profiles as text for a terminal, and as a frame."""

from typing import Any

import pandas as pd
from tabulate import tabulate

from .._core.columns import RUNNER_AND_CASE
from .._data.frames import CASE_TYPES, case_cells
from .._timing.profiles import Profile
from .._timing.trace import Activity

_NAME_WIDTH = 80  # A templated kernel's name can fill a screen.
_OF_PHASE = ["untraced_ms", "traced_ms", "busy_ms", "idle_share"]
_COLUMNS = [*RUNNER_AND_CASE, "phase", "status", "kernel", "calls", "time_ms", *_OF_PHASE, "note"]


def profile_text(profile: Profile, top: int) -> str:
    """The phases of a step, then its `top` kernels, then where the trace is."""
    outcome = profile.outcome
    if profile.phases:
        heading = outcome.runner.name + (f" ({outcome.backend})" if outcome.backend else "")
        parts = [f"{heading}, for one step", _phase_table(profile), _activity_table(profile, top)]
    else:
        parts = [f"{outcome.runner.name} ({outcome.status}): {'; '.join(outcome.notes)}"]
    return "\n\n".join(parts + ([f"trace: {profile.trace}"] if profile.trace else []))


def profile_frame(profiles: list[Profile]) -> pd.DataFrame:
    """One row for each runner, phase and kernel. A runner that failed has one, with its status."""
    rows = []
    for profile in profiles:
        outcome = profile.outcome
        runner = case_cells(profile.comparison, outcome) | {"status": outcome.status, "note": "; ".join(outcome.notes)}
        rows += [runner | cells for cells in _activity_cells(profile) or [{}]]
    return pd.DataFrame(rows).reindex(columns=_COLUMNS).astype(CASE_TYPES)


def _activity_cells(profile: Profile) -> list[dict[str, Any]]:
    rows = []
    for name, phase in profile.phases.items():
        idle = phase.idle_share if profile.on_gpu else None
        whole = dict(zip(_OF_PHASE, [profile.untraced_ms[name], phase.traced_ms, phase.busy_ms, idle], strict=True))
        rows += [
            {"phase": name, "kernel": kernel, "calls": calls, "time_ms": ms} | whole
            for kernel, calls, ms in phase.activities
        ]
    return rows


def _phase_table(profile: Profile) -> str:
    on_gpu = profile.on_gpu
    headers = ["GPU busy ms", "launches", "GPU idle"] if on_gpu else ["in operators ms", "calls"]
    lines = [
        [name, *(f"{ms:.3f}" for ms in (profile.untraced_ms[name], phase.traced_ms, phase.busy_ms))]
        + [_count(phase.calls)]
        + [f"{phase.idle_share:.0%}"] * on_gpu
        for name, phase in profile.phases.items()
    ]
    alignment = ["left", *["right"] * (2 + len(headers))]
    return tabulate(lines, ["phase", "untraced ms", "traced ms", *headers], disable_numparse=True, colalign=alignment)


def _activity_table(profile: Profile, top: int) -> str:
    count, kind = ("launches", "kernel") if profile.on_gpu else ("calls", "operator")
    ranked = [(name, activity) for name, phase in profile.phases.items() for activity in phase.activities]
    ranked.sort(key=lambda entry: -entry[1].ms)
    total = sum(activity.ms for _, activity in ranked)
    if not total:
        return f"No {kind} ran."
    if rest := [activity for _, activity in ranked[top:]]:
        calls, ms = sum(activity.calls for activity in rest), sum(activity.ms for activity in rest)
        ranked[top:] = [("", Activity(f"{len(rest)} more", calls, ms))]
    lines = [
        [f"{ms:.3f}", f"{ms / total:.1%}", _count(calls), phase, _shortened(name)]
        for phase, (name, calls, ms) in ranked
    ]
    alignment = ["right", "right", "right", "left", "left"]
    return tabulate(lines, ["ms", "share", count, "phase", kind], disable_numparse=True, colalign=alignment)


def _count(mean: float) -> str:
    return f"{mean:.1f}".removesuffix(".0")


def _shortened(name: str) -> str:
    """What tells two of PyTorch's kernels apart is a template argument, behind a row of namespaces."""
    name = name.removeprefix("void ").replace("at::native::", "").replace("(anonymous namespace)::", "")
    return name if len(name) <= _NAME_WIDTH else name[: _NAME_WIDTH - 3] + "..."
