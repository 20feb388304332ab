"""Whether the Triton kernels can take a tensor, and the facts about its device that size their grids."""

import functools
import importlib.util
import os
import shutil
import subprocess
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from . import private

_HAS_TRITON = importlib.util.find_spec("triton") is not None


class Backend(NamedTuple):
    kernels: bool
    label: str


_TRITON = Backend(True, "triton")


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
    if reason := _obstacle(device):
        return fallback(reason)
    return _TRITON


@functools.cache
def can_launch_triton(device: torch.device) -> bool:
    """On a GPU, and not in the interpreter."""
    return choose_backend(device, torch.float32) == _TRITON


@private.assume_constant_result  # Dynamo would look past the cache.
def _obstacle(device: torch.device) -> str:
    """Why Triton's kernels cannot run on this CUDA device. Empty if they can."""
    return _find_obstacle(device)


@functools.cache
def _find_obstacle(device: torch.device) -> str:
    if reason := unsupported_gpu(device):
        return reason
    gpu = torch.cuda.get_device_properties(device)
    try:
        _check_toolchain(10 * gpu.major + gpu.minor)
    except _Lacking as lack:
        _warn_once(*lack.args)
        return str(lack.args[0])
    return ""


class _Lacking(Exception):
    """The reason, and the remedy."""


def _check_toolchain(capability: int) -> None:
    try:
        triton = importlib.import_module("triton")
        # Triton's cache may hold what the driver needs, but a kernel with new arguments needs the compiler again.
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
            raise _Lacking("Triton finds no C compiler", "Install gcc or clang, or name one in CC.")
        # Compiling a kernel would tell too, but LLVM may abort the process over a GPU that it does not know.
        if private.assembler_refuses(capability):
            raise _Lacking(f"Triton {triton.__version__} cannot build for sm_{capability}", "Upgrade Triton.")
        _ = triton.runtime.driver.active.utils
    except subprocess.CalledProcessError:
        raise _Lacking("Triton's C compiler fails", "It needs the headers of Python and the C library.") from None
    except (RuntimeError, OSError, ImportError, AssertionError) as error:
        raise _Lacking("Triton cannot start", f"It says: {error}") from None


@functools.cache
def _warn_once(reason: str, remedy: str) -> None:
    warnings.warn(f"{reason}, so fastrnn runs slower code in place of its Triton kernels. {remedy}", stacklevel=1)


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
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


@functools.cache
def multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2  # The interpreter runs one program at a time, so small grids suit it.
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
