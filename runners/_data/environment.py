"""The hardware and library versions behind a result."""

import functools
import hashlib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ... import __version__
from .._core.user_code import OWN_FOLDERS

_PEERS = ("accelerated-scan", "fla-core", "liger-kernel", "torchvision")


@functools.cache
def environment(device: torch.device) -> dict[str, object]:
    """The columns that follow the results."""
    on_gpu = device.type == "cuda"
    return {
        "hardware": torch.cuda.get_device_name(device) if on_gpu else _processor(),
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _version("triton"),
        "cuda": torch.version.cuda if on_gpu else None,
        "cudnn": torch.backends.cudnn.version() if on_gpu else None,
        "driver": _ask_nvml(lambda nvml: nvml.nvmlSystemGetDriverVersion()) if on_gpu else None,
        "fastrnn": __version__,
    }


@functools.cache
def software() -> dict[str, object]:
    """Needs no GPU, so that a cluster's login node can tell."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "fastrnn": __version__}
    return versions | {package: _version(package) for package in ("triton", *_PEERS)} | {"fastrnn_code": _code_digest()}


def gpu_details(device: torch.device) -> dict[str, object]:
    """Which GPU it is, and its clocks in MHz at this moment and at most."""
    if device.type != "cuda":
        return {}
    # NVML numbers the GPUs in its own order, and takes no notice of CUDA_VISIBLE_DEVICES.
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"

    def clocks(nvml: Any) -> dict[str, int]:
        gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
        return {
            "sm_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "max_sm_mhz": nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
            "memory_mhz": nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
            "max_memory_mhz": nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_MEM),
        }

    unknown = dict.fromkeys(["sm_mhz", "max_sm_mhz", "memory_mhz", "max_memory_mhz"])
    return {"gpu_uuid": uuid, **(_ask_nvml(clocks) or unknown)}


def commit() -> str | None:
    """Of the repository that holds the working directory, ending in -dirty if tracked files have changed."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def _ask_nvml(question: Callable[[Any], Any]) -> Any:
    """None where NVML is missing or does not know."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def _code_digest() -> str:
    """In a checkout, kernels change while the version does not."""
    digest = hashlib.sha256()
    for folder in OWN_FOLDERS:
        for path in sorted(folder.rglob("*")):
            if path.suffix in (".py", ".cu", ".cuh") and path.is_file():
                digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
