"""CSV files that a spreadsheet cannot mistake for formulas."""

import re
from pathlib import Path

import pandas as pd

from .files import replace_file

# Text that already starts with apostrophes gets one more, so that removing one always restores it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    replace_file(path, as_csv(frame).encode())


def as_csv(frame: pd.DataFrame) -> str:
    texts = {name: cells.map(_escaped) for name, cells in frame.select_dtypes(exclude="number").items()}
    return pd.DataFrame(dict(frame.items()) | texts).rename(columns=_escaped).to_csv(index=False, lineterminator="\n")


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
