"""Swapping the recurrent layers of an existing model."""

import warnings
from collections.abc import Iterator, Mapping
from types import MethodType
from typing import TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize

from ._recurrent import Recurrent
from ._rnn import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=nn.Module)
_OURS: dict[type, type[nn.Module]] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
_PYTORCHS: dict[type, type[nn.Module]] = {LSTM: nn.LSTM, GRU: nn.GRU, RNN: nn.RNN}
_SCRIPTED = "LSTM", "GRU", "RNN", "LSTMCell", "GRUCell", "RNNCell"


def convert(model: _Model) -> _Model:
    """Turns each torch.nn.LSTM, GRU and RNN in `model`, or `model` itself, into ours, in place. Returns `model`.

    Only a layer's class changes, so its parameters, mode and hooks stay, as does every reference to it. One warning
    names what stays slow: cells, scripted layers, and subclasses, which would lose their own methods.
    """
    _swap_classes(model, _OURS)
    _warn("converted", {name: why_slow(module) for name, module in outside_cells(model)})
    return model


def revert(model: _Model) -> _Model:
    """Undoes `convert`, in place, for tools that need torch.nn's exact classes. Returns `model`.

    Subclasses of our layers are left alone, with a warning.
    """
    _swap_classes(model, _PYTORCHS)
    left = {name: _as_subclass(module, _PYTORCHS, "fastrnn", "torch") for name, module in model.named_modules()}
    _warn("reverted", left)
    return model


def outside_cells(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The named modules, less those that a Recurrent runs."""
    inside = {id(part) for layer in model.modules() if isinstance(layer, Recurrent) for part in layer.cell.modules()}
    return ((name, module) for name, module in model.named_modules() if id(module) not in inside)


def why_slow(module: nn.Module) -> str | None:
    """For a recurrent module that runs PyTorch's code, the cause and the remedy."""
    if isinstance(module, tuple(_PYTORCHS)):
        return None
    if parametrize.type_before_parametrizations(module) in _OURS:
        return "it is torch.nn's own layer. Call fastrnn.nn.convert"
    if isinstance(module, nn.RNNCellBase):
        return "a cell takes one step for each call. Replace the loop around it with fastrnn.nn.Recurrent(cell)"
    if isinstance(module, torch.jit.ScriptModule) and getattr(module, "original_name", None) in _SCRIPTED:
        return "TorchScript cannot run fastrnn's kernels. Use the model as it was before scripting or tracing"
    return _as_subclass(module, _OURS, "torch", "fastrnn")


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _swap_classes(model: nn.Module, replacements: Mapping[type, type[nn.Module]]) -> None:
    check_model(model)
    for module in model.modules():
        old = parametrize.type_before_parametrizations(module)
        if (new := replacements.get(old)) is None:
            continue
        if parametrize.is_parametrized(module):
            # Parametrisations are properties of a generated subclass. Deep copies share it, so it must not be edited.
            new = type(type(module).__name__, (new,), dict(vars(type(module))))
        # Offloading libraries wrap `forward`, and keep the old one on the instance.
        forward = MethodType(type(module).forward, module)
        kept = [name for name, x in vars(module).items() if type(x) is MethodType and x == forward]
        module.__class__ = new
        vars(module).update(dict.fromkeys(kept, MethodType(new.forward, module)))


def _as_subclass(module: nn.Module, bases: Mapping[type, type], package: str, other: str) -> str | None:
    if base := next((kind.__name__ for kind in bases if isinstance(module, kind)), None):
        return f"{type(module).__name__} is a subclass of {package}.nn.{base}. Base it on {other}.nn.{base} instead"
    return None


def _warn(verb: str, reasons: Mapping[str, str | None]) -> None:
    lines = []
    for reason in filter(None, dict.fromkeys(reasons.values())):
        names = [name or "the model" for name in reasons if reasons[name] == reason]
        lines.append(f"{', '.join(names)} {'are' if names[1:] else 'is'} not {verb}: {reason}.")
    if lines:
        warnings.warn("\n".join(lines), stacklevel=3)
