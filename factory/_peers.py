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


def liger_poly_norm(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, float], Tensor]:
    """It takes a bias with no axes. By default its backward would overwrite the incoming gradient."""
    try:
        function = importlib.import_module("liger_kernel.ops.poly_norm").LigerPolyNormFunction
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install liger-kernel") from error
    if device.type != "cuda":
        raise Unsupported("Liger needs a CUDA device")
    return lambda x, weight, bias, eps: function.apply(x, weight, bias, eps, False)
