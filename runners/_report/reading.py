"""Saved and exported results as one checked frame."""

import contextlib
import gc
import io
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from .._core.columns import NUMBERS, RESULT
from .._data.csv import unescaped
from .._data.files import is_saved_run
from .._data.spreadsheet import Sheet, read_sheet
from .cells import ALWAYS_TEXT, BadRow, batches, checked_frame, extend_columns
from .columns import COMPARISON, VERSIONS
from .frames import environment_columns
from .saved import line_of, read_columns


@dataclass
class Results:
    """In `frame`, the environment is text, and `_record` is a row's place in `samples`, or -1 if it is from a CSV."""

    frame: pd.DataFrame
    samples: list[Any]  # for each saved case; until they are first needed, text that starts with their JSON

    def rounds(self, record: int, name: str, clock: str, phase: str) -> list[float]:
        """Milliseconds in round order. Empty where none were saved."""
        if record < 0:
            return []
        try:
            if isinstance(self.samples[record], bytes):
                self.samples[record], _ = json.JSONDecoder().raw_decode(self.samples[record].decode())
            times = self.samples[record].get(name, {}).get(clock, {}).get(phase) or []
            if not times or (min(times) > 0 and math.isfinite(sum(times))):
                return times
        except (AttributeError, TypeError, ValueError, KeyError):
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
    samples: list[Any] = []
    with _without_collection():
        for path in {path.resolve(): path for path in paths}.values():
            frames.append(_read_saved(path, samples) if is_saved_run(path) else _read_csv(path))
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


def _read_saved(path: Path, samples: list[Any]) -> pd.DataFrame:
    saved = read_columns(path)
    if not len(saved.owners):
        raise ValueError(f"{path} holds no finished case")
    try:
        frame = checked_frame(saved.cells, None)
    except BadRow as error:
        place, cause = error.args
        raise ValueError(f"{path}, line {line_of(path, saved.owners[place])}: {cause}") from None
    frame["_record"] = saved.owners + len(samples)
    samples += saved.samples
    return frame


def _read_csv(path: Path) -> pd.DataFrame:
    try:
        frame = _read_untouched(path)
    except (OSError, ValueError, BadRow):  # The tolerant reader takes the file, or names the line that it cannot.
        frame = _read_any_sheet(path)
    return frame.assign(_record=-1)


def _read_untouched(path: Path) -> pd.DataFrame:
    """A file as --csv wrote it, which pandas reads several times as fast."""
    data = path.read_bytes() if path.is_file() else b""
    header = data[: data.find(b"\n")].decode().split(",")
    is_plain = all(re.fullmatch(r"[a-z][a-z0-9_-]*", name) for name in header[len(RESULT) :])
    if header[: len(RESULT)] != RESULT or not is_plain or len(set(header)) < len(header) or not data.endswith(b"\n"):
        raise ValueError("not as --csv writes it")
    types: Any = {name: float if name in NUMBERS else object for name in header}
    table = pd.read_csv(
        io.BytesIO(data), dtype=types, keep_default_na=False, na_values={name: [""] for name in NUMBERS}
    )
    if table.empty or not isinstance(table.index, pd.RangeIndex):
        raise ValueError("no rows, or rows longer than the header")
    cells = {name: table[name].to_numpy() if name in NUMBERS else table[name].tolist() for name in header}
    return checked_frame(cells, Sheet(header, [], [], ","))


def _read_any_sheet(path: Path) -> pd.DataFrame:
    sheet = read_sheet(path, [*RESULT, *COMPARISON, *VERSIONS, "hardware", "threads", "python", "fastrnn"])
    if not sheet.records:
        raise ValueError(f"{path} holds a header and no results")
    # Other columns can be matched across files only in one letter case.
    names = [name if name in RESULT else unescaped(name).lower() for name in sheet.columns]
    columns: list[list[str]] = [[] for _ in names]
    for batch in batches(sheet.records):
        extend_columns(columns, batch)
    try:
        return checked_frame(dict(zip(names, columns, strict=True)), sheet)
    except BadRow as error:
        place, cause = error.args
        raise ValueError(f"{path}, line {sheet.lines[place]}: {cause}") from None
