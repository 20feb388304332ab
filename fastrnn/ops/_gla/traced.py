"""What torch.compile must take as given. Importing this loads the compiler, so eager calls never do."""

import torch

from .choice import settings


@torch.compiler.assume_constant_result
def constant_settings(device: torch.device, dtype: torch.dtype) -> tuple[bool, bool]:
    return settings(device, dtype)
