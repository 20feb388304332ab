"""Reads --cases: a CSV file with one case a row, and columns named like the flags."""

import contextlib
from pathlib import Path
from typing import Any

from ..._values import parse_count, unknown_name
from ...factory._case import DTYPES, SIZES
from .._data.spreadsheet import Sheet, read_sheet
from .._select.registry import nn_runners
from .grid import Row

# The flag's name, and the result column's.
_OPTION_LISTS = ("option", "options")


def read_cases(path: Path) -> list[Row]:
    """Raises ValueError with the line and the cause."""
    keys = dict.fromkeys(key for runner in nn_runners.values() for key in runner.family.options)
    known = [*SIZES, "dtype", "seed", *_OPTION_LISTS, *keys]
    sheet = read_sheet(path, known)
    if strange := [column for column in sheet.columns if column not in known]:
        raise ValueError(
            f"{path}, header line: {unknown_name('column', strange[0], known)}. "
            "A case has sizes, dtype, seed and options; the rest goes on the command line"
        )
    if not sheet.rows:
        raise ValueError(f"{path} has no cases below its header")
    return [_row(sheet, cells, f"{path}, line {line}: ") for line, cells in sheet.rows]


def _row(sheet: Sheet, cells: dict[str, str], origin: str) -> Row:
    values: dict[str, Any] = {}
    options: dict[str, str] = {}
    for column, text in cells.items():
        if not text:
            continue
        try:
            if column == "dtype":
                values[column] = _dtype(text)
            elif column == "seed" or column in SIZES:
                values[column] = _count(sheet, text, least=0 if column == "seed" else 1)
            else:
                for setting in text.split() if column in _OPTION_LISTS else [f"{column}={text}"]:
                    _add_option(sheet, setting, options)
        except ValueError as error:
            raise ValueError(f"{origin}column {column}: {error}") from error
    return Row(values, options, origin)


def _dtype(text: str) -> str:
    if text.lower() not in DTYPES:
        raise ValueError(unknown_name("dtype", text, DTYPES))
    return text.lower()


def _count(sheet: Sheet, text: str, least: int) -> int:
    number = sheet.whole_number(text)
    try:
        return parse_count(str(number), least)
    except ValueError as error:
        raise ValueError(f"{text!r}: {error}") from error


def _add_option(sheet: Sheet, setting: str, options: dict[str, str]) -> None:
    key, equals, text = setting.partition("=")
    if not equals:
        raise ValueError(f"{setting!r} is not of the form KEY=VALUE")
    if key in options:
        raise ValueError(f"option {key} is given twice")
    # Words and fractions are for the family to judge. Numbers are respelled, as a spreadsheet writes 0,5 and 256.0.
    with contextlib.suppress(ValueError):
        number = sheet.number(text)
        text = str(sheet.whole_number(text)) if number.is_integer() else repr(number)
    options[key] = text
