"""Whether the Triton kernels can take a tensor, and the facts about its device that size their grids."""

import functools
import importlib.util
import os
import subprocess
from types import ModuleType
from typing import NamedTuple

import torch

_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Backend(NamedTuple):
    kernels: bool
    label: str


def fallback(reason: str) -> Backend:
    return Backend(False, f"pytorch ({reason})")


def choose_backend(device: torch.device, dtype: torch.dtype) -> Backend:
    if dtype in (torch.float64, torch.complex128):
        return fallback("float64")
    if _HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1":
        if dtype == torch.bfloat16:
            return fallback("Triton's interpreter has no bfloat16")
        return Backend(True, "triton interpreter")
    if device.type != "cuda":
        return fallback(device.type)
    if not _HAS_TRITON:
        return fallback("triton is not installed")
    if reason := unsupported_gpu(device):
        return fallback(reason)
    return Backend(True, "triton")


@functools.cache
def can_launch_triton(device: torch.device) -> bool:
    """Triton builds its launchers with a C compiler, which some machines lack."""
    if device.type != "cuda" or choose_backend(device, torch.float32).label != "triton":
        return False
    try:
        return bool(importlib.import_module("triton.runtime").driver.active.utils)
    except (RuntimeError, OSError, ImportError, AssertionError, subprocess.SubprocessError):
        return False


def path(package: str, x: torch.Tensor, dtype: torch.dtype) -> ModuleType:
    """An operation's `launch` module if the kernels take `dtype` on x's device, and else its `vectorised` one."""
    return (_gpu_path if x.is_cuda else _choose_path)(package, x.device, dtype)


def _choose_path(package: str, device: torch.device, dtype: torch.dtype) -> ModuleType:
    return importlib.import_module(".launch" if choose_backend(device, dtype).kernels else ".vectorised", package)


_gpu_path = functools.cache(_choose_path)  # A CPU's follows TRITON_INTERPRET.


def unsupported_gpu(device: torch.device) -> str | None:
    """Why no kernel of ours runs on this CUDA device."""
    if torch.version.hip or torch.cuda.get_device_properties(device).major < 8:
        return "the kernels need NVIDIA Ampere or newer"
    return None


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # The interpreter runs one program at a time, so small grids suit it.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
