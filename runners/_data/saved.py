"""The format of --save: JSON Lines, in which a line is one finished comparison."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from .files import read_limited

Record = dict[str, Any]

VERSION = 1
_MOST_MIB, _MOST_MIB_A_LINE = 1024, 256
_OPENING = b'{"version": '
_PARTS = {"rows": list, "samples": dict, "environment": dict}


def encode(record: Record) -> bytes:
    return json.dumps({"version": VERSION} | record, allow_nan=False).encode() + b"\n"


def read_records(path: Path) -> list[Record]:
    """Leaves out a torn last line. Raises ValueError, naming the line, for any other that cannot be read."""
    return read_intact(path)[0]


def read_intact(path: Path) -> tuple[list[Record], int]:
    """Also says how many bytes come before the torn line, if there is one."""
    records, length = read_by_line(path)
    return list(records.values()), length


def read_by_line(path: Path) -> tuple[dict[int, Record], int]:
    """As `read_intact`, with the records by their line numbers. Lines may end in LF, CRLF or CR."""
    data = read_limited(path, _MOST_MIB)
    intact = data.rstrip(b"\0")  # After a power cut, blocks that never reached the disk read as zeros.
    records, number, previous = {}, 1, 0
    for found in re.finditer(rb"[^\r\n]+", intact):
        gap, previous = intact[previous : found.start()], found.end()
        number += gap.count(b"\n") + gap.count(b"\r") - gap.count(b"\r\n")
        if len(line := found[0].removeprefix(codecs.BOM_UTF8)) > _MOST_MIB_A_LINE << 20:
            raise ValueError(f"{path}, line {number}: longer than the limit of {_MOST_MIB_A_LINE} MiB")
        try:
            if line.strip():
                records[number] = _checked(json.loads(line.decode()))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            if found.end() == len(intact) and _is_torn(line, error):
                return records, found.start()
            cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise ValueError(f"{path}, line {number}: not the JSON that --save writes ({cause})") from error
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    return records, len(intact)


def _is_torn(line: bytes, error: Exception) -> bool:
    """Resuming cuts a torn line off. So it is only the start of one record, with nothing wrong before its end."""
    if not isinstance(error, json.JSONDecodeError) or error.msg == "Extra data":
        return False
    # The parser stops at the start of the text, escape, number or word that was cut.
    is_at_end = re.fullmatch(r'"([^"\\]|\\.?)*|[\w.+\\-]*', error.doc[error.pos :])
    return bool(is_at_end) and _OPENING.startswith(line[: len(_OPENING)]) and _OPENING not in line[1:]


def _checked(record: Any) -> Record:
    version = record.get("version") if isinstance(record, dict) else None
    if isinstance(version, bool) or not isinstance(version, int | float) or not version >= 1:
        raise ValueError("not a result that --save wrote, as it has no format version")
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than this fastrnn reads ({VERSION}); upgrade fastrnn")
    for part, kind in _PARTS.items():
        if not isinstance(record.get(part), kind):
            raise ValueError(f"{part!r} is missing or is not a JSON {'array' if kind is list else 'object'}")
    if not all(isinstance(row, dict) for row in record["rows"]):
        raise ValueError("'rows' holds something other than JSON objects")
    return record
