"""PyTorch's two TF32 switches. The layers follow cuDNN's, also in the products that they leave to cuBLAS."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

DTYPES = torch.float32, torch.float16, torch.bfloat16
_backends: Any = torch.backends
_switching = threading.Lock()


def current(dtype: torch.dtype) -> str:
    if dtype == torch.float32:
        return "tf32" if _backends.cudnn.rnn.fp32_precision == "tf32" else "fp32"
    return "fp16" if dtype == torch.float16 else "bf16"


def products_in(precision: str) -> contextlib.AbstractContextManager[None]:
    return _cublas_in(precision) if precision in ("tf32", "fp32") else contextlib.nullcontext()


@contextlib.contextmanager
def _cublas_in(precision: str) -> Iterator[None]:
    """PyTorch has no such setting for one call, so the global one is changed while the products are queued."""
    switch = _backends.cuda.matmul
    with _switching:
        before = switch.fp32_precision
        if (before == "tf32") == (precision == "tf32"):
            yield
            return
        switch.fp32_precision = "tf32" if precision == "tf32" else "ieee"
        try:
            yield
        finally:
            switch.fp32_precision = before
