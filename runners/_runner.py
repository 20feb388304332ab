"""A runner, and a runner built for one case."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..factory import lstm
from ..factory._bundle import Creator, ModelDef, tensors_in
from ..factory._case import Case
from ..factory._family import Family, Layout, Reference
from . import _backends
from ._contexts import DummyContext


@dataclass(frozen=True)
class RNNRunner:
    """One implementation of a family. It unpacks to (name, creator, context)."""

    name: str
    creator: Creator
    context: Callable[[], AbstractContextManager[Any]] = DummyContext
    _: KW_ONLY
    family: Family = lstm.FAMILY
    backend: Callable[[ModelDef, Case], str] = _backends.observed
    layout: Layout = field(default_factory=Layout)
    # Honest forms of this runner's algorithm that lose more than the family's reference does.
    yardsticks: tuple[Reference, ...] = ()
    # False holds a runner to fp32 accuracy even in a tf32 case.
    uses_tf32: bool = True
    # Why it cannot be verified, if so.
    unverifiable: str | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.creator, self.context))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 3


class Instance:
    """A runner's bundle, with every floating tensor requiring a gradient so that none can skip dx."""

    def __init__(self, runner: RNNRunner, case: Case, **overrides: Any) -> None:
        self.runner, self.case = runner, case
        with runner.context():
            self.bundle = runner.creator(**_accepted(runner.creator, case.keywords() | overrides))
        self.tensors = list({id(x): x for x in tensors_in([self.bundle.inputs, list(self.bundle.params)])}.values())
        self.leaves = [x.requires_grad_() for x in self.tensors if is_floating(x)]

    @property
    def has_backward(self) -> bool:
        return self.bundle.backward is not None

    def forward(self) -> Any:
        return self.bundle.forward(*self.bundle.inputs)

    def backward_arguments(self, out: Any) -> Any:
        return (out,) if self.bundle.backward_setup is None else self.bundle.backward_setup(out)

    def backward(self, arguments: Any) -> None:
        assert self.bundle.backward is not None
        self.bundle.backward(*arguments)

    def clear_gradients(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None

    def synchronize(self) -> None:
        """Waits for the whole device, so that work on a side stream counts."""
        if self.case.device.type == "cuda":
            torch.cuda.synchronize(self.case.device)


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _accepted(creator: Creator, keywords: dict[str, Any]) -> dict[str, Any]:
    """A creator written for fastrnns may know only the classic keywords."""
    parameters = inspect.signature(creator).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return keywords
    return {name: value for name, value in keywords.items() if name in parameters}
