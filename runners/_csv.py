"""CSV files that a spreadsheet cannot mistake for formulas, replaced whole or not at all."""

import os
import re
import shutil
from pathlib import Path

import pandas as pd

# Text that already starts with apostrophes gets one more, so that removing one always restores it.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def check_writable(path: Path) -> None:
    """Raises ValueError with the cause, and leaves any existing file as it is."""
    try:
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a directory")
        if path.exists() and not os.access(path, os.W_OK):
            raise ValueError(f"cannot write {path}: permission denied")
        if not _is_stream(path):
            draft = _draft_of(path)
            draft.touch()
            draft.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    texts = frame.select_dtypes(exclude="number")
    text = frame.assign(**{str(name): texts[name].map(_as_text) for name in texts}).to_csv(
        index=False, lineterminator="\n"
    )
    if _is_stream(path):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
        return
    draft = _draft_of(path)
    try:
        draft.write_text(text, encoding="utf-8", newline="")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


def _as_text(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written in place."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _draft_of(path: Path) -> Path:
    return path.resolve().with_name(f".fastrnn-{os.getpid()}.tmp")
