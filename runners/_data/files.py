"""Input files, read up to a limit, and output files, replaced whole or not at all."""

import codecs
import contextlib
import os
import shutil
from pathlib import Path


def read_limited(path: Path, most_mib: int) -> bytes:
    """Raises ValueError with the cause. A pipe or a device tells no size, and may never end."""
    pieces: list[bytes] = []
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            while size <= most_mib << 20 and (piece := file.read(1 << 20)):
                pieces.append(piece)
                size = max(size, len(pieces) << 20)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    if size > most_mib << 20:
        raise ValueError(f"{path} is larger than {most_mib} MiB, the limit for this kind of file")
    return b"".join(pieces)


def check_writable(path: Path) -> None:
    """Raises ValueError with the cause, and leaves any existing file as it is."""
    try:
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a directory")
        if path.exists() and not os.access(path, os.W_OK):
            raise ValueError(f"cannot write {path}: permission denied")
        if not is_stream(path):
            draft = _draft_of(path)
            draft.touch()
            draft.unlink()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error


def replace_file(path: Path, content: bytes) -> None:
    if is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # Else a power cut could leave the new name on an empty file.
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path.resolve())
    finally:
        draft.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written in place."""
    return path.exists() and (not path.is_file() or path.parent in (Path("/dev"), Path("/dev/fd")))


def _draft_of(path: Path) -> Path:
    return path.resolve().with_name(f".fastrnn-{os.getpid()}.tmp")


def is_saved_run(path: Path) -> bool:
    """--save takes any file name. A pipe cannot be read twice, so it goes by its name alone, as a new file does."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                if file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip().startswith(b'{"'):
                    return True
    return path.suffix.lower() == ".jsonl"


def check_not_saved_run(flag: str, path: Path) -> None:
    """Raises ValueError. A slip between --save and an output's flag would cost a whole sweep."""
    if is_saved_run(path):
        use = "that file holds a saved run" if path.suffix.lower() != ".jsonl" else ".jsonl is for saved runs"
        raise ValueError(f"{flag} {path}: {use}, which only bench --save writes; choose another name")
