"""The cases that a user gives: the rows of a --cases file, crossed with the flags that have several values."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..._values import parse_count, unknown_name
from ...factory._case import DTYPES, SIZES
from .._data.spreadsheet import Sheet, read_sheet
from .._select.cells import cell_option_names
from .._select.options import option_names
from .._select.selection import resolve
from .task import CaseSpec, Selection

MOST_CASES = 100_000
_OPTION_LISTS = ("option", "options")  # the flag's name, and the result column's


def cross(values: Mapping[str, Sequence[Any]], options: Sequence[str], rows: Sequence[CaseSpec]) -> list[CaseSpec]:
    """Fills in what each row leaves open. An option is KEY=A or KEY=A,B. The last axis changes fastest."""

    def axes(row: CaseSpec) -> list[list[Any]]:
        own = {option.partition("=")[0] for option in row.options}
        return [
            *([row.values[name]] if name in row.values else [*dict.fromkeys(values[name])] for name in values),
            *(_alternatives(option) for option in options if option.partition("=")[0] not in own),
        ]

    count = sum(math.prod(map(len, axes(row))) for row in rows)
    if count > MOST_CASES:
        raise ValueError(f"this sweep has {count:,} cases, and the most is {MOST_CASES:,}; give fewer values")
    return [
        CaseSpec(dict(zip(values, choice, strict=False)), choice[len(values) :] + row.options, row.origin)
        for row in rows
        for choice in itertools.product(*axes(row))
    ]


def _alternatives(option: str) -> list[str]:
    key, equals, texts = option.partition("=")
    return [f"{key}{equals}{text.strip()}" for text in dict.fromkeys(texts.split(","))]


def read_cases(path: Path, selection: Selection) -> list[CaseSpec]:
    """A CSV file with one case a row, and columns named like the flags. Raises ValueError with the line."""
    own = [name for name in (*selection.names, *selection.controls, selection.versus or "") if ":" in name]
    keys = option_names([runner for name in own for runner in resolve([name], []).values()])
    keys += [key for cell in selection.cells for key in cell_option_names(cell)]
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


def _row(sheet: Sheet, cells: dict[str, str], origin: str) -> CaseSpec:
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
    return CaseSpec(values, tuple(map("=".join, options.items())), origin)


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
