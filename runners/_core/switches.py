"""Keeps the global switches that one runner changes from reaching the others."""

import gc
import sys
import tracemalloc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch

from ...ops._runtime.private import PRIVATE_SWITCHES
from .contexts import set_tf32_state, tf32_state

Switches = Mapping[str, Any]
_Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def _attribute(path: str) -> _Accessors:
    owner, _, name = path.rpartition(".")
    return partial(getattr, attrgetter(owner)(torch), name), partial(setattr, attrgetter(owner)(torch), name)


_ATTRIBUTES = [
    *(f"backends.cudnn.{name}" for name in ("enabled", "benchmark", "deterministic")),
    *(f"backends.mkldnn.{name}" for name in ("enabled", "deterministic", "conv.fp32_precision", "rnn.fp32_precision")),
    *(f"backends.cuda.matmul.allow_{name}_reduced_precision_reduction" for name in ("fp16", "bf16")),
    "backends.cuda.matmul.allow_fp16_accumulation",
    "utils.deterministic.fill_uninitialized_memory",
]
_SWITCHES: dict[str, _Accessors] = {
    **{path: _attribute(path) for path in _ATTRIBUTES},
    **{
        name: attrgetter(f"{name}_enabled", f"enable_{name}")(torch.backends.cuda)
        for name in ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
    },
    **{
        f"{device} autocast": (partial(torch.is_autocast_enabled, device), partial(torch.set_autocast_enabled, device))
        for device in ("cpu", "cuda")
    },
    **PRIVATE_SWITCHES,
    "attention fast path": (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    "deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "flush denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),  # It has no getter.
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "garbage collection": (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    "garbage collection threshold": (gc.get_threshold, lambda counts: gc.set_threshold(*counts)),
    "profile function": (sys.getprofile, sys.setprofile),
    "trace function": (sys.gettrace, sys.settrace),
    "tracemalloc": (tracemalloc.is_tracing, lambda on: tracemalloc.start() if on else tracemalloc.stop()),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "tf32": (tf32_state, set_tf32_state),
}
_SET_BY_THE_CASE = ("grad mode", "tf32")


@contextmanager
def isolated(own: Switches | None = None) -> Iterator[dict[str, Any]]:
    """Sets `own`, and puts every switch back afterwards. The dict that it gives then has those changed inside."""
    before, changed, own = _read(), dict[str, Any](), own or {}
    try:
        set_switches(own)
        yield changed
    finally:
        after, entered = _read(), {**before, **own}
        set_switches({name: value for name, value in before.items() if value != after[name]})
        changed |= {name: now for name, now in after.items() if now != entered[name] and name not in _SET_BY_THE_CASE}


def set_switches(values: Switches) -> None:
    for name, value in values.items():
        _SWITCHES[name][1](value)


def _read() -> Switches:
    return {name: get() for name, (get, _) in _SWITCHES.items()}
