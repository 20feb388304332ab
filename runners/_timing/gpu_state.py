"""What NVML says of a GPU while it is timed: whether it is throttled, and whether another process is on it."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

_PAUSE_SECONDS = 0.1  # between looks, each of which is several calls into the driver
# NVML's clock event reasons, less those that mean an idle card or a clock that its owner chose.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_FULL_SPEED = 0.97  # of the highest clock; a card can report its power cap and lose nothing to it


class GpuWatch:
    """Looks between samples, since a thread of its own would compete with them for the interpreter.

    It says nothing on a CPU, nor of anything that NVML cannot tell.
    """

    def __init__(self, device: torch.device) -> None:
        self._card = _find_card(device) if device.type == "cuda" else None
        self._began_us = int(1e6 * time.time())
        self._next_look = 0.0
        self._throttles: set[str] = set()
        self._shared = False

    def look(self) -> None:
        if self._card is None or time.perf_counter() < self._next_look:
            return
        # Drivers and containers refuse these queries one by one, and older bindings lack some.
        with contextlib.suppress(Exception):
            self._throttles |= _throttles(*self._card)
        with contextlib.suppress(Exception):
            self._shared = self._shared or _is_shared(*self._card, self._began_us)
        self._next_look = time.perf_counter() + _PAUSE_SECONDS

    def note(self) -> str:
        """Takes a last look, and says what was seen in any."""
        self._next_look = 0.0
        self.look()
        notes = [f"the GPU was throttled ({', '.join(sorted(self._throttles))})"] if self._throttles else []
        return "; ".join(notes + ["another process was on the GPU"] * self._shared)


@functools.cache
def _find_card(device: torch.device) -> tuple[Any, Any] | None:
    """The bindings and the card's handle. By UUID, because NVML numbers cards without CUDA_VISIBLE_DEVICES."""
    try:
        import pynvml

        properties = torch.cuda.get_device_properties(device)
        if "MIG" in properties.name:  # The whole card's processes include those of its other partitions.
            return None
        pynvml.nvmlInit()
        return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{properties.uuid}")
    except Exception:
        return None


def _throttles(nvml: Any, card: Any) -> set[str]:
    reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
    causes = {cause for bit, cause in _THROTTLES.items() if reasons & bit}
    if causes == {"power cap"}:
        clock = nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM)
        if clock >= _FULL_SPEED * nvml.nvmlDeviceGetMaxClockInfo(card, nvml.NVML_CLOCK_SM):
            return set()
    return causes


def _is_shared(nvml: Any, card: Any, since_us: int) -> bool:
    """A process that started this one, as a sweep starts its worker, may hold a context while it waits."""
    listed = {process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(card)}
    if len(listed) < 2:
        return False
    ancestors = list(_ancestors())
    if os.getpid() in listed:
        return bool(listed - {os.getpid(), *ancestors})
    # In a container the ids may be the host's, so they can only be counted.
    if len(listed) > 1 + sum(map(_has_loaded_cuda, ancestors)):
        return True
    # An ancestor that loaded CUDA need not be among them. But of our processes, only this one is at work.
    samples = nvml.nvmlDeviceGetProcessUtilization(card, since_us)
    return len(listed & {sample.pid for sample in samples if sample.smUtil}) > 1


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid:
        yield pid
        parent = re.search(r"^PPid:\s*(\d+)", _about(pid, "status"), re.MULTILINE)
        pid = int(parent[1]) if parent else 0


def _has_loaded_cuda(pid: int) -> bool:
    """A parent that cannot be read gets the benefit of the doubt."""
    libraries = _about(pid, "maps")
    return "libcuda.so" in libraries if libraries else pid == os.getppid()


def _about(pid: int, topic: str) -> str:
    try:
        return Path(f"/proc/{pid}/{topic}").read_text(errors="replace")
    except OSError:
        return ""
