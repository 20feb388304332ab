"""Compiles a user's cell."""

from typing import Any, NamedTuple

from torch import nn

from .._unsupported import Unsupported
from .loop import Steps, loop

BACKENDS = "auto", "persistent", "stepped", "pytorch"


class Choice(NamedTuple):
    reason: str

    def label(self) -> str:
        return f"pytorch ({self.reason})"

    def explanation(self) -> str:
        return self.label()


def choose(cell: nn.Module, steps: Steps, state: Any, backend: str) -> Choice:
    if backend not in ("auto", "pytorch"):
        raise Unsupported(f"backend={backend!r} cannot be used")
    return Choice("the plain loop is the only back end")


def run(cell: nn.Module, steps: Steps, state: Any, backend: str) -> tuple[Any, Any]:
    choose(cell, steps, state, backend)
    return loop(cell, steps, state)
