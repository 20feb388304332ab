"""Finds the scoreboard's rows among saved cases, and cuts those down to what is worth committing."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fastrnn.runners._data.saved import Record

from .rows import Row

_DIGITS = 6
_LOCAL = ("command", "gpu_uuid")  # They name paths and parts of someone's machine.


def latest_by_row(rows: Sequence[Row], records: Iterable[Record]) -> dict[str, Record]:
    return {row.key: record for record in records for row in rows if measures(row, record["rows"])}


def measures(row: Row, results: Sequence[Mapping[Any, Any]]) -> bool:
    """Whether the results of one saved case are this row's."""
    wanted = {**row.case, "family": row.match.family, "phase": "train"}
    names = {result.get("name") for result in results if all(result.get(name) == wanted[name] for name in wanted)}
    return row.match.ours in names and not names.isdisjoint(row.match.peers)


def why_empty(row: Row, record: Record) -> str | None:
    """Why a run says nothing of its row. A runner that failed does say something."""
    if any(result["device"] == "cpu" for result in record["rows"]):
        return "the new one is from a CPU"
    skipped = {result["name"] for result in record["rows"] if result["status"] == "skipped"}
    missing = [name for name in (row.match.ours, *row.match.peers) if name in skipped]
    return f"{missing[0]} was skipped" if missing else None


def published(record: Record) -> Record:
    """Forward plus backward only, with the environment once. `fastrnn.report` still reads it."""
    environment = {name: value for name, value in record["environment"].items() if name not in _LOCAL}
    if host := environment.get("host"):  # A comparison only asks whether it is the same.
        environment["host"] = hashlib.sha256(host.encode()).hexdigest()[:8]
    rows = [
        {name: _rounded(_without_places(cell)) for name, cell in result.items() if name not in record["environment"]}
        for result in record["rows"]
        if result["phase"] == "train"
    ]
    samples = {
        name: {clock: {"train": list(map(_rounded, phases.get("train", [])))} for clock, phases in clocks.items()}
        for name, clocks in record["samples"].items()
    }
    return {"finished": record.get("finished"), "rows": rows, "samples": samples, "environment": environment}


def _without_places(cell: Any) -> Any:
    """A note's "(at FILE:LINE: CODE)" names a path on someone's machine."""
    return re.sub(r" \(at [^;]*\)(?=;|$)", "", cell) if isinstance(cell, str) else cell


def _rounded(cell: Any) -> Any:
    return float(f"{cell:.{_DIGITS}g}") if isinstance(cell, float) else cell
