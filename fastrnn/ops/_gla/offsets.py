"""From the caller's `cu_seqlens` in CPU memory to a checked copy that the kernels and backward can read at leisure."""

import torch
from torch import Tensor

from .._rnn.packing import upload
from .._runtime import driver, nvrtc
from .._runtime.snapshot import host_operation
from .arguments import check_offset_values


def _copy(cu_seqlens: Tensor, T: int, device: torch.device) -> Tensor:
    own = cu_seqlens.clone(memory_format=torch.contiguous_format)
    check_offset_values(own, T)
    if device.type == "cpu":
        return own
    with torch.cuda.device(device):
        reason = nvrtc.obstacle(driver.architecture(device))
        if reason is None:
            return upload(own.view(torch.int32).tolist(), device).view(own.dtype)
        if torch.cuda.is_current_stream_capturing():  # Each replay would read `own`, long after it is freed.
            raise RuntimeError(f"a CUDA graph needs cu_seqlens on the GPU, since {reason}")
    # A clone is not pinned, so the driver has read it when this returns.
    return own.to(device, non_blocking=True)


copy_offsets = host_operation("gla_offsets", _copy, lambda x, T, device: x.new_empty(x.shape, device=device))
