"""Argument checks shared by the operations. Each error names the argument and what was expected."""

import torch
from torch import Tensor

REAL = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
COMPLEX = (torch.complex64, torch.complex128)
_STATE_DTYPES = {dtype: torch.promote_types(dtype, torch.float32) for dtype in REAL + COMPLEX}  # Quicker than asking


def check_tensors(dtypes: tuple[torch.dtype, ...], **tensors: object) -> None:
    """All are tensors of one of `dtypes`, on the device of the first."""
    first_name, device = "", None
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
        if tensor.is_nested and tensor.layout == torch.strided:
            raise TypeError(f"{name} is a nested tensor, which has no shape; pad it first")
        if tensor.dtype not in dtypes:
            expected = ", ".join(str(dtype) for dtype in dtypes)
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected one of {expected}")
        if device is None:
            first_name, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on device {tensor.device}; expected {device}, where {first_name} is")


def given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...], meaning: str) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)} ({meaning})")


def check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected one that broadcasts to {list(shape)} ({meaning})"
        )


def state_dtype(dtype: torch.dtype) -> torch.dtype:
    """States, gates and sums are kept in at least 32 bits."""
    return _STATE_DTYPES.get(dtype) or torch.promote_types(dtype, torch.float32)
