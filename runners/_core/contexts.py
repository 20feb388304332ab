"""Contexts that set PyTorch's global switches and put them back."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ...factory._case import Case
from ...ops._runtime.private import set_script_switch

DummyContext = nullcontext

_BACKENDS: Any = torch.backends
_PRECISIONS = _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul, _BACKENDS.cudnn.rnn, _BACKENDS.cudnn.conv


class DisableCuDNN(AbstractContextManager[None]):
    def __enter__(self) -> None:
        self._was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = False

    def __exit__(self, *exception: object) -> None:
        torch.backends.cudnn.enabled = self._was_enabled


@contextmanager
def tf32_switches(enabled: bool) -> Iterator[None]:
    """Sets cuBLAS and cuDNN alike. PyTorch's defaults differ, which would favour cuDNN."""
    before, on_gpu = tf32_state(), "tf32" if enabled else "ieee"
    set_tf32_state([on_gpu, "ieee", on_gpu, on_gpu])
    try:
        yield
    finally:
        set_tf32_state(before)


def tf32_state() -> list[str]:
    return [switch.fp32_precision for switch in _PRECISIONS]


def set_tf32_state(values: Sequence[str]) -> None:
    # PyTorch raises on reading its older switches if they disagree with fp32_precision, so set both kinds.
    cublas, onednn, rnn, _ = values
    torch.set_float32_matmul_precision("medium" if onednn == "bf16" else "high" if cublas == "tf32" else "highest")
    _BACKENDS.cudnn.allow_tf32 = rnn == "tf32"
    for switch, value in zip(_PRECISIONS, values, strict=True):
        switch.fp32_precision = value


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def on_device(case: Case) -> AbstractContextManager[object]:
    """Streams, events and graphs belong to the current device."""
    return torch.cuda.device(case.device) if case.device.type == "cuda" else nullcontext()


@dataclass(frozen=True)
class ScriptSettings:
    """TorchScript's switches. "default" and None leave one alone."""

    fuser: str = "default"
    executor: str = "default"
    loop_levels: int | None = None
    block_count: int | None = None
    block_size: int | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        switches = {name: getattr(self, name) for name in ("loop_levels", "block_count", "block_size")}
        if self.fuser != "default":
            switches |= {"te_fuser": self.fuser == "te", "fuse_on_gpu": self.fuser != "none"}
        # The old fuser is a pass of the legacy executor only.
        executor = "legacy" if self.fuser == "old" and self.executor == "default" else self.executor
        if executor != "default":
            switches |= {"profiling_executor": executor != "legacy", "profiling_mode": executor == "profiling"}
        with ExitStack() as restore:
            for name, value in switches.items():
                if value is not None:
                    restore.callback(set_script_switch, name, set_script_switch(name, value))
            yield
