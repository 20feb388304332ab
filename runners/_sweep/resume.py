"""Which saved cases stand for the ones that a run would measure."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from .._core.comparison import Comparison
from .._data.environment import environment, software
from .._data.saved import Record
from .task import OVERRUN, Settings, Task, Tell
from .user_files import digest

Conditions = dict[str, Any]


def conditions(comparison: Comparison, settings: Settings, device: torch.device) -> Conditions:
    """All that a result depends on, apart from its case."""
    selection = settings.selection
    files = {runner.name: runner.source for runner in comparison.runners if runner.source}
    # One label may stand for another function of the same file.
    creators = sorted(name for name in {*selection.names, *selection.controls} if ":" in name) if files else []
    if settings.cluster is None:
        machine = {name: environment(device)[name] for name in ("hardware", "driver", "cudnn")}
    else:  # A job's hardware is not known until it runs.
        machine = {"cluster": dict(settings.cluster)}
    return {
        "device": device.type,
        **machine,
        "threads": settings.threads,
        **software(),
        "control": comparison.control.name,
        "runners": sorted(runner.name for runner in comparison.runners),
        "creators": creators,
        "files": {name: digest(path) for name, path in files.items()},
        **settings.sampling,
        **({"budget": None} if settings.sampling["nloops"] else {}),
        **settings.script,
        "inference": settings.inference,
        "verified": settings.verified,
    }


def reusable(
    records: Iterable[Record],
    tasks: Sequence[Task],
    accepted: Mapping[str, Sequence[Conditions]],
    timeout: float | None,
    notice: Tell,
) -> dict[str, Record]:
    """By label. `accepted` has each family's conditions on each device that the run may use."""
    families = {task.label: task.family for task in tasks}
    found, refused, digest_now = {}, {}, functools.cache(digest)
    for record in records:
        label = str(record.get("case"))
        if label in families:
            changes = min((_changes(record, wanted, timeout) for wanted in accepted[families[label]]), key=len)
            changes = changes or _edited(record, digest_now)
            if changes:
                refused[label] = changes
            else:
                found[label] = record
    if again := [changes for label, changes in refused.items() if label not in found]:
        differing = ", ".join(dict.fromkeys(name for changes in again for name in changes))
        notice(f"{len(again)} of the saved cases will be measured again, as these have changed: {differing}")
    return found


def _changes(record: Record, wanted: Conditions, timeout: float | None) -> list[str]:
    met = record.get("conditions")
    changes = [name for name in wanted if not isinstance(met, dict) or met.get(name) != wanted[name]]
    # The limit leaves no trace in a case that did not reach it.
    has_overrun = any(row.get("status") == "timeout" for row in record["rows"])
    if record.get("timeout") != timeout and (has_overrun or OVERRUN in str(record.get("unverified"))):
        changes.append("timeout")
    return changes


def _edited(record: Record, digest_now: Callable[[str], str | None]) -> list[str]:
    return [path for path, then in record.get("imports", {}).items() if digest_now(path) != then]
