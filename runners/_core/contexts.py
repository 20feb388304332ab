"""Contexts that set PyTorch's global switches and put them back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ...factory._case import Case


class DummyContext(AbstractContextManager[None]):
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


class DisableCuDNN(AbstractContextManager[None]):
    def __enter__(self) -> None:
        self._was_enabled = torch.backends.cudnn.enabled
        torch.backends.cudnn.enabled = False

    def __exit__(self, *exception: object) -> None:
        torch.backends.cudnn.enabled = self._was_enabled


@contextmanager
def tf32_switches(enabled: bool) -> Iterator[None]:
    """Sets cuBLAS and cuDNN alike. PyTorch's defaults differ, which would favour cuDNN."""
    backends: Any = torch.backends
    switches = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.rnn, backends.cudnn.conv

    def apply(values: Sequence[str]) -> None:
        # PyTorch raises on reading its older switches if they disagree with fp32_precision, so set both kinds.
        cublas, onednn, rnn, _ = values
        torch.set_float32_matmul_precision("medium" if onednn == "bf16" else "high" if cublas == "tf32" else "highest")
        backends.cudnn.allow_tf32 = rnn == "tf32"
        for switch, value in zip(switches, values, strict=True):
            switch.fp32_precision = value

    before = [switch.fp32_precision for switch in switches]
    on_gpu = "tf32" if enabled else "ieee"
    apply([on_gpu, "ieee", on_gpu, on_gpu])
    try:
        yield
    finally:
        apply(before)


@contextmanager
def on_device(case: Case) -> Iterator[None]:
    """Streams, events and graphs belong to the current device."""
    with torch.cuda.device(case.device) if case.device.type == "cuda" else DummyContext():
        yield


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
        C: Any = torch._C
        with ExitStack() as restore:

            def switch(put: Callable[[Any], Any], value: object, get: Callable[[], object] | None = None) -> None:
                """Without `get`, `put` returns the old value."""
                before = get() if get else None
                returned = put(value)
                restore.callback(put, before if get else returned)

            if self.fuser != "default":
                switch(C._jit_set_texpr_fuser_enabled, self.fuser == "te", C._jit_texpr_fuser_enabled)
                switch(C._jit_override_can_fuse_on_gpu, self.fuser != "none", C._jit_can_fuse_on_gpu)
            # The old fuser is a pass of the legacy executor only.
            executor = "legacy" if self.fuser == "old" and self.executor == "default" else self.executor
            if executor != "default":
                switch(C._jit_set_profiling_executor, executor != "legacy")
                switch(C._jit_set_profiling_mode, executor == "profiling")
            for name in "loop_levels", "block_count", "block_size":
                if getattr(self, name) is not None:
                    put, get = (getattr(C, f"_jit_{verb}_te_cuda_pointwise_{name}") for verb in ("set", "get"))
                    switch(put, getattr(self, name), get)
            yield
