"""Whether fp32 products may lose digits. The answer is the one that PyTorch's own operator would get."""

import os
from typing import Literal

import torch

from . import private


def tf32_is_overridden() -> bool:
    """cuBLAS and cuDNN obey this variable whatever PyTorch asks of them. NVIDIA defines no value but 0."""
    return os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"


def allows_tf32(operator: Literal["matmul", "rnn"]) -> bool:
    """PyTorch folds its older switches, the parent ones and its own variable into this one."""
    return private.fp32_precision("cuda", operator) == "tf32" and not tf32_is_overridden()


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0) and not tf32_is_overridden()


def why_no_tf32() -> str:
    """Completes a sentence that starts with "tf32"."""
    if tf32_is_overridden():
        return "is switched off by NVIDIA_TF32_OVERRIDE=0"
    return "needs an NVIDIA Ampere GPU or newer"
