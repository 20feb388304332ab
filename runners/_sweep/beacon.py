"""Shared memory in which a worker keeps who is at work and until when.

It outlasts the worker however that dies, and unlike a message it wakes no other process between two samples.
"""

import math
import mmap
import os
import tempfile
import time

_RUNNER, _DEADLINE = 0, 1
_NOBODY = -1
_BYTES = 16


class Beacon:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._cells = memoryview(mmap.mmap(descriptor, _BYTES)).cast("d")

    @classmethod
    def create(cls) -> "Beacon":
        if hasattr(os, "memfd_create"):  # which a full disk does not affect
            descriptor = os.memfd_create("fastrnn-beacon")
        else:
            descriptor, name = tempfile.mkstemp()
            os.unlink(name)
        os.ftruncate(descriptor, _BYTES)
        return cls(descriptor)

    def show(self, runner: int | None, seconds: float = math.inf) -> None:
        """`runner` is a place in the task's list."""
        self._cells[_DEADLINE] = math.inf  # Lest one runner be seen with another's deadline.
        self._cells[_RUNNER] = _NOBODY if runner is None else runner
        self._cells[_DEADLINE] = time.clock_gettime(time.CLOCK_MONOTONIC) + seconds

    def read(self) -> tuple[int | None, bool]:
        """The runner, and whether it is overdue."""
        now = time.clock_gettime(time.CLOCK_MONOTONIC)
        deadline, runner = self._cells[_DEADLINE], int(self._cells[_RUNNER])
        return None if runner == _NOBODY else runner, now > deadline == self._cells[_DEADLINE]
