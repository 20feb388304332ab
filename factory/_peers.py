"""Other projects' kernels and models, which are optional."""

import importlib.util
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from .._unsupported import Unsupported


def imported(module: str, package: str) -> ModuleType:
    """`package` is what pip calls it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Unsupported(f"{error}; install it with: pip install {package}") from error


def accelerated_scan(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """Its complex scan, which takes contiguous [B, C, T] tensors."""
    module = imported("accelerated_scan.complex", "accelerated-scan")
    if device.type != "cuda":
        raise Unsupported("accelerated-scan needs a CUDA device")
    scan: Callable[[Tensor, Tensor], Tensor] = module.scan
    return scan


def flash_linear_attention(name: str, device: torch.device) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """One of its GLA functions, which take [B, T, H, ·] tensors."""
    # Importing it without a GPU warns, so the device is checked first.
    if device.type != "cuda":
        missing = "" if importlib.util.find_spec("fla") else ", and: pip install fla-core"
        raise Unsupported(f"flash-linear-attention needs a CUDA device{missing}")
    module = imported("fla.ops.gla", "fla-core")
    attention: Callable[..., tuple[Tensor, Tensor | None]] = getattr(module, name)
    return attention


def liger_poly_norm(device: torch.device) -> Callable[[Tensor, Tensor, Tensor, float], Tensor]:
    """It takes a bias with no axes. By default its backward would overwrite the incoming gradient."""
    function = imported("liger_kernel.ops.poly_norm", "liger-kernel").LigerPolyNormFunction
    if device.type != "cuda":
        raise Unsupported("Liger needs a CUDA device")
    return lambda x, weight, bias, eps: function.apply(x, weight, bias, eps, False)
