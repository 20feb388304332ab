"""Turns the cells of a results file into typed columns, and refuses those that no run could have written."""

import contextlib
import itertools
import json
import math
import operator
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from ..._values import unknown_name
from .._core.columns import NUMBERS, RESULT, WHOLE_NUMBERS
from .._data.csv import unescaped
from .._data.spreadsheet import Sheet
from .columns import CHOICES, COMPARISON, MEASURES

_Row = TypeVar("_Row")
_BATCH = 60
_REQUIRED = ["name", "phase", "clock", "status", "median_ms"]
_EMPTY = {"", "na", "nan", "<na>"}  # The last three as R and pandas may write them.
ALWAYS_TEXT = {"torch", "cuda", "triton", "commit", "driver", "hardware", "host", "fastrnn_code"}


class BadRow(Exception):
    """Its arguments are the row's place in its file, and the cause."""


class Repeated(NamedTuple):
    """A column in which many rows share each cell."""

    cells: list[Any]
    places: np.ndarray  # for each row, that of its cell


Cells = list[Any] | np.ndarray | Repeated


def columns_of(rows: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
    """With None where a row lacks a column."""
    columns: dict[str, list[Any]] = {}
    count = 0
    for batch in batches(rows):
        try:
            if set(map(len, batch)) != {len(columns)} or len(columns) < 2:
                raise KeyError
            cells = list(map(operator.itemgetter(*columns), batch))
        except KeyError:  # The first rows, or rows of a version with other columns.
            for name in dict.fromkeys(name for row in batch for name in row if name not in columns):
                columns[name] = [None] * count
            cells = [tuple(map(row.get, columns)) for row in batch]
        extend_columns(columns.values(), cells)
        count += len(batch)
    return columns


def batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Small enough to stay in the processor's cache while their cells are sorted into columns."""
    remaining = iter(rows)
    while batch := list(itertools.islice(remaining, _BATCH)):
        yield batch


def extend_columns(columns: Iterable[list[Any]], batch: Sequence[Sequence[Any]]) -> None:
    """A cell that fills a column of the batch, as most of the environment does, is kept once."""
    for column, cells in zip(columns, zip(*batch, strict=True), strict=True):
        is_constant = cells[0] == cells[-1] and cells.count(cells[0]) == len(cells)
        column.extend(cells[:1] * len(cells) if is_constant else cells)


def checked_frame(cells: Mapping[str, Cells], sheet: Sheet | None) -> pd.DataFrame:
    """A column holds `sheet`'s texts, or JSON values if there is no sheet. One that is an array holds floats."""
    if missing := [name for name in _REQUIRED if name not in cells]:
        raise BadRow(0, f"there is no column {missing[0]!r}; expected results from fastrnn.bench")
    empty = ["" if sheet else None] * len(names.places if isinstance(names := cells["name"], Repeated) else names)
    columns: dict[str, Any] = {}
    for name in [*RESULT, *(name for name in cells if name not in RESULT and name not in COMPARISON)]:
        raw = cells.get(name, empty)
        if name in WHOLE_NUMBERS:
            columns[name] = _converted(name, raw, partial(_number, name, sheet), "Int64")
        elif name in NUMBERS:
            plain = _plain_numbers(raw)
            columns[name] = _converted(name, raw, partial(_number, name, sheet), float) if plain is None else plain
        else:
            columns[name] = _converted(name, raw, _text_of(name, unescaped if sheet else str), None)
    frame = pd.DataFrame(columns)

    _refuse(frame["name"] == "", "name is empty")
    for name in [name for name in NUMBERS if name != "max_error"]:
        _refuse(frame[name].abs() == math.inf, f"{name} is infinite")
    for name, choices in CHOICES.items():
        _refuse(frame[name] == "", f"{name} is empty; expected one of {', '.join(choices)}")
    for columns_of_measure in MEASURES.values():
        middle, low, high = (frame[name] for name in columns_of_measure)
        for column in middle, low, high:
            _refuse(column <= 0, f"{column.name} is not a positive number")
        _refuse((low > middle) | (middle > high), f"{middle.name} is not between {low.name} and {high.name}")
        _refuse(low.isna() != high.isna(), f"only one of {low.name} and {high.name} is given")
    return frame


def _plain_numbers(raw: Cells) -> np.ndarray | None:
    """A whole column at once, or None if some cell needs a closer look."""
    if isinstance(raw, np.ndarray):
        return raw
    with contextlib.suppress(OverflowError):
        if isinstance(raw, list) and set(map(type, raw)) <= {float, int, type(None)}:
            return np.array(raw, float)
    return None


def _number(name: str, sheet: Sheet | None, cell: Any) -> float | None:
    is_whole = name in WHOLE_NUMBERS
    if cell is None or (sheet and cell.lower() in _EMPTY):
        return None
    if sheet and name == "max_error" and cell.lower() == "inf":
        return math.inf
    if sheet:
        cell = sheet.whole_number(cell) if is_whole else sheet.number(cell)
    if type(cell) not in (int, float) or (is_whole and cell % 1):
        raise ValueError(f"{cell!r} is not a {'whole ' * is_whole}number")
    if type(cell) is int or is_whole:
        if abs(cell) >= 2**63:
            raise ValueError("the number is too large")
        return int(cell)
    return cell


def _converted(name: str, raw: Cells, convert: Callable[[Any], Any], dtype: Any) -> Any:
    """Converts each distinct cell once."""
    if isinstance(raw, Repeated):
        try:
            return _converted(name, raw.cells, convert, dtype)[raw.places]
        except BadRow as error:
            place, cause = error.args
            raise BadRow(int(np.argmax(raw.places == place)), cause) from None
    assert isinstance(raw, list)
    try:
        places = dict.fromkeys(raw, 0)
    except TypeError:
        raw = [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in raw]
        places = dict.fromkeys(raw, 0)
    values: list[Any] = []
    for cell in places:
        places[cell] = len(values)
        try:
            values.append(convert(cell))
        except ValueError as error:
            raise BadRow(raw.index(cell), f"{name}: {error}") from None
    codes = np.fromiter(map(places.__getitem__, raw), int, len(raw)) if len(values) > 1 else np.zeros(len(raw), int)
    return pd.Series(values, dtype=dtype).array[codes]


def _text_of(name: str, restore: Callable[[str], str]) -> Callable[[Any], str]:
    def text(cell: Any) -> str:
        return "" if cell is None else restore(unicodedata.normalize("NFC", str(cell)).strip())

    def choice(cell: Any) -> str:
        if (word := text(cell).lower()) and word not in CHOICES[name]:
            raise ValueError(unknown_name("value", str(cell), CHOICES[name]))
        return word

    def setting(cell: Any) -> str:
        """Undoes what a spreadsheet or pandas does to a setting that looks like a number or a truth value."""
        word = text(cell)
        if word.lower() in ("true", "false"):
            return word.capitalize()
        if number := re.fullmatch(r"([0-9]+)[.,]([0-9]+)", word):
            return number[1] if number[2] == "0" and name not in ALWAYS_TEXT else f"{number[1]}.{number[2]}"
        return word

    return choice if name in CHOICES else text if name in RESULT else setting


def _refuse(bad: pd.Series, cause: str) -> None:
    if bad.any():
        raise BadRow(int(bad.argmax()), cause)
