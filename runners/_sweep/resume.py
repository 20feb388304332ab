"""Which saved cases stand for the ones that a run would measure."""

import functools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from .._core.comparison import Comparison
from .._core.errors import is_users, shown
from .._data.environment import environment, short_hash, software
from .._data.saved import Record
from .task import Log, Settings

Conditions = dict[str, Any]


def conditions(group: Sequence[Comparison], settings: Settings, device: torch.device) -> Conditions:
    """All that a result depends on, apart from its case."""
    runners = [runner for each in group for runner in each.runners]
    files = {runner.name: runner.source for runner in runners if runner.source}
    # One label may stand for another function of the same file.
    creators = sorted(spec for runner in runners if (spec := runner.spec or runner.cell))
    if settings.cluster is None:
        machine = {name: environment(device)[name] for name in ("hardware", "driver", "cudnn")}
    else:  # A job's hardware is not known until it runs.
        machine = {"cluster": dict(settings.cluster)}
    return {
        "device": device.type,
        **machine,
        "threads": settings.threads,
        **software(),
        "control": " ".join(each.control.name for each in group),
        "versus": group[0].versus,
        # With several families, the controls and runners alone do not tell which is judged against which.
        "families": {runner.name: runner.family.name for runner in runners} if len(group) > 1 else None,
        "runners": sorted(runner.name for runner in runners),
        "creators": creators,
        "files": {name: _digest(path) for name, path in files.items()},
        **settings.sampling,
        **({"budget": None} if settings.sampling["nloops"] else {}),
        **settings.script,
        "inference": settings.inference,
        "verified": settings.verified,
    }


def reusable(
    records: Iterable[Record], accepted: Mapping[str, Sequence[Conditions]], timeout: float | None, notice: Log
) -> dict[str, Record]:
    """By label. `accepted` has each wanted label's conditions on each device that the run may use."""
    found, refused, digest_now = {}, {}, functools.cache(_digest)
    for record in records:
        if (label := str(record.get("case"))) in accepted:
            changes = min((_changes(record, wanted, timeout) for wanted in accepted[label]), key=len)
            changes = changes or [path for path, then in record.get("imports", {}).items() if digest_now(path) != then]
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
    # The limit leaves no trace in a case whose runners and oracle all finished.
    was_cut_short = "unverified" in record or any(row.get("status") == "timeout" for row in record["rows"])
    return [*changes, "timeout"] if was_cut_short and record.get("timeout") != timeout else changes


class UserImports:
    """The user's files that this process imports from now on: a creator's file often only wraps the kernel's."""

    def __init__(self) -> None:
        self._seen = set(sys.modules)
        # What these load later is theirs too, such as the code that torch.compile generates.
        self._earlier_packages = {name.partition(".")[0] for name in self._seen}
        self._digests: dict[str, str] = {}

    def digests(self) -> dict[str, str]:
        """By path. Each file is read once, since an edit does not reach a module that is already loaded."""
        for name in sorted(sys.modules.keys() - self._seen):
            self._seen.add(name)
            file = str(getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
            is_new = name.partition(".")[0] not in self._earlier_packages
            if is_new and file.endswith(".py") and is_users(file) and (found := _digest(file)):
                self._digests[str(shown(file))] = found
        return dict(self._digests)


def _digest(path: Path | str) -> str | None:
    try:
        return short_hash(Path(path).read_bytes())
    except OSError:
        return None
