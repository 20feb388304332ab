"""What really ran, for the `backend` column. Each is called on a warmed-up bundle, inside the runner's context."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import profiler_legacy

from ...factory._bundle import ModelDef
from ...factory._case import Case
from ...ops import _delta, _gla, _relative_shift
from ...ops._runtime.backend import choose_backend

RNN_LIBRARIES = {"aten::_cudnn_rnn": "cuDNN", "aten::mkldnn_rnn_layer": "oneDNN", "aten::miopen_rnn": "MIOpen"}


def observed(bundle: ModelDef, case: Case) -> str:
    """For a runner that declares nothing. Empty if it calls no RNN library and offers no `graph_for`."""
    # Under autograd the fused groups are in subgraphs that `graph_for` does not show, so watch what runs.
    # Unlike torch.profiler, this one starts no tracing library, which could slow later launches.
    with warnings.catch_warnings(action="ignore", category=FutureWarning), profiler_legacy.profile() as profile:
        bundle.forward(*bundle.inputs)
    names = {event.name for event in profile.function_events}
    if not hasattr(bundle.forward, "graph_for"):
        return next((label for name, label in RNN_LIBRARIES.items() if name in names), "")
    fused = any(name.startswith(("fused_", "FusionGroup")) for name in names)
    return "TorchScript (fused)" if fused else "TorchScript (not fused)"


def always(label: str) -> Callable[[ModelDef, Case], str]:
    return lambda bundle, case: label


def library(bundle: ModelDef, case: Case) -> str:
    """torch.nn picks a library by device, dtype, sizes and switches, so watch which it calls."""
    return observed(bundle, case) or "ATen"


def relative_shift(bundle: ModelDef, case: Case) -> str:
    return _relative_shift.backend(case.device).label


def scan(bundle: ModelDef, case: Case) -> str:
    return choose_backend(case.device, torch.float32).label


def inductor_and_scan(bundle: ModelDef, case: Case) -> str:
    return f"inductor + {scan(bundle, case)}"


def layer(bundle: ModelDef, case: Case) -> str:
    """The layers of fastrnn.nn tell which path a call takes, without making it."""
    forward: Any = bundle.forward
    return str(forward.backend(*bundle.inputs))


def recurrent(bundle: ModelDef, case: Case) -> str:
    """A layer whose fallback is the very loop that it is judged against, so that a verdict must tell of it."""
    return layer(bundle, case)


def gla(bundle: ModelDef, case: Case, mode: str = "auto") -> str:
    q, k, v, _ = bundle.inputs
    return _gla.backend(q, k, v, mode=mode).label


def delta(bundle: ModelDef, case: Case, mode: str = "auto") -> str:
    q, k, v, *_ = bundle.inputs
    return _delta.backend(q, k, v, mode=mode).label
