"""The rows of a saved run, column by column."""

import itertools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._data.saved import read_records
from .cells import Cells, Repeated, columns_of
from .skimming import skim


class Saved(NamedTuple):
    cells: dict[str, Cells]
    owners: np.ndarray  # for each row, the number of its record
    samples: list[Any]  # for each record


def read_columns(path: Path) -> Saved:
    """Columns that only a record's environment has come last."""
    try:
        records, cells = skim(path)
    except (OSError, ValueError, RecursionError):  # The full reader takes the file, or says what is wrong with it.
        records = read_records(path)
        cells = dict(columns_of(row for record in records for row in record["rows"]))
    owners = np.repeat(np.arange(len(records)), [len(record["rows"]) for record in records])
    for name, by_record in columns_of(record["environment"] for record in records).items():
        cells.setdefault(name, Repeated(by_record, owners))
    return Saved(cells, owners, [record["samples"] for record in records])


def line_of(path: Path, record: int) -> int:
    with path.open("rb") as lines:
        filled = (number for number, line in enumerate(lines, 1) if line.strip())
        return next(itertools.islice(filled, record, None), record + 1)
