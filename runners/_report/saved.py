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
# A row's case and its environment, each by its first key and by what follows it.
_REPEATED = [(b', "device": ', b', "phase": '), (b', "hardware": ', b"}")]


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
    if not path.is_file():
        raise ValueError("it could not be read a second time")
    with path.open("rb", buffering=1 << 20) as lines:
        yield from map(_skim, lines)


def _skim(line: bytes) -> Record:
    """Parses part of a line. Raises ValueError unless it is laid out as this version writes it.

    The samples stay text, which runs on to the environment, since few reports need them. The cells that all rows
    repeat are parsed once, and join the environment.
    """
    start, end = line.index(_BEFORE_SAMPLES) + len(_BEFORE_SAMPLES), line.rindex(_AFTER_SAMPLES)
    head, shared = line[:start], b""
    for first, following in _REPEATED:
        place = head.index(first)
        cells = head[place : head.index(following, place)]
        head, shared = head.replace(cells + following, following), shared + cells
    match record := _loads(head + b"0" + line[end:]):
        case {"version": version, "rows": [*rows], "samples": 0, "environment": {**environment}} if (
            version == VERSION and set(map(type, rows)) == {dict} and start - len(head) == len(rows) * len(shared)
        ):
            of_rows = _loads(b"{" + shared.removeprefix(b",") + b"}")
            return record | {"samples": line[start:end], "environment": of_rows | environment | of_rows}
    raise ValueError("not laid out as this version writes it")


def _loads(text: bytes) -> Any:
    return ujson_loads(text, precise_float=True)  # twice as fast as json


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
