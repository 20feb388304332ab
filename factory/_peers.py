"""Other projects' kernels and models, which are optional."""

import importlib.util
from typing import Any

import torch

from .._unsupported import Unsupported


def imported(module: str, package: str) -> Any:
    """`package` is what pip calls it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install {package}") from error


def gpu_kernels(module: str, package: str, device: torch.device) -> Any:
    """The device is checked first, since importing some of them without a GPU warns."""
    if device.type != "cuda":
        missing = "" if importlib.util.find_spec(module.partition(".")[0]) else f", and: pip install {package}"
        raise Unsupported(f"{package} needs a CUDA device{missing}")
    return imported(module, package)
