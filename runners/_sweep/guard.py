"""Follows which runner is at work, to know whom to blame for a broken GPU context or for running out of time."""

import math
import time
import traceback

import torch

from .._core.errors import gist
from .beacon import Beacon
from .task import Loss, Settings, Task

# The oracle runs step by step in float64, and may honestly take far longer than any runner.
_SHARED_TIMEOUTS = 10
_LEAST_SHARED_SECONDS = 60


class Abandoned(BaseException):
    """Passes through the handlers that record a runner's error and carry on."""


class Guard:
    def __init__(self, task: Task, settings: Settings, beacon: Beacon | None = None) -> None:
        self._loss: Loss | None = None
        self._beacon, self._device = beacon, torch.device(settings.device)
        self._places = {name: place for place, name in enumerate(task.runners)}
        self._timeout = settings.timeout or math.inf
        # Sampling fills the budget however fast a runner is, so that comes on top.
        allowance = self._timeout + (0 if settings.sampling["nloops"] else settings.sampling["budget"])
        self._left = dict.fromkeys(task.runners, allowance)
        self._current: str | None = None
        self._since = time.perf_counter()

    def watch(self, name: str | None) -> None:
        """Closes the piece of work that has just ended, and opens `name`'s."""
        self._loss = self.loss() or self._overrun()
        if self._loss:
            raise Abandoned
        self._current = name
        if self._beacon and name is None:
            self._beacon.show(None, max(_SHARED_TIMEOUTS * self._timeout, _LEAST_SHARED_SECONDS))
        elif self._beacon and name is not None:
            self._beacon.show(self._places[name], min(self._timeout, self._left[name]))

    def blame(self, error: BaseException) -> Loss:
        """For whatever ended the measurement. With a broken context, unwinding raises errors of its own."""
        cause = gist(error) if isinstance(error, Exception) else str(error)
        trace = "".join(traceback.format_exception(error))
        return self.loss() or Loss(self._current, "error", f"{type(error).__name__}: {cause}", trace)

    def loss(self) -> Loss | None:
        """After an illegal access or a failed assert, every CUDA call in this process raises, for good."""
        try:
            _synchronize(self._device)
        except RuntimeError as error:
            self._loss = self._loss or Loss(self._current, "error", f"the CUDA context broke ({gist(error)})")
        return self._loss

    def _overrun(self) -> Loss | None:
        before, self._since = self._since, time.perf_counter()
        if self._current is None:
            return None
        self._left[self._current] -= self._since - before
        is_over = self._left[self._current] < 0 or self._since - before > self._timeout
        return Loss.to_timeout(self._current, self._timeout) if is_over else None


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
