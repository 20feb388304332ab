"""Reads a CSV file as a spreadsheet or a person may have saved it."""

import codecs
import csv
import functools
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from .files import read_limited

MOST_COLUMNS = 500
_LONGEST_LINE = 100_000  # characters
# A file of one column fits them all. The tab comes first, since it leaves such a file's commas in their cells.
_SEPARATORS = "\t;,"
_HEADER_SEARCH = 50  # lines

_PLAIN = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_EITHER_WAY = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,])[0-9]{3}")
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}([.,'’ \u00a0\u202f])[0-9]{3}(\1[0-9]{3})*(?P<fraction>(?!\1)[.,][0-9]+)?")


@dataclass
class Sheet:
    columns: list[str]
    rows: list[tuple[int, dict[str, str]]]  # each with the line on which it starts
    separator: str

    def number(self, text: str) -> float:
        """A finite number, with a decimal point or comma. The ValueError leaves naming the line to the caller."""
        if (mark := _EITHER_WAY.fullmatch(text)) and mark[1] not in self._marks:
            raise ValueError(_two_readings(text, mark[1]))
        if _PLAIN.fullmatch(text):
            digits = text
        elif not (grouped := _GROUPED.fullmatch(text)):
            raise ValueError(f"{text!r} is not a number")
        elif grouped[1] == "." and not grouped["fraction"]:
            raise ValueError(f"{text!r} looks as if a spreadsheet took its decimal point for a thousands separator")
        elif self._may_part(grouped[1]) and not grouped["fraction"]:
            raise ValueError(_several(text, grouped[1]))
        else:
            digits = text.replace(grouped[1], "")
        value = float(digits.replace(",", "."))
        if not math.isfinite(value):
            raise ValueError(f"{text!r} is too large")
        return value

    def whole_number(self, text: str, is_typed: bool = True) -> int:
        """Takes 12.0 and 1,024, but not 1.000, which is one or a thousand. A typed 128,256 may be two numbers."""
        if re.fullmatch(r"[+-]?[0-9]+", text):
            return int(text)
        if (mark := _EITHER_WAY.fullmatch(text)) and text.endswith("000"):
            raise ValueError(_two_readings(text, mark[1]))
        if (grouped := _GROUPED.fullmatch(text)) and not grouped["fraction"]:
            is_grouped = grouped[1] in "'’" or (grouped[1] == "." and "," in self._marks) or f"{grouped[1]}0" in text
            if not is_grouped and (is_typed or self._may_part(grouped[1])):
                raise ValueError(_several(text, grouped[1]))
            return int(text.replace(grouped[1], ""))
        if not (value := self.number(text)).is_integer():
            raise ValueError(f"{text!r} is not a whole number")
        return int(value)

    def _may_part(self, mark: str) -> bool:
        """Spreadsheets group thousands with a no-break space, but only where they write decimal commas."""
        return mark == " " or (mark.isspace() and "," not in self._marks)

    @functools.cached_property
    def _marks(self) -> str:
        """The marks that may start the fraction in a number such as 1,024, going by the rest of the file."""
        with_comma = (cell for _, cells in self.rows for cell in cells.values() if "," in cell)
        if any(_PLAIN.fullmatch(cell) and not _EITHER_WAY.fullmatch(cell) for cell in with_comma):
            return ","
        return ".," if self.separator == ";" else "."


def read_sheet(path: Path, known: Collection[str], most_mib: int = 16) -> Sheet:
    """The header is the line that names the most `known` columns, in any letter case and with any punctuation.

    Cells lose their outer spaces. Raises ValueError with the file, the line and the cause.
    """
    data = read_limited(path, most_mib)
    try:
        return _parse(_decode(data), {_key(name): name for name in known})
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error


def _decode(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("line 1: this is a workbook or an archive; save the sheet as CSV")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return unicodedata.normalize("NFC", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise ValueError(f"line {line}: the text is not UTF-8; save the file as CSV UTF-8") from error


def _parse(text: str, known: dict[str, str]) -> Sheet:
    if long := re.search(rf"(?<![^\r\n])[^\r\n]{{{_LONGEST_LINE + 1}}}", text):
        line = 1 + len(re.findall(r"\r\n?|\n", text[: long.start()]))
        raise ValueError(f"line {line}: longer than the limit of {_LONGEST_LINE:,} characters")
    separator, header_line = _find_header(text, known)
    records = _records(text, separator)
    above = []
    for line, header in records:
        if line == header_line:
            break
        above.append((line, header))
    else:
        raise ValueError(f"line {header_line}: the header is inside a quoted text that starts above it")
    places = [place for place, cell in enumerate(header) if cell]
    if len(places) > MOST_COLUMNS:
        raise ValueError(f"line {header_line}: {len(places)} columns are more than the limit of {MOST_COLUMNS}")
    columns = [known.get(_key(header[place]), header[place]) for place in places]
    if twice := [name for name in columns if columns.count(name) > 1]:
        raise ValueError(f"line {header_line}: the column {twice[0]!r} appears twice")
    for line, cells in above:
        if 2 * sum(map(bool, cells)) > len(columns) and any(map(_PLAIN.fullmatch, cells)):
            raise ValueError(f"line {line}: values above the header, which is on line {header_line}")

    sheet = Sheet(columns, [], separator)
    named = {0, *places}  # pandas and R put row numbers in a first column that has no name.
    is_short = False
    for line, cells in records:
        # Files that were joined repeat their header.
        if cells == header or (cells[0].startswith(("#", "```")) and not any(cells[1:])):
            continue
        is_short = len(cells) <= places[-1]
        if stray := [cell for place, cell in enumerate(cells) if cell and place not in named]:
            raise ValueError(f"line {line}: {stray[0]!r} is in a column that has no name")
        cells += [""] * (places[-1] + 1 - len(cells))
        sheet.rows.append((line, {name: cells[place] for name, place in zip(columns, places, strict=True)}))
    if is_short and not text.endswith(("\n", "\r")):
        raise ValueError(f"line {sheet.rows[-1][0]}: the file ends in the middle of a row")
    return sheet


def _find_header(text: str, known: dict[str, str]) -> tuple[str, int]:
    """The separator and the line."""
    if not text.strip():
        raise ValueError("line 1: the file is empty")
    top = list(itertools.islice(io.StringIO(text, newline=""), _HEADER_SEARCH))
    best, found = 0, None
    for line, content in enumerate(top, 1):
        for separator in _SEPARATORS:
            cells = content.split(separator)
            # Keys drop punctuation, so a cell that still holds a separator could match by accident.
            matches = sum(_key(cell) in known for cell in cells if not set(cell) & set(_SEPARATORS))
            if matches > best:
                best, found = matches, (separator, line)
    if found is None:
        line = next((line for line, content in enumerate(top, 1) if content.strip()), 1)
        raise ValueError(f"line {line}: expected a header with columns such as {', '.join([*known.values()][:8])}")
    return found


def _records(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Those that are not blank, each with its first line."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            if any(cells := list(map(str.strip, record))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: a quoted text is not closed properly ({error})") from error


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _several(text: str, mark: str) -> str:
    return f"{text!r} could be {text.replace(mark, '')} or several numbers; write one number a cell, without separators"


def _two_readings(text: str, mark: str) -> str:
    readings = f"{text.replace(mark, '')} or {float(text.replace(mark, '.')):g}"
    return f"{text!r} could be {readings}; save the file without thousands separators"
