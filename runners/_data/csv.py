"""CSV files that a spreadsheet cannot mistake for formulas."""

import re
from pathlib import Path

import pandas as pd

from .files import replace_file

# Text that already starts with apostrophes gets one more, so that removing one always restores it.
_FORMULA = re.compile(r"'*([\t\r]|[\s\x00-\x1f]*[=+\-@])")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    replace_file(path, as_csv(frame).encode(errors="replace"))


def as_csv(frame: pd.DataFrame) -> str:
    texts = {name: cells.map(_escaped) for name, cells in frame.select_dtypes(exclude="number").items()}
    escaped = pd.DataFrame(dict(frame.items()) | texts).rename(columns=_escaped)
    # The writer quotes a cell for a CR only if lines end in one. So they do, until the quotes are in place.
    text = escaped.to_csv(index=False, lineterminator="\r\n")
    return re.sub(r'("[^"]*")|\r\n', lambda found: found[1] or "\n", text)


def unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _escaped(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
