"""Which path each recurrent module of a model takes."""

import copy
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from ..ops._runtime import private
from ._convert import check_model, outside_cells, why_slow
from ._hgru import _Hgru
from ._recurrent import Recurrent
from ._restore import restoring
from ._rnn import _Recurrent

# Methods, and what gives the path for their arguments.
_Entries = dict[str, Callable[..., str]]


def describe(model: nn.Module, /, *inputs: Any, **keywords: Any) -> str:
    """Calls `model(*inputs, **keywords)` once, and returns a table of its recurrent modules and the paths they took.

    The model, the inputs and the random state are left as they were. A compiled model runs eagerly.
    """
    check_model(model)
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        model = copy.deepcopy(model)  # A lazy module's first call cannot be undone.
    stance = private.compiler_stance()
    with restoring(model, inputs, keywords), _with_stance("force_eager"):
        watched = [
            (name or "(model)", module, _watch(module, entries, stance))
            for name, module in outside_cells(model)
            if (entries := _entries(module))
        ]
        for module in model.modules():
            _keep_local(module)
        model(*inputs, **keywords)
    rows = [
        (name, getattr(module, "original_name", type(module).__name__), str(calls), path)
        for name, module, paths in watched
        for path, calls in paths.items() or [("not called", 0)]
    ]
    return _table([("module", "class", "calls", "path"), *rows]) if rows else "The model has no recurrent module."


def _entries(module: nn.Module) -> _Entries:
    """Ours are watched below `forward`, which a subclass may give other arguments."""
    if isinstance(module, _Recurrent | Recurrent):
        return {"_run_any_path": module.backend}
    if isinstance(module, _Hgru):
        choose = module._backend
        return {
            "_backend": lambda *args, **kwargs: choose(*args, **kwargs).label,
            "_with_state": lambda x, *_: _Hgru.backend(module, x, output_final_state=True),
            "inference": _always("one step of decoding"),
            "forward_naive": _always("the reference"),
        }
    return {"forward": _always(reason)} if (reason := why_slow(module)) else {}


def _always(reason: str) -> Callable[..., str]:
    return lambda *args, **kwargs: f"pytorch ({reason})"


def _watch(module: nn.Module, entries: _Entries, stance: str) -> dict[str, Any]:
    """Counts the calls that take each path. A hook would miss a direct call of `forward`."""
    if isinstance(module, torch.jit.ScriptModule):  # Its calls do not pass through Python.
        return {entries["forward"](): "?"}
    paths: Counter[str] = Counter()

    def counting(method: Callable[..., Any], path: Callable[..., str]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _with_stance(stance):  # Recurrent needs the compiler.
                paths[path(*args, **kwargs)] += 1
                return method(*args, **kwargs)

        return call

    vars(module).update({name: counting(getattr(module, name), path) for name, path in entries.items()})
    return paths


def _with_stance(stance: str) -> AbstractContextManager[Any]:
    return torch.compiler.set_stance(stance) if private.compiler_is_loaded() else nullcontext()


def _keep_local(module: nn.Module) -> None:
    """A replica would call the watched original, and other ranks may not be calling."""
    if isinstance(module, nn.DataParallel):
        module.device_ids = module.device_ids[:1]
    elif isinstance(module, nn.parallel.DistributedDataParallel):
        vars(module)["forward"] = module.module


def _table(rows: list[tuple[str, str, str, str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
