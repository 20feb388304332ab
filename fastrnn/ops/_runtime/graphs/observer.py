"""Sees what a function allocates and for how long, and can make it use memory that was set aside."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import private

_FILLS = {"empty": None, "empty_strided": None, "zeros": 0, "ones": 1}
_COPIES = "clone", "_to_copy"
# With the pointwise operations, the reductions and the views, these neither wait for the GPU nor draw random numbers.
_LAUNCHES = {
    *("mm", "bmm", "addmm", "baddbmm", "mv", "dot", "cat", "stack", "copy", "fill", "zero", "full", "scalar_tensor"),
    *("arange", "cumsum", "cummax", "flip", "index_select", "gather", "constant_pad_nd", "_unsafe_view", "embedding"),
    *("_softmax", "_log_softmax", "native_layer_norm", "select_backward", "slice_backward", "_assert_async"),
    *private.UNTAGGED_POINTWISE,
    *_FILLS,
    *_COPIES,
}
_UNSAFE_TAGS = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Unfit(Exception):
    """Why a function cannot be replayed."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class Allocation(NamedTuple):
    step: int  # The operation that made it
    layout: Layout
    size: int  # In bytes
    beside: frozenset[int]  # The earlier allocations that were still in use
    is_direct: bool  # Whether the operation can write to a given tensor


class Result(NamedTuple):
    source: int  # An allocation, or else ~i for the argument i
    layout: Layout
    offset: int  # From the source's first element


class Record(NamedTuple):
    steps: list[object]  # Each operation, with the layouts of its arguments
    allocations: list[Allocation]
    results: list[Result]
    obstacle: str | None


def layout_of(x: Tensor) -> Layout:
    return Layout(tuple(x.shape), x.stride(), x.dtype)


def observe(function: Callable[..., list[Tensor]], args: Sequence[Any]) -> tuple[list[Tensor], Record]:
    return _Observer(None, {}).run(function, args)


def steer(
    function: Callable[..., list[Tensor]], args: Sequence[Any], record: Record, memory: dict[int, Callable[[], Tensor]]
) -> None:
    """Runs it again, with `memory` for those of its allocations. Raises Unfit unless it does as it did before."""
    if _Observer(record, memory).run(function, args)[1] != record:
        raise Unfit("it used its memory in another way")


class _Observer:
    def __init__(self, earlier: Record | None, memory: dict[int, Callable[[], Tensor]]) -> None:
        self._earlier, self._memory = earlier, memory
        self._steps: list[object] = []
        self._allocations: list[Allocation] = []
        self._storages: list[weakref.ref[Any]] = []
        self._obstacle: str | None = None

    def run(self, function: Callable[..., list[Tensor]], args: Sequence[Any]) -> tuple[list[Tensor], Record]:
        with private.dispatching_to(self):
            results = function(*args)
        described = [found for x in results if (found := self._describe(x, args))]
        if len(described) < len(results):
            self._obstacle = "a result's memory is of unknown origin"
        return results, Record(self._steps, self._allocations, described, self._obstacle)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if private.is_composite(operator):
            with private.dispatching_to(self):
                return private.call_composite(operator, args, kwargs)
        step, first, given = len(self._steps), len(self._allocations), _tensors((args, kwargs))
        self._steps.append(private.tree_map_only(Tensor, layout_of, (operator, args, kwargs)))
        if self._earlier and self._earlier.steps[step : step + 1] != self._steps[step:]:
            raise Unfit(f"it called {operator} out of turn")

        expected = self._earlier.allocations[first] if self._earlier and first in self._memory else None
        is_steered = expected is not None and expected.step == step and expected.is_direct
        result = _into(self._memory[first](), operator, args, kwargs) if is_steered else operator(*args, **kwargs)
        if not _only_launches(operator) or not all(map(is_on_gpu, given + _tensors(result))):
            self._obstacle = f"it calls {operator}"
        known, is_direct = {id(x.untyped_storage()) for x in given}, _can_write(operator, result)

        def noted(x: Tensor) -> Tensor:
            if id(x.untyped_storage()) in known:
                return x
            if len(self._allocations) in self._memory and not is_steered:
                x = self._memory[len(self._allocations)]().copy_(x)
            beside = frozenset(i for i, storage in enumerate(self._storages) if storage() is not None)
            self._allocations.append(Allocation(step, layout_of(x), x.untyped_storage().nbytes(), beside, is_direct))
            self._storages.append(weakref.ref(x.untyped_storage()))
            return x

        if isinstance(result, tuple | list):
            return type(result)([noted(x) if isinstance(x, Tensor) else x for x in result])
        return noted(result) if isinstance(result, Tensor) else result

    def _describe(self, x: Tensor, args: Sequence[Any]) -> Result | None:
        storage, offset = x.untyped_storage(), int(x.storage_offset())
        if type(x) is not Tensor or x.is_neg() or x.is_conj():
            return None
        for i, allocation in enumerate(self._allocations):
            if self._storages[i]() is storage and allocation.layout.dtype == x.dtype:
                return Result(i, layout_of(x), offset)
        for i, arg in enumerate(args):
            if isinstance(arg, Tensor) and arg.untyped_storage() is storage and arg.dtype == x.dtype:
                return Result(~i, layout_of(x), offset - int(arg.storage_offset()))
        return None


def is_on_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in private.tree_leaves(tree) if isinstance(x, Tensor)]


def _name(operator: Any) -> str:
    """The same for zeros, new_zeros and zeros_like, and in place or not."""
    return str(operator.overloadpacket.__name__.removeprefix("new_").removesuffix("_like").removesuffix("_"))


@functools.cache
def _only_launches(operator: Any) -> bool:
    tags = set(operator.tags)
    is_known = operator.is_view or _name(operator) in _LAUNCHES or tags & {torch.Tag.pointwise, torch.Tag.reduction}
    return operator.namespace == "aten" and bool(is_known) and not tags & _UNSAFE_TAGS


def _can_write(operator: Any, result: object) -> bool:
    name = _name(operator)
    return isinstance(result, Tensor) and (name in _FILLS or name in _COPIES or bool(private.with_out(operator)))


def _into(out: Tensor, operator: Any, args: Any, kwargs: Any) -> Tensor:
    if (name := _name(operator)) in _FILLS:
        return out if (value := _FILLS[name]) is None else out.fill_(value)
    if name in _COPIES:
        return out.copy_(args[0])
    overload, keyword = private.with_out(operator)
    overload(*args, **kwargs, **{keyword: out})
    return out
