"""Every use of a private name of torch or Triton, so that a new release of either breaks one file at most."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C

disable_dispatch_modes = _disable_current_modes
# (backend, operator) to what torch.backends gives as its fp32_precision, in a tenth of the time.
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter


class EagerDispatchMode(TorchDispatchMode):
    """For watching code that is not compiled. Keeping the compiler out would import it, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def import_compiler() -> None:
    importlib.import_module("torch._dynamo")


def mutates(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def end_allocating_to(pool: Any) -> None:
    """After a graph capture that failed. Raises RuntimeError if the allocator has already stopped."""
    _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


@contextmanager
def filling_new_memory() -> Iterator[None]:
    """With NaN, as PyTorch does in its deterministic mode. The public switch would import Inductor."""
    mode, warn_only = _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()
    fills = _C._get_deterministic_fill_uninitialized_memory()
    _C._set_deterministic_algorithms(True, warn_only=True)
    _C._set_deterministic_fill_uninitialized_memory(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="(?is).*deterministic")
            yield
    finally:
        _C._set_deterministic_algorithms(mode, warn_only=warn_only)
        _C._set_deterministic_fill_uninitialized_memory(fills)


def set_script_switch(name: str, value: object) -> object:
    """Sets one of TorchScript's switches, and returns its old value."""
    getter, setter = _SCRIPT_SWITCHES[name]
    put: Callable[[object], object] = getattr(_C, setter)
    if getter is None:
        return put(value)
    before = getattr(_C, getter)()
    put(value)
    return before


# Without a getter, the setter returns the old value.
_SCRIPT_SWITCHES = {
    "te_fuser": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "fuse_on_gpu": ("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
    "profiling_executor": (None, "_jit_set_profiling_executor"),
    "profiling_mode": (None, "_jit_set_profiling_mode"),
    **{
        name: (f"_jit_get_te_cuda_pointwise_{name}", f"_jit_set_te_cuda_pointwise_{name}")
        for name in ("loop_levels", "block_count", "block_size")
    },
}
