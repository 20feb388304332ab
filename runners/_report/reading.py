"""Saved and exported results as one checked frame."""

import contextlib
import gc
import itertools
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from .._csv import unescaped
from .._saved import read_records
from .._spreadsheet import read_sheet
from .cells import ALWAYS_TEXT, BadRow, checked_frame, exported_number, saved_number
from .columns import COMPARISON, RESULT, VERSIONS, environment_columns


@dataclass
class Results:
    """In `frame`, the environment is text, and `_record` is a row's place in `samples`, or -1 if it is from a CSV."""

    frame: pd.DataFrame
    samples: list[dict[str, Any]]

    def rounds(self, record: int, name: str, clock: str, phase: str) -> list[float]:
        """Milliseconds in round order. Empty where none were saved."""
        if record < 0:
            return []
        try:
            times = self.samples[record].get(name, {}).get(clock, {}).get(phase) or []
            if all(0 < time < math.inf for time in times):
                return times
        except (AttributeError, TypeError):
            pass
        raise ValueError(f"the saved rounds of {name!r} in case {record + 1} are not lists of positive times")


def read_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """The result frame in a file from `--save` or `--csv`. Raises ValueError, naming the line, if it cannot be read."""
    frame = load([Path(path)]).frame.drop(columns="_record")
    for name in environment_columns(frame):
        filled = set(frame[name].unique()) - {""}
        are_whole = name not in ALWAYS_TEXT and all(re.fullmatch(r"0|[1-9][0-9]{0,17}", text) for text in filled)
        cells = frame[name].where(frame[name] != "")
        if filled and filled <= {"True", "False"}:
            cells = cells.map({"True": True, "False": False}).astype("boolean")
        frame[name] = cells.astype("Int64") if filled and are_whole else cells
    return frame


def load(paths: Sequence[Path]) -> Results:
    frames = []
    samples: list[dict[str, Any]] = []
    with _without_collection():
        for path in {path.resolve(): path for path in paths}.values():
            frames.append(_read_saved(path, samples) if _is_saved(path) else _read_exported(path))
    frame = pd.concat(frames, ignore_index=True)
    if len(frames) > 1:
        frame = frame.fillna(dict.fromkeys(environment_columns(frame), ""))
    return Results(frame, samples)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The collector would walk the millions of cells again and again, and they hold no cycle."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_saved(path: Path) -> bool:
    """--save takes any file name. A pipe cannot be read twice, so it goes by its name alone."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(2) == b'{"':
                    return True
    return path.suffix.lower() == ".jsonl"


def _read_saved(path: Path, samples: list[dict[str, Any]]) -> pd.DataFrame:
    records = read_records(path)
    rows = [row for record in records for row in record["rows"]]
    if not rows:
        raise ValueError(f"{path} holds no finished case")
    owners = np.repeat(np.arange(len(records)), [len(record["rows"]) for record in records])
    table = pd.DataFrame(rows, dtype=object)
    cells = {name: table[name].to_numpy() for name in table.columns}
    for name, by_record in pd.DataFrame([record["environment"] for record in records], dtype=object).items():
        cells.setdefault(str(name), by_record.to_numpy()[owners])
    try:
        frame = checked_frame(cells, saved_number)
    except BadRow as error:
        place, cause = error.args
        with path.open("rb") as lines:
            filled = (number for number, line in enumerate(lines, 1) if line.strip())
            line = next(itertools.islice(filled, owners[place], None), owners[place] + 1)
        raise ValueError(f"{path}, line {line}: {cause}") from None
    frame["_record"] = owners + len(samples)
    samples += [record["samples"] for record in records]
    return frame


def _read_exported(path: Path) -> pd.DataFrame:
    sheet = read_sheet(path, [*RESULT, *COMPARISON, *VERSIONS, "hardware", "threads", "python", "fastrnn"])
    if not sheet.records:
        raise ValueError(f"{path} holds a header and no results")
    table = np.array(sheet.records, object)
    # Other columns can be matched across files only in one letter case.
    names = [name if name in RESULT else unescaped(name).lower() for name in sheet.columns]
    try:
        frame = checked_frame(dict(zip(names, table.T, strict=True)), exported_number(sheet), unescaped)
    except BadRow as error:
        place, cause = error.args
        raise ValueError(f"{path}, line {sheet.lines[place]}: {cause}") from None
    return frame.assign(_record=-1)
