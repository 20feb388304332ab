"""The format of --save: JSON Lines, in which a line is one family's finished case."""

import json
from pathlib import Path
from typing import Any

Record = dict[str, Any]

VERSION = 1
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
    records, length = {}, 0
    try:
        with path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    if line.strip():
                        records[number] = _checked(json.loads(line))
                except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
                    if _is_torn(line):
                        break
                    cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
                    raise ValueError(f"{path}, line {number}: not the JSON that --save writes ({cause})") from error
                except ValueError as error:
                    raise ValueError(f"{path}, line {number}: {error}") from error
                length += len(line)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    return records, length


def _is_torn(line: bytes) -> bool:
    """Resuming cuts a torn line off, so the end of some other file must not pass for one."""
    written = line.rstrip(b"\0")  # After a power cut, blocks that never reached the disk read as zeros.
    return not line.endswith(b"\n") and _OPENING.startswith(written[: len(_OPENING)])


def _checked(record: Any) -> Record:
    version = record.get("version") if isinstance(record, dict) else None
    if type(version) is not int or version < 1:
        raise ValueError("not a result that --save wrote, as it has no format version")
    if version > VERSION:
        raise ValueError(f"format version {version} is newer than this fastrnn reads ({VERSION}); upgrade fastrnn")
    for part, kind in _PARTS.items():
        if not isinstance(record.get(part), kind):
            raise ValueError(f"{part!r} is missing or is not a JSON {'array' if kind is list else 'object'}")
    if not all(isinstance(row, dict) for row in record["rows"]):
        raise ValueError("'rows' holds something other than JSON objects")
    return record
