"""Swapping the recurrent layers of an existing model."""

import warnings
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from ._rnn import GRU, LSTM, RNN

_Model = TypeVar("_Model", bound=nn.Module)
_REPLACEMENTS: dict[type, type[nn.Module]] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}


def convert(model: _Model) -> _Model:
    """Turns each torch.nn.LSTM, GRU and RNN in `model`, or `model` itself, into ours, in place. Returns `model`.

    Only a layer's class changes, so its parameters, mode and hooks stay, as does every reference to it. Subclasses are
    left alone, with a warning, since they would lose their own methods.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for name, module in model.named_modules():
        replacement = _REPLACEMENTS.get(parametrize.type_before_parametrizations(module))
        if replacement is None:
            if base := next((kind.__name__ for kind in _REPLACEMENTS if isinstance(module, kind)), None):
                warnings.warn(
                    f"{name or 'the model'} is not converted: {type(module).__name__} is a subclass of "
                    f"torch.nn.{base}. Base it on fastrnn.nn.{base} instead.",
                    stacklevel=2,
                )
            continue
        if parametrize.is_parametrized(module):
            # Parametrisations are properties of a generated subclass. Deep copies share it, so it must not be edited.
            replacement = type(type(module).__name__, (replacement,), dict(vars(type(module))))
        module.__class__ = replacement
    return model
