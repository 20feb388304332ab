"""The file of --save. A kill or a full disk leaves it readable, and what is taken from it during a run is put back."""

import contextlib
import json
import os
import secrets
from io import FileIO
from pathlib import Path

from .._data.saved import Record, encode, read_intact
from .task import Log


class SaveFile:
    """It only appends, apart from cutting off a torn last line."""

    def __init__(self, path: Path, notice: Log) -> None:
        """Raises ValueError with the cause, and then leaves an existing file as it was."""
        self.path, self._notice = path, notice
        self.unsaved: list[Record] = []
        self.is_rescued = self._is_failing = False  # Once rescued, `path` is another file.
        self._file: FileIO | None = None
        self._left_as: tuple[int, ...] | None = None  # None while a write is unfinished
        try:
            self.records = self._open()
        except (OSError, ValueError) as error:
            self.close()
            raise ValueError(f"cannot save to {path}: {getattr(error, 'strerror', error)}") from error

    def append(self, record: Record) -> None:
        """What cannot be written stays in `unsaved`, and is tried again with the next record."""
        self.records.append(record)
        self.unsaved.append(record)
        self.flush()

    def flush(self, reread: bool = False) -> None:
        """Reads the file again if it has changed, or with `reread`, since a quick edit may not show in its times."""
        try:
            if reread or not self.path.exists() or _fingerprint(self.path.stat()) != self._left_as:
                self._reopen()
            while self.unsaved:
                self._write(encode(self.unsaved[0]))
                del self.unsaved[0]
            self._is_failing = False
        except OSError as error:
            if not self._is_failing:
                self._notice(f"cannot save to {self.path}: {error.strerror}; trying again after each case")
            self._is_failing = True

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _reopen(self) -> None:
        waiting, self.unsaved, self._left_as = len(self.unsaved), list(self.records), None
        try:
            present = set(map(identity, self._open()))
        except ValueError as error:  # Whatever is there now is the user's, and no longer ours to add to.
            self.path = self.path.with_name(f"{self.path.stem}-rescued-{secrets.token_hex(3)}.jsonl")
            self.is_rescued = True
            self._notice(f"the saved file was changed ({error}); it stays as it is, and all cases go to {self.path}")
            self._open()
            return
        self.unsaved = [record for record in self.records if identity(record) not in present]
        if (lost := len(self.unsaved) - waiting) > 0:
            self._notice(f"{self.path} has lost {lost} of its cases during the run; adding them again")

    def _open(self) -> list[Record]:
        import fcntl  # Windows lacks it, and runs single cases without it.

        if self.path.exists() and not self.path.is_file():
            raise ValueError(f"it is {'a directory' if self.path.is_dir() else 'no regular file'}")
        if not self._is_open():
            self.close()
            self._file = FileIO(self.path, "a+")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise ValueError("another run is saving to it") from error
            except OSError as error:
                self._notice(f"cannot lock {self.path} ({error.strerror}), so let no other run save to it meanwhile")
        assert self._file
        before = self.path.stat()
        records, length = read_intact(self.path)
        if _fingerprint(self.path.stat()) != _fingerprint(before):  # Someone is writing, so no line is surely torn.
            return self._open()
        if length < before.st_size:
            self._notice(f"the last line of {self.path} was cut short, and is removed")
            self._file.truncate(length)
        self._write(b"\n" if length and os.pread(self._file.fileno(), 1, length - 1) != b"\n" else b"")
        return records

    def _is_open(self) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return self._file is not None and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        return False

    def _write(self, line: bytes) -> None:
        assert self._file
        start, written, self._left_as = self._file.seek(0, os.SEEK_END), 0, None
        try:
            while written < len(line):
                written += self._file.write(line[written:])
            os.fsync(self._file.fileno())
        except OSError:
            if self._file.seek(0, os.SEEK_END) == start + written:  # Then all that goes is ours.
                self._file.truncate(start)
            raise
        if (now := os.fstat(self._file.fileno())).st_size == start + written:
            self._left_as = _fingerprint(now)


def identity(record: Record) -> str:
    """It outlasts an edit to the rest of the line."""
    return json.dumps([record.get("case"), record["finished"]] if "finished" in record else record)


def _fingerprint(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns
