"""Reads a saved run that is laid out as this version writes it, several times as fast as parsing all of its JSON.

Each row is cut into five parts at known keys. Four of them repeat, so each distinct one is parsed once. No cut can fall
inside a text, where JSON escapes quotes, and one inside a nested value leaves parts that do not parse.
"""

import itertools
import string
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pandas.io.json import ujson_loads  # type: ignore[attr-defined]

from .._core.columns import RESULT
from .._data.saved import VERSION, Record
from .cells import Cells, Repeated, columns_of

_BEFORE_ROWS, _BEFORE_SAMPLES, _AFTER_SAMPLES = b', "rows": [{"name": ', b'}], "samples": ', b', "environment": {'
_BETWEEN_ROWS = b'}, {"name": '
_FIGURES = RESULT[RESULT.index("median_ms") : RESULT.index("note")]
_KEYS_OF_FIGURES = "".join(f', "{name}": ' for name in _FIGURES[1:]).encode()
_IN_KEYS, _IN_FIGURES = f'{string.ascii_lowercase}_":'.encode(), f"{string.digits}.-ENUL".encode()


def skim(path: Path) -> tuple[list[Record], dict[str, Cells]]:
    """The records, and the columns of all their rows. Raises ValueError for a file that is laid out otherwise.

    A record's rows only tell their count. Its samples stay text, which runs on to the environment: few reports need
    them.
    """
    if not path.is_file():
        raise ValueError("it could not be read a second time")
    records = []
    parts: list[_Repeating | _Figures]
    parts = [_Repeating("name"), _Repeating("device"), _Repeating("phase"), _Figures(), _Repeating("note")]
    with path.open("rb", buffering=1 << 20) as lines:
        for line in lines:
            record, rows = _split(line)
            records.append(record)
            for part, following in itertools.pairwise(parts):
                texts, _, rows = zip(*map(bytes.partition, rows, itertools.repeat(b", " + following.key)), strict=True)
                part.add(texts)
            parts[-1].add(rows)
    columns = [column for part in parts for column in part.columns().items()]
    if len(dict(columns)) < len(columns):
        raise ValueError("a column is in two parts")
    return records, dict(columns)


def _split(line: bytes) -> tuple[Record, Sequence[bytes]]:
    """The record, and each row's text from its name's value up to its closing brace."""
    start, middle, end = line.index(_BEFORE_ROWS), line.index(_BEFORE_SAMPLES), line.rindex(_AFTER_SAMPLES)
    if line.find(_BEFORE_ROWS, start + 1) >= 0:
        raise ValueError("two records share a line")
    rows = line[start + len(_BEFORE_ROWS) : middle].split(_BETWEEN_ROWS)
    match record := _loads(line[:start] + b', "rows": 0, "samples": 0' + line[end:]):
        case {"version": version, "rows": 0, "samples": 0, "environment": {}} if version == VERSION:
            return record | {"rows": range(len(rows)), "samples": line[middle + len(_BEFORE_SAMPLES) : end]}, rows
    raise ValueError("not a record of this version")


class _Repeating:
    """One part of every row. Its texts start after its first key, and are empty in a row that lacks that key."""

    def __init__(self, first: str) -> None:
        self.key = f'"{first}": '.encode()
        self._distinct: dict[bytes, int] = defaultdict(itertools.count().__next__)
        self._places: list[int] = []

    def add(self, texts: Sequence[bytes]) -> None:
        self._places += map(self._distinct.__getitem__, texts)

    def columns(self) -> dict[str, Cells]:
        objects = _loads(b"[" + b", ".join(b"{" + self.key + text + b"}" for text in self._distinct) + b"]")
        if len(objects) != len(self._distinct):
            raise ValueError("a part holds several rows, or a piece of a nested value")
        places = np.array(self._places)
        return {name: Repeated(cells, places) for name, cells in columns_of(objects).items()}


class _Figures:
    """The part that holds only numbers, which parse much faster without their keys."""

    key = f'"{_FIGURES[0]}": '.encode()

    def __init__(self) -> None:
        self._blocks: list[np.ndarray] = []
        self._counts: list[Any] = []

    def add(self, texts: Sequence[bytes]) -> None:
        # In capitals, the letters of null and of an exponent can be told from those of the keys.
        text = b",\n".join(texts).replace(b"null", b"NULL").replace(b"e-", b"E-")
        if text.translate(None, _IN_FIGURES) != b",\n".join([_KEYS_OF_FIGURES] * len(texts)):
            raise ValueError("other figures than this version writes")
        numbers = _loads(b"[" + text.translate(None, _IN_KEYS).lower() + b"]")
        self._blocks.append(np.array(numbers, float).reshape(len(texts), len(_FIGURES)))
        self._counts += numbers[_FIGURES.index("samples") :: len(_FIGURES)]

    def columns(self) -> dict[str, Cells]:
        return {**dict(zip(_FIGURES, np.concatenate(self._blocks).T, strict=True)), "samples": self._counts}


def _loads(text: bytes) -> Any:
    return ujson_loads(text, precise_float=True)  # faster than json
