"""What NVML says of a GPU: its driver and clocks, whether it is throttled, and whether another process is on it."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pynvml
import torch

from .._core.columns import Caveat

_PAUSE_SECONDS = 0.1  # between looks, each of which is several calls into the driver
# NVML's clock event reasons, less those that mean an idle card or a clock that its owner chose.
_THROTTLES = {0x04: "power cap", 0x08: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_FULL_SPEED = 0.97  # of the highest clock; a card can report its power cap and lose nothing to it


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion)


def gpu_details(device: torch.device) -> dict[str, object]:
    """Which GPU it is, and its clocks in MHz at this moment and at most."""
    if device.type != "cuda":
        return {}
    details: dict[str, object] = {"gpu_uuid": _uuid(device)}
    for name, clock in {"sm": pynvml.NVML_CLOCK_SM, "memory": pynvml.NVML_CLOCK_MEM}.items():
        details[f"{name}_mhz"] = _ask(pynvml.nvmlDeviceGetClockInfo, _find_card(device), clock)
        details[f"max_{name}_mhz"] = _ask(pynvml.nvmlDeviceGetMaxClockInfo, _find_card(device), clock)
    return details


class GpuWatch:
    """Looks between samples, since a thread of its own would compete with them for the interpreter.

    It says nothing on a CPU, nor of anything that NVML cannot tell.
    """

    def __init__(self, device: torch.device) -> None:
        self._card = _ask(_find_card, device) if device.type == "cuda" else None
        self._began_us = int(1e6 * time.time())
        self._next_look = 0.0
        self._throttles: set[str] = set()
        self._shared = False

    def look(self) -> None:
        if self._card is None or time.perf_counter() < self._next_look:
            return
        self._throttles |= _ask(_throttles, self._card) or set()
        self._shared = self._shared or bool(_ask(_is_shared, self._card, self._began_us))
        self._next_look = time.perf_counter() + _PAUSE_SECONDS

    def disturbances(self) -> dict[Caveat, str]:
        """Takes a last look, and says what was seen in any."""
        self._next_look = 0.0
        self.look()
        throttled = {Caveat.THROTTLED: f"the GPU was throttled ({', '.join(sorted(self._throttles))})"}
        shared = {Caveat.SHARED_GPU: "another process was on the GPU"}
        return (throttled if self._throttles else {}) | (shared if self._shared else {})


_start_nvml = functools.cache(lambda: pynvml.nvmlInit())


def _ask(query: Callable[..., Any], *arguments: Any) -> Any:
    """None if it fails: drivers and containers refuse queries one by one, and older bindings lack some."""
    with contextlib.suppress(Exception):
        _start_nvml()
        return query(*arguments)


def _uuid(device: torch.device) -> str:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}"


def _find_card(device: torch.device) -> Any:
    """By UUID, because NVML numbers cards without CUDA_VISIBLE_DEVICES."""
    # The whole card's processes would include those of its other partitions.
    is_partition = "MIG" in torch.cuda.get_device_properties(device).name
    return None if is_partition else _ask(pynvml.nvmlDeviceGetHandleByUUID, _uuid(device))


def _throttles(card: Any) -> set[str]:
    reasons = _ask(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(card))
    if reasons is None:  # Older drivers and bindings have only the deprecated call.
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
    causes = {cause for bit, cause in _THROTTLES.items() if reasons & bit}
    if causes == {"power cap"}:
        clock = pynvml.nvmlDeviceGetClockInfo(card, pynvml.NVML_CLOCK_SM)
        if clock >= _FULL_SPEED * pynvml.nvmlDeviceGetMaxClockInfo(card, pynvml.NVML_CLOCK_SM):
            return set()
    return causes


def _is_shared(card: Any, since_us: int) -> bool:
    """A process that started this one, as a sweep starts its worker, may hold a context while it waits."""
    listed = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    if len(listed) < 2:
        return False
    ancestors = list(_ancestors())
    if os.getpid() in listed:
        return bool(listed - {os.getpid(), *ancestors})
    # In a container the ids may be the host's, so they can only be counted.
    if len(listed) > 1 + sum(map(_has_loaded_cuda, ancestors)):
        return True
    # An ancestor that loaded CUDA need not be among them. But of our processes, only this one is at work.
    samples = pynvml.nvmlDeviceGetProcessUtilization(card, since_us)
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
