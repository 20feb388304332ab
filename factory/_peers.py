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


def flash_linear_attention(name: str, device: torch.device) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """One of its GLA functions, which take [B, T, H, ·] tensors."""
    # Importing it without a GPU warns, so the device is checked first.
    if device.type != "cuda":
        raise Unsupported("flash-linear-attention needs a CUDA device, and: pip install fla-core")
    try:
        module = importlib.import_module("fla.ops.gla")
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install fla-core") from error
    attention: Callable[..., tuple[Tensor, Tensor | None]] = getattr(module, name)
    return attention


def liger_poly_norm(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, float], Tensor]:
    """It takes a bias with no axes. By default its backward would overwrite the incoming gradient."""
    try:
        function = importlib.import_module("liger_kernel.ops.poly_norm").LigerPolyNormFunction
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install liger-kernel") from error
    if device.type != "cuda":
        raise Unsupported("Liger needs a CUDA device")
    return lambda x, weight, bias, eps: function.apply(x, weight, bias, eps, False)
