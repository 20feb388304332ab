"""Appends records to a saved file, so that a kill or a full disk at any moment leaves it readable."""

import contextlib
import os
from pathlib import Path

from .._data.saved import Record, encode, read_intact
from .task import Log


class SaveFile:
    def __init__(self, path: Path, notice: Log) -> None:
        """Raises ValueError with the cause, and then leaves an existing file as it was."""
        self.path, self._notice = path, notice
        self.unsaved: list[Record] = []
        try:
            if path.exists() and not path.is_file():
                raise ValueError(
                    f"cannot save to {path}: it is {'a directory' if path.is_dir() else 'no regular file'}"
                )
            with contextlib.ExitStack() as on_failure:
                self._file = on_failure.enter_context(path.open("a+b", buffering=0))
                self._lock()
                self.records, self._length = read_intact(path)
                self._mend_end()
                on_failure.pop_all()
        except OSError as error:
            raise ValueError(f"cannot save to {path}: {error.strerror}") from error

    def append(self, record: Record) -> None:
        """What cannot be written stays in `unsaved`, and is tried again with the next record."""
        was_failing = bool(self.unsaved)
        self.records.append(record)
        self.unsaved.append(record)
        try:
            while self.unsaved:
                self._write(encode(self.unsaved[0]))
                del self.unsaved[0]
        except OSError as error:
            with contextlib.suppress(OSError):
                self._file.truncate(self._length)
            if not was_failing:
                self._notice(
                    f"cannot save to {self.path}: {error.strerror}; going on, and trying again after each case"
                )

    def close(self) -> None:
        self._file.close()

    def _write(self, line: bytes) -> None:
        self._file.truncate(self._length)  # in case a failed write could not be taken back
        written = 0
        while written < len(line):
            written += self._file.write(line[written:])
        os.fsync(self._file.fileno())
        self._length += written

    def _lock(self) -> None:
        import fcntl  # Windows lacks it, and runs single cases without it.

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ValueError(f"cannot save to {self.path}: another run is saving to it") from error
        except OSError as error:
            self._notice(f"cannot lock {self.path} ({error.strerror}), so let no other run save to it meanwhile")

    def _mend_end(self) -> None:
        if self._length < os.fstat(self._file.fileno()).st_size:
            self._notice(f"the last line of {self.path} was cut short, so its case runs again")
            self._file.truncate(self._length)
        if self._length and os.pread(self._file.fileno(), 1, self._length - 1) != b"\n":
            self._write(b"\n")
