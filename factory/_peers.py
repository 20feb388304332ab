"""Other projects' kernels, which are optional."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from .._unsupported import Unsupported


def accelerated_scan(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Its complex scan, which takes contiguous [B, C, T] tensors."""
    try:
        module = importlib.import_module("accelerated_scan.complex")
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install accelerated-scan") from error
    if device.type != "cuda":
        raise Unsupported("accelerated-scan needs a CUDA device")
    scan: Callable[[Tensor, Tensor], Tensor] = module.scan
    return scan
