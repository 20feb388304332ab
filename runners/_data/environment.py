"""The hardware and library versions behind a result."""

import functools
import hashlib
import importlib.metadata
import platform
import re
import subprocess
from pathlib import Path

import torch

from ... import __version__
from .._core.errors import OWN_FOLDERS
from .._timing.gpu_state import driver_version

_PEERS = ("accelerated-scan", "fla-core", "liger-kernel", "nvidia-cudnn-frontend", "torchvision")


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
        "driver": driver_version() if on_gpu else None,
        "fastrnn": __version__,
    }


@functools.cache
def software() -> dict[str, object]:
    """Needs no GPU, so that a cluster's login node can tell."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__), "fastrnn": __version__}
    return versions | {package: _version(package) for package in ("triton", *_PEERS)} | {"fastrnn_code": _code_digest()}


def commit() -> str | None:
    """Of the repository that holds the working directory, ending in -dirty if tracked files have changed."""
    command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None


def short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _code_digest() -> str:
    """In a checkout, kernels change while the version does not."""
    paths = (path for folder in OWN_FOLDERS for path in sorted(folder.rglob("*")) if path.is_file())
    return short_hash(b"".join(path.read_bytes() for path in paths if path.suffix in (".py", ".cu", ".cuh")))


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return model[1] if model else platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
