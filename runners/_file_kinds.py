"""Tells a saved run from other files, whatever its name. Nothing here imports torch or pandas."""

import contextlib
from pathlib import Path


def is_saved_run(path: Path) -> bool:
    """--save takes any file name. A pipe cannot be read twice, so it goes by its name alone, as a new file does."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(2) == b'{"':
                    return True
    return path.suffix.lower() == ".jsonl"


def check_not_saved_run(flag: str, path: Path) -> None:
    """Raises ValueError. A slip between --save and an output's flag would cost a whole sweep."""
    if is_saved_run(path):
        use = "that file holds a saved run" if path.suffix.lower() != ".jsonl" else ".jsonl is for saved runs"
        raise ValueError(f"{flag} {path}: {use}, which only bench --save writes; choose another name")
