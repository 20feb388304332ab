"""A runner, and a runner built for one case."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..._unsupported import Unsupported
from ..._values import unknown_name
from ...factory import lstm
from ...factory._bundle import Creator, ModelDef, is_floating, tensors_in
from ...factory._case import DTYPES, Case
from ...factory._family import Family, Layout, Reference, Tensors
from ...factory._regimes import DOMAINS
from . import backends
from .contents import module_of
from .contexts import DummyContext, tf32_switches
from .errors import UserError, defined_at
from .gradients import Backward
from .switches import Switches, isolated


@dataclass(frozen=True)
class RNNRunner:
    """One implementation of a family. It unpacks to (name, creator, context)."""

    name: str
    creator: Creator
    context: Callable[[], AbstractContextManager[Any]] = DummyContext
    _: KW_ONLY
    family: Family = lstm.FAMILY
    backend: Callable[[ModelDef, Case], str] = backends.observed
    layout: Layout = field(default_factory=Layout)
    # Honest forms of this runner's algorithm that lose more than the reference does. None takes the family's.
    yardsticks: tuple[Reference, ...] | None = None
    # Further ones, from what `backend` says after the first call.
    yardsticks_for: Callable[[str, Case], tuple[Reference, ...]] | None = None
    # False holds a runner to fp32 accuracy even in a tf32 case.
    uses_tf32: bool = True
    # "tf32", "fp16" or "bf16", where it computes with fewer digits than its tensors have.
    precision: str | None = None
    # Whether its tf32 products may truncate their operands, as Triton's do.
    truncates: bool = False
    # By an input's position or name, the values that it may take. None infers them, and {} does not.
    domains: Mapping[Any, str | None] | None = field(default=None, hash=False)
    # Why it cannot be verified, if so.
    unverifiable: str | None = None
    # Why it cannot take a regime's values, where its calls could not tell without waiting for the GPU.
    objection: Callable[[Tensors, Case], str | None] = lambda tensors, case: None
    # What a reader of its results must know. It is asked once the runner has been built.
    note: Callable[[Case], str | None] = lambda case: None
    # The user's file that it was loaded from.
    source: Path | None = None
    # What --rnns takes for it, where that is not its name.
    spec: str | None = None
    # What --cell takes for its family, if that made it.
    cell: str | None = None
    # The global switches that its file sets as it is imported.
    switches: Switches = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        if self.precision not in (None, *DTYPES):
            raise ValueError(f"precision is {self.precision!r}; expected one of {', '.join(DTYPES)}")
        if not isinstance(self.domains, Mapping | None):
            raise TypeError(f"domains is a {type(self.domains).__name__}; expected a dict such as {{0: 'gate'}}")
        for key, domain in (self.domains or {}).items():
            if not isinstance(key, int | str):
                raise TypeError(f"domains has the key {key!r}; expected an input's position or name")
            if domain not in (None, *DOMAINS):
                raise ValueError(f"domains: {unknown_name('domain', str(domain), DOMAINS)} (of {', '.join(DOMAINS)})")

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.creator, self.context))

    def __getitem__(self, index: int) -> Any:
        return tuple(self)[index]

    def __len__(self) -> int:
        return 3


class Instance:
    """A runner's bundle, with every floating tensor requiring a gradient so that none can skip dx."""

    def __init__(self, runner: RNNRunner, case: Case, **overrides: Any) -> None:
        self.runner, self.case, self.overrides = runner, case, overrides
        case.reseed()  # A creator that does not seed still draws what the others do.
        self._switches, self.changed_switches = runner.switches, dict(runner.switches)
        with self.context():
            self.bundle = _well_formed(_create(runner, case.keywords() | overrides), runner.creator)
        self._switches = dict(self.changed_switches)  # Its calls may rely on what its creator has set.
        self.tensors = list({id(x): x for x in tensors_in([self.bundle.inputs, list(self.bundle.params)])}.values())
        self.leaves = [x.requires_grad_() for x in self.tensors if is_floating(x)]
        self.differentiate = Backward(self.leaves)
        if not case.training and (module := module_of(self.bundle.forward)) is not None:
            module.eval()
        if case.dtype.itemsize == 2 and self.leaves and all(x.dtype == torch.float32 for x in self.leaves):
            raise Unsupported("its creator ignores dtype, so it runs only in fp32")

    @contextmanager
    def context(self) -> Iterator[None]:
        """Goes around every call, and puts back the global switches that the runner changes."""
        without_tf32 = self.case.tf32 and not self.runner.uses_tf32
        precision = tf32_switches(False) if without_tf32 else DummyContext()
        with precision, isolated(self._switches) as changed, self.runner.context():
            yield
        self.changed_switches |= changed

    @property
    def has_backward(self) -> bool:
        return self.bundle.backward is not None

    def backend(self, inference: bool) -> str:
        """What really runs. TorchScript can tell only once it is warm."""
        with self.context(), torch.set_grad_enabled(not inference):
            return self.runner.backend(self.bundle, self.case)

    def yardsticks(self) -> tuple[Reference, ...]:
        runner = self.runner
        declared = tuple(runner.family.yardsticks if runner.yardsticks is None else runner.yardsticks)
        if runner.yardsticks_for is None:
            return declared
        with self.context():
            return declared + runner.yardsticks_for(runner.backend(self.bundle, self.case), self.case)

    def forward(self) -> Any:
        return self.bundle.forward(*self.bundle.inputs)

    def backward_arguments(self, out: Any) -> Any:
        if self.bundle.backward_setup is not None:
            return self.bundle.backward_setup(out)
        # fastrnns unpacks the outputs, so a backward written for it has an argument for each.
        return out if isinstance(out, tuple | list) and not _takes_one_argument(self.bundle.backward) else (out,)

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


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # A builtin may have no signature.
        pass
    return True


def _well_formed(bundle: Any, creator: Creator) -> ModelDef:
    """Any tuple of the five will do, such as fastrnns' own ModelDef."""

    def refuse(what: str) -> NoReturn:
        raise UserError(f"the creator{defined_at(creator)} returned {what}")

    if not isinstance(bundle, tuple) or len(bundle) != len(ModelDef._fields):
        found = f"a tuple of {len(bundle)}" if isinstance(bundle, tuple) else type(bundle).__name__
        refuse(f"{'None' if bundle is None else found}, not a ModelDef({', '.join(ModelDef._fields)})")
    inputs, params, *functions = bundle
    if not isinstance(inputs, list | tuple):
        refuse(f"inputs that are a {type(inputs).__name__}, not a list of forward's arguments")
    if isinstance(params, Tensor) or not isinstance(params, Iterable):
        refuse(f"params that are a {type(params).__name__}, not a list of tensors")
    params = list(params)
    if others := [type(x).__name__ for x in params if not isinstance(x, Tensor | list | tuple)]:
        refuse(f"params that hold a {others[0]}, not only tensors")
    for name, function in zip(ModelDef._fields[2:], functions, strict=True):
        if not callable(function) and (function is not None or name == "forward"):
            refuse(f"a {name} that is a {type(function).__name__}, not a function")
    if not all(x.is_leaf for x in tensors_in([inputs, params])):
        refuse("inputs or params that autograd computed from other tensors, and so get no .grad; detach them")
    return ModelDef(inputs, params, *functions)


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
