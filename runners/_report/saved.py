"""The rows of a saved run, column by column."""

import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pandas.io.json import ujson_loads  # type: ignore[attr-defined]

from .._saved import VERSION, Record, read_records
from .cells import batches, extend_columns

_BEFORE_SAMPLES, _AFTER_SAMPLES = b'], "samples": ', b', "environment": {'


@dataclass
class Saved:
    cells: dict[str, list[Any]] = field(default_factory=dict)
    owners: list[int] = field(default_factory=list)  # for each row, the number of its record
    samples: list[Any] = field(default_factory=list)  # for each record


def read_columns(path: Path) -> Saved:
    """Columns that only a record's environment has come last."""
    try:
        return _gathered(_skimmed(path))
    except (OSError, ValueError, RecursionError):  # The full reader takes the file, or says what is wrong with it.
        return _gathered(read_records(path))


def line_of(path: Path, record: int) -> int:
    with path.open("rb") as lines:
        filled = (number for number, line in enumerate(lines, 1) if line.strip())
        return next(itertools.islice(filled, record, None), record + 1)


def _skimmed(path: Path) -> Iterator[Record]:
    """Records whose samples are still text: they are most of a file's numbers, and few reports need them.

    That text runs on over whatever else comes before the environment.
    """
    if not path.is_file():
        raise ValueError("it could not be read a second time")
    with path.open("rb", buffering=1 << 20) as lines:
        for line in lines:
            start, end = line.index(_BEFORE_SAMPLES) + len(_BEFORE_SAMPLES), line.rindex(_AFTER_SAMPLES)
            record = ujson_loads(line[:start] + b"0" + line[end:], precise_float=True)  # twice as fast as json
            match record:
                case {"version": version, "rows": [*rows], "samples": 0, "environment": {}} if (
                    version == VERSION and set(map(type, rows)) == {dict}
                ):
                    yield record | {"samples": line[start:end]}
                case _:
                    raise ValueError("not laid out as this version writes it")


def _gathered(records: Iterable[Record]) -> Saved:
    saved, environments = Saved(), []

    def rows() -> Iterator[dict[str, Any]]:
        for number, record in enumerate(records):
            saved.owners += [number] * len(record["rows"])
            saved.samples.append(record["samples"])
            environments.append(record["environment"])
            yield from record["rows"]

    saved.cells = _columns_of(rows())
    for name, by_record in _columns_of(environments).items():
        if name not in saved.cells:
            saved.cells[name] = list(map(by_record.__getitem__, saved.owners))
    return saved


def _columns_of(rows: Iterable[dict[str, Any]]) -> dict[str, list[Any]]:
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
