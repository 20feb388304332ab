"""Saved and exported results as one checked frame. A row that no run could have written is refused."""

import functools
import json
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from ..._values import unknown_name
from .._core.columns import CHANGE, CHOICES, NUMBERS, RESULT, SPEEDUP, TIME, WHOLE_NUMBERS
from .csv import unescaped
from .files import is_saved_run
from .saved import read_by_line
from .spreadsheet import MOST_COLUMNS, Sheet, read_sheet

Row = dict[Any, Any]  # by column

_MOST_MIB = 256  # of a CSV
_REQUIRED = ["name", "phase", "clock", "status", "median_ms"]
_TYPES = dict.fromkeys(WHOLE_NUMBERS, "Int64") | dict.fromkeys(NUMBERS, "float64")
_EMPTY = {"", "na", "nan", "<na>"}  # The last three as R and pandas may write them.
_ALWAYS_TEXT = {"torch", "cuda", "triton", "commit", "driver", "hardware", "host", "fastrnn_code"}


@dataclass
class Results:
    """In `frame`, the environment is text, and `_record` is a row's place in `samples`, or -1 if it is from a CSV."""

    frame: pd.DataFrame
    samples: list[Any]  # for each saved case

    def rounds(self, row: Row, name: str) -> list[float]:
        """Milliseconds of `name` in the rounds that timed `row`. Empty where none were saved."""
        if row["_record"] < 0:
            return []
        try:
            times = self.samples[row["_record"]].get(name, {}).get(row["clock"], {}).get(row["phase"]) or []
            if not times or (min(times) > 0 and math.isfinite(sum(times))):
                return times
        except (AttributeError, TypeError, OverflowError):
            pass
        raise ValueError(f"the saved rounds of {name!r} in case {row['_record'] + 1} are not lists of positive times")


def read_results(path: str | os.PathLike[str]) -> pd.DataFrame:
    """The result frame in a file from `--save` or `--csv`. Raises ValueError, naming the line, if it cannot be read."""
    frame = load([Path(path)]).frame.drop(columns="_record")
    for name in environment_columns(frame):
        filled = set(frame[name]) - {""}
        are_whole = name not in _ALWAYS_TEXT and all(re.fullmatch(r"0|[1-9][0-9]{0,17}", text) for text in filled)
        cells = frame[name].where(frame[name] != "")
        if filled and filled <= {"True", "False"}:
            cells = cells.map({"True": True, "False": False}).astype("boolean")
        frame[name] = cells.astype("Int64") if filled and are_whole else cells
    return frame


def environment_columns(frame: pd.DataFrame) -> list[str]:
    """Whatever follows the result columns. The report's own working columns start with an underscore."""
    return [name for name in frame.columns if name not in RESULT and not name.startswith("_")]


def load(paths: Sequence[Path]) -> Results:
    samples: list[Any] = []
    rows = [row for path in {path.resolve(): path for path in paths}.values() for row in _read(path, samples)]
    names = dict.fromkeys([*RESULT, *(name for row in rows for name in row)])
    empty = {name: None if name in _TYPES else "" for name in names}
    columns = {name: pd.Series([row.get(name, empty[name]) for row in rows], dtype=_TYPES.get(name)) for name in names}
    return Results(pd.DataFrame(columns), samples)


def _read(path: Path, samples: list[Any]) -> list[Row]:
    """Adds to `samples` those that the file has."""
    sheet, found, seen = None, [], set[str]()
    if is_saved_run(path):
        for line, record in read_by_line(path)[0].items():
            seen.update(record["environment"], *record["rows"])
            if len(seen) > MOST_COLUMNS:
                raise ValueError(f"{path}, line {line}: {len(seen)} columns are more than the limit of {MOST_COLUMNS}")
            # A row's own cells come first, and win.
            found += [(line, len(samples), row | record["environment"] | row) for row in record["rows"]]
            samples.append({_converted(None, "name", name): times for name, times in record["samples"].items()})
    else:
        sheet = read_sheet(path, [*RESULT, *CHANGE, "threads", "python", "cudnn", *sorted(_ALWAYS_TEXT)], _MOST_MIB)
        # Other columns can be matched across files only in one letter case.
        names = [name if name in RESULT else unescaped(name).lower() for name in sheet.columns]
        found = [(line, -1, dict(zip(names, cells.values(), strict=True))) for line, cells in sheet.rows]
    if not found:
        raise ValueError(f"{path} holds {'a header and no results' if sheet else 'no finished case'}")

    convert = functools.lru_cache(None, typed=True)(functools.partial(_converted, sheet))
    rows = []
    for line, place, cells in found:
        try:
            row = {
                name: convert(name, json.dumps(cell) if isinstance(cell, list | dict) else cell)
                for name, cell in cells.items()
                if name not in CHANGE and not name.startswith("_")
            }
            _check(row)
        except ValueError as error:
            raise ValueError(f"{path}, line {line}: {error}") from None
        rows.append(row | {"_record": place})
    return rows


def _converted(sheet: Sheet | None, name: str, cell: Any) -> Any:
    """`cell` is one of `sheet`'s texts, or a JSON value if there is no sheet."""
    try:
        if name in _TYPES:
            return _number(sheet, name, cell)
        text = "" if cell is None else unicodedata.normalize("NFC", str(cell)).strip()
        text = unescaped(text) if sheet else text
        if name in CHOICES and text and text.lower() not in CHOICES[name]:
            raise ValueError(unknown_name("value", text, CHOICES[name]))
        return text.lower() if name in CHOICES else text if name in RESULT else _setting(name, text)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _number(sheet: Sheet | None, name: str, cell: Any) -> float | None:
    is_whole = name in WHOLE_NUMBERS
    if cell is None or (sheet and cell.lower() in _EMPTY):
        return None
    if name == "max_error" and str(cell).lower() == "inf":
        return math.inf
    if sheet:
        cell = sheet.whole_number(cell, is_typed=False) if is_whole else sheet.number(cell)
    if type(cell) not in (int, float) or (is_whole and cell % 1) or abs(cell) == math.inf:
        raise ValueError(f"{cell!r} is not a {'whole ' * is_whole}number")
    if (type(cell) is int or is_whole) and abs(cell) >= 2**63:
        raise ValueError("the number is too large")
    return int(cell) if is_whole else None if math.isnan(cell) else cell


def _setting(name: str, text: str) -> str:
    """Undoes what a spreadsheet or pandas does to a setting that looks like a number or a truth value."""
    if text.lower() in ("true", "false"):
        return text.capitalize()
    if number := re.fullmatch(r"([0-9]+)[.,]([0-9]+)", text):
        return number[1] if number[2] == "0" and name not in _ALWAYS_TEXT else f"{number[1]}.{number[2]}"
    return text


def _check(row: Row) -> None:
    for name in _REQUIRED:
        if name not in row:
            raise ValueError(f"there is no column {name!r}; expected results from fastrnn.bench")
        if row[name] == "":
            expected = f"; expected one of {', '.join(CHOICES[name])}" if name in CHOICES else ""
            raise ValueError(f"{name} is empty{expected}")
    for middle, low, high in TIME, SPEEDUP:
        for name in middle, low, high:
            if row.get(name) is not None and row[name] <= 0:
                raise ValueError(f"{name} is not a positive number")
        if (row.get(low) is None) != (row.get(high) is None):
            raise ValueError(f"only one of {low} and {high} is given")
        if row.get(low) and row.get(middle) and not row[low] <= row[middle] <= row[high]:
            raise ValueError(f"{middle} is not between {low} and {high}")
