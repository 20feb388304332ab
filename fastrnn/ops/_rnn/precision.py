"""The layers follow cuDNN's TF32 switch, also in the products that they leave to cuBLAS."""

import torch

DTYPES = torch.float32, torch.float16, torch.bfloat16


def current(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        # What torch.backends.cudnn.rnn.fp32_precision reads, in a tenth of the time.
        return "tf32" if torch._C._get_fp32_precision_getter("cuda", "rnn") == "tf32" else "fp32"
    return "fp16" if dtype == torch.float16 else "bf16"
