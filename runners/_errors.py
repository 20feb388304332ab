"""Reading what a runner raised."""

import torch


def is_out_of_memory(error: Exception) -> bool:
    # TorchScript and the CPU allocator raise plain RuntimeErrors.
    signs = ("CUDA out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def gist(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    return lines[-1] if "TorchScript interpreter" in lines[0] else lines[0]
