"""The layers follow cuDNN's TF32 switch, also in the products that they leave to cuBLAS."""

import torch

from .._runtime.tf32 import allows_tf32

DTYPES = torch.float32, torch.float16, torch.bfloat16
OPERANDS = {"tf32": "tf32 as scaled fp16", "fp32": "fp32 as two fp16 parts"}


def remark(precision: str) -> str:
    """Ends a back end's label."""
    return f"; {OPERANDS[precision]}" if precision in OPERANDS else ""


def current(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "tf32" if allows_tf32("rnn") else "fp32"
    return "fp16" if dtype == torch.float16 else "bf16"
