"""What a user's arguments, results and modules hold, in containers and objects of any kind."""

import dataclasses
import inspect
import re
from collections.abc import Iterable, Mapping
from functools import partial
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from ...factory._family import Tensors

_KEY = re.compile(r"\['([^']*)'\]|\.(\w+)")


def contents(value: object, name: str, enclosing: tuple[int, ...] = ()) -> dict[str, object]:
    """Each under the expression that reaches it. Keys come in sorted order; a module gives its parameters."""
    if id(value) in enclosing:
        return {}
    if isinstance(value, nn.Module):
        return {f"{name}.{key}": x for key, x in value.named_parameters()}
    if isinstance(value, Tensor | ModuleType | type | int | float):
        return {name: value}
    if isinstance(value, Mapping):
        parts = {f"{name}[{key!r}]": value[key] for key in sorted(value, key=str)}
    elif isinstance(value, list | tuple):
        parts = {f"{name}[{place}]": part for place, part in enumerate(value)}
    elif dataclasses.is_dataclass(value):
        parts = {f"{name}.{field.name}": getattr(value, field.name) for field in dataclasses.fields(value)}
    elif hasattr(value, "__dict__") and not callable(value):
        parts = {f"{name}.{key}": part for key, part in sorted(vars(value).items())}
    else:
        return {name: value}
    enclosing = *enclosing, id(value)
    return {path: x for label, part in parts.items() for path, x in contents(part, label, enclosing).items()}


def held_tensors(value: object, name: str) -> Tensors:
    return {path: x for path, x in contents(value, name).items() if isinstance(x, Tensor)}


def _by_plain_name(named: Iterable[tuple[str, Tensor]]) -> Tensors:
    """A module's tensors, without the name of torch.compile's wrapper."""
    return {name.replace("_orig_mod.", ""): x for name, x in named}


def named_outputs(out: object) -> Tensors:
    """Python's numbers are results too."""
    return {
        path: x if isinstance(x, Tensor) else torch.from_numpy(np.array(x + 0))
        for path, x in contents(out, "output").items()
        if isinstance(x, Tensor | int | float)
    }


def misplaced(out: object, expected: tuple[str, ...]) -> dict[str, str]:
    """Complaints about those of the reference's outputs that are None or have another key. Nesting may differ."""
    held, complaints = contents(out, "output"), {}
    for ours, theirs in zip(named_outputs(out), expected, strict=True):
        keys = [["".join(key) for key in _KEY.findall(path)] for path in (ours, theirs)]
        if held.get(theirs, theirs) is None or (all(keys) and keys[0] != keys[1]):
            complaints[theirs] = f"is missing; in its place is {ours}"
    return complaints


def module_of(function: object) -> nn.Module | None:
    if isinstance(function, partial):
        return module_of(function.func)
    module = function.__self__ if inspect.ismethod(function) else function
    return module if isinstance(module, nn.Module) else None


def parameters_of(function: object) -> dict[str, Tensor]:
    module = module_of(function)
    return {} if module is None else _by_plain_name(module.named_parameters())


def buffers_of(module: nn.Module | None) -> Tensors:
    return {} if module is None else _by_plain_name(module.named_buffers())


def state_of(function: object) -> dict[str, Tensor]:
    return buffers_of(module_of(function)) | parameters_of(function)
