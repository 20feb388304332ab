"""A runner, and a runner built for one case."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._unsupported import Unsupported
from ..factory import lstm
from ..factory._bundle import Creator, ModelDef, tensors_in
from ..factory._case import Case
from ..factory._family import Family, Layout, Reference
from . import _backends
from ._contexts import DummyContext, tf32_switches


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
    # Honest forms of this runner's algorithm that lose more than the reference does. None takes the family's.
    yardsticks: tuple[Reference, ...] | None = None
    # Further ones, from what `backend` says. It is then asked before the first call, and must not run the bundle.
    yardsticks_for: Callable[[str], tuple[Reference, ...]] | None = None
    # False holds a runner to fp32 accuracy even in a tf32 case.
    uses_tf32: bool = True
    # Why it cannot be verified, if so.
    unverifiable: str | None = None
    # The user's file that it was loaded from.
    source: Path | None = None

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
        with self.context():
            self.bundle = _create(runner, case.keywords() | overrides)
        self.tensors = list({id(x): x for x in tensors_in([self.bundle.inputs, list(self.bundle.params)])}.values())
        self.leaves = [x.requires_grad_() for x in self.tensors if is_floating(x)]

    @contextmanager
    def context(self) -> Iterator[None]:
        """Goes around every call."""
        without_tf32 = self.case.tf32 and not self.runner.uses_tf32
        with tf32_switches(False) if without_tf32 else DummyContext(), self.runner.context():
            yield

    @property
    def has_backward(self) -> bool:
        return self.bundle.backward is not None

    def yardsticks(self) -> tuple[Reference, ...]:
        runner = self.runner
        declared = runner.family.yardsticks if runner.yardsticks is None else runner.yardsticks
        if runner.yardsticks_for is None:
            return declared
        with self.context():
            return declared + runner.yardsticks_for(runner.backend(self.bundle, self.case))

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


def _create(runner: RNNRunner, keywords: dict[str, Any]) -> ModelDef:
    """A creator written for fastrnns, or a helper that it passes its keywords to, may know only the classic ones."""
    try:
        return runner.creator(**keywords)
    except TypeError as error:
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        if not refused or refused[1] not in keywords:
            raise
    if refused[1] == "dtype" and keywords["dtype"] != torch.float32:
        raise Unsupported("its creator takes no dtype, so it runs only in fp32")
    option = runner.family.options.get(refused[1])
    if option and keywords[refused[1]] != option.default:
        raise Unsupported(f"its creator does not take the option {refused[1]}")
    return _create(runner, {name: value for name, value in keywords.items() if name != refused[1]})
