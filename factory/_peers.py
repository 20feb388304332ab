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
