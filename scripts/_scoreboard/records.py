"""Finds the scoreboard's rows among saved cases, and cuts those down to what is worth committing."""

import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fastrnn.runners._data.saved import Record, read_records

from .rows import PHASES, Row

_DIGITS = 6
_LOCAL = ("command", "gpu_uuid")  # They name paths and parts of someone's machine.


def take_in(records: dict[str, Record], rows: Sequence[Row], path: Path, notice: Callable[[str], None]) -> None:
    """Replaces, by the rows' keys, those `records` that the raw run at `path` measured."""
    if not (found := latest_by_row(rows, path)):
        raise ValueError(f"{path} has none of these rows")
    for row in (row for row in rows if row.key in found):
        gap = _why_empty(row, found[row.key])
        if gap and row.key in records and not _why_empty(row, records[row.key]):
            notice(f"{row.key} keeps its published result, since {gap}")
        else:
            records[row.key] = published(found[row.key])


def latest_by_row(rows: Sequence[Row], path: Path) -> dict[str, Record]:
    return {row.key: record for record in read_records(path) for row in rows if row.is_measured_by(record["rows"])}


def _why_empty(row: Row, record: Record) -> str | None:
    """Why a run says nothing of its row. A runner that failed does say something."""
    if any(result["device"] == "cpu" for result in record["rows"]):
        return "the new one is from a CPU"
    skipped = {result["name"] for result in record["rows"] if result["status"] == "skipped"}
    missing = [name for name in (row.runners.ours, *row.runners.peers) if name in skipped]
    return f"{missing[0]} was skipped" if missing else None


def published(record: Record) -> Record:
    """Without forward and backward by themselves, and with the environment once. `fastrnn.report` still reads it."""
    environment = {name: value for name, value in record["environment"].items() if name not in _LOCAL}
    if host := environment.get("host"):  # A comparison only asks whether it is the same.
        environment["host"] = hashlib.sha256(host.encode()).hexdigest()[:8]
    rows = [
        {name: _trimmed(cell) for name, cell in result.items() if name not in record["environment"]}
        for result in record["rows"]
        if result["phase"] in PHASES
    ]
    samples = {
        name: {
            clock: {phase: list(map(_trimmed, times)) for phase, times in phases.items() if phase in PHASES}
            for clock, phases in clocks.items()
        }
        for name, clocks in record["samples"].items()
    }
    return {"finished": record.get("finished"), "rows": rows, "samples": samples, "environment": environment}


def _trimmed(cell: Any) -> Any:
    if isinstance(cell, str):  # A note's "(at FILE:LINE: CODE)" names a path on someone's machine.
        return re.sub(r" \(at [^;]*\)(?=;|$)", "", cell)
    return float(f"{cell:.{_DIGITS}g}") if isinstance(cell, float) else cell
