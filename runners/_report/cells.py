"""Turns the cells of a results file into typed columns, and refuses those that no run could have written."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from .._hints import unknown_name
from .._spreadsheet import Sheet
from .columns import CHOICES, COMPARISON, MEASURES, NUMBERS, RESULT, VERSIONS, WHOLE_NUMBERS

_REQUIRED = ["name", "phase", "clock", "status", "median_ms"]
_EMPTY = {"", "na", "nan", "<na>"}  # The last three as R and pandas may write them.
ALWAYS_TEXT = {*VERSIONS, "commit", "driver", "hardware", "host"} - {"cudnn"}


class BadRow(Exception):
    """Its arguments are the row's place in its file, and the cause."""


def saved_number(name: str) -> Callable[[Any], float]:
    def number(cell: Any) -> float:
        if type(cell) not in (int, float) or (name in WHOLE_NUMBERS and cell % 1):
            raise ValueError(f"{cell!r} is not a {'whole ' * (name in WHOLE_NUMBERS)}number")
        return cell

    return number


def exported_number(sheet: Sheet) -> Callable[[str], Callable[[str], float | None]]:
    def of_column(name: str) -> Callable[[str], float | None]:
        parse = sheet.whole_number if name in WHOLE_NUMBERS else sheet.number

        def number(text: str) -> float | None:
            try:
                return parse(text)
            except ValueError:
                if name == "max_error" and text.lower() == "inf":
                    return math.inf
                if text.lower() in _EMPTY:
                    return None
                raise

        return number

    return of_column


def checked_frame(
    cells: dict[str, np.ndarray],
    number_of: Callable[[str], Callable[[Any], float | None]],
    restore: Callable[[str], str] = str,
) -> pd.DataFrame:
    if missing := [name for name in _REQUIRED if name not in cells]:
        raise BadRow(0, f"there is no column {missing[0]!r}; expected results from fastrnn.bench")
    empty = np.full(len(cells["name"]), None)
    columns: dict[str, Any] = {}
    for name in [*RESULT, *(name for name in cells if name not in RESULT and name not in COMPARISON)]:
        raw = cells.get(name, empty)
        if name in WHOLE_NUMBERS:
            columns[name] = _converted(name, raw, number_of(name), None, "Int64")
        elif name in NUMBERS:
            columns[name] = _converted(name, raw, number_of(name), None, "float64")
        else:
            columns[name] = _converted(name, raw, _text_of(name, restore), "", object)
    frame = pd.DataFrame(columns)

    _refuse(frame["name"] == "", "name is empty")
    for name, choices in CHOICES.items():
        _refuse(frame[name] == "", f"{name} is empty; expected one of {', '.join(choices)}")
    for columns_of_measure in MEASURES.values():
        middle, low, high = (frame[name] for name in columns_of_measure)
        for column in middle, low, high:
            _refuse((column <= 0) | np.isinf(column), f"{column.name} is not a positive number")
        _refuse((low > middle) | (middle > high), f"{middle.name} is not between {low.name} and {high.name}")
        _refuse(low.isna() != high.isna(), f"only one of {low.name} and {high.name} is given")
    return frame


def _converted(name: str, raw: np.ndarray, convert: Callable[[Any], Any], empty: Any, dtype: Any) -> Any:
    """Converts each distinct cell once."""
    try:
        codes, distinct = pd.factorize(raw)
    except TypeError:  # A list or an object in JSON.
        flat = [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in raw]
        codes, distinct = pd.factorize(np.array(flat, object))
    values: list[Any] = []
    try:
        values.extend(map(convert, distinct))
        return pd.Series([*values, empty], dtype=None if dtype is object else dtype).array[codes]
    except ValueError as error:
        raise BadRow(int(np.argmax(codes == len(values))), f"{name}: {error}") from None
    except (OverflowError, TypeError):
        largest = max(range(len(values)), key=lambda place: abs(values[place] or 0))
        raise BadRow(int(np.argmax(codes == largest)), f"{name} is too large") from None


def _text_of(name: str, restore: Callable[[str], str]) -> Callable[[Any], str]:
    def text(cell: Any) -> str:
        return restore(str(cell))

    def choice(cell: Any) -> str:
        if (word := str(cell).lower()) and word not in CHOICES[name]:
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
