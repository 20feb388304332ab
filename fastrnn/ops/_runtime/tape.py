"""Records the operations of a function, and replays them without the Python that chose them.

A chain of views becomes one `as_strided`, and only if something reads it. Each stretch of the tape may become a graph.
"""

import collections
import contextvars
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from . import graphs, private

_MOST_TAPES = 1024
_LARGE = 1 << 20  # Bytes
_SHARE = 8  # Of the inputs' bytes. A larger intermediate is worth another launch.
# These take half the host time of a call through torch.ops.
_BINDINGS = {torch.ops.aten.mm.default: torch.mm, torch.ops.aten.empty.memory_format: torch.empty}
_Result = TypeVar("_Result")
_recording: contextvars.ContextVar["_Tape | None"] = contextvars.ContextVar("recording", default=None)


class Tapes:
    def __init__(self) -> None:
        self._replays: dict[Hashable, Callable[..., list[Tensor]] | None] = {}

    def run(self, key: Hashable, function: Callable[..., list[Tensor]], tensors: Sequence[Tensor]) -> list[Tensor]:
        """The key and the tensors' strides must settle all that the function does, bar what it passes to `opaque`."""
        if private.has_dispatch_modes():
            return function(*tensors)
        key = key, *[x.stride() for x in tensors], *[read() for read in private.KERNEL_SWITCHES]
        if replay := self._replays.get(key):
            return replay(*tensors)
        if key not in self._replays:  # Sizes that come only once are not worth a recording.
            if len(self._replays) >= _MOST_TAPES:
                self._replays = {}
            self._replays[key] = None
            return function(*tensors)
        if tensors[0].is_cuda and private.is_capturing():  # What it does there may be a makeshift.
            return function(*tensors)
        tensors = [x.detach() for x in tensors]  # One may be given twice.
        tape = _Tape(tensors)
        token = _recording.set(tape)
        try:
            with tape:
                results = function(*tensors)
        finally:
            _recording.reset(token)
        self._replays[key] = tape.compiled(results)
        return results


def opaque(function: Callable[..., _Result], *args: Any) -> _Result:
    """A tape calls it anew each time. For what reads addresses or values, or launches kernels by itself."""
    tape = _recording.get()
    return function(*args) if tape is None else unrecorded(tape.call, function, args, {})


def unrecorded(function: Callable[..., _Result], *args: Any) -> _Result:
    if _recording.get() is None:
        return function(*args)
    token = _recording.set(None)
    try:
        with private.disable_dispatch_modes():
            return function(*args)
    finally:
        _recording.reset(token)


def split() -> None:
    """Starts another stretch, so that what a graph cannot do before this does not keep the rest from one."""
    if tape := _recording.get():
        tape.stretches.append([])


def release(x: Tensor) -> None:
    """Takes its memory from a tensor that somebody still holds."""
    split()
    opaque(_release, x)
    split()


def _release(x: Tensor) -> None:
    x.untyped_storage().resize_(0)


class _Line(NamedTuple):
    source: str
    reads: list[str]
    sets: list[str]
    is_release: bool = False


class _Root(NamedTuple):
    name: str
    layout: tuple[object, object, int]


class _Tape(private.TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._roots: Any = WeakIdKeyDictionary()  # Each tensor's, which is itself or what it is a view of
        self.stretches: list[list[_Line]] = [[]]
        self._globals: dict[str, object] = {}
        self._count = 0
        self._bytes: dict[str, int] = {}
        self._inputs = [self._add_root(x) for x in inputs]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.call(operator, args, kwargs or {})

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        names: list[str] = []
        listed = [self._source(x, names) for x in args] + [f"{k}={self._source(x, names)}" for k, x in kwargs.items()]
        result = function(*args, **kwargs)
        if getattr(function, "is_view", False) and _is_plain_view(result, args[0]):
            self._roots[result] = self._roots[args[0]]
            return result
        outputs = list(result) if isinstance(result, tuple | list) else [result]
        targets = [self._add_root(x) if isinstance(x, Tensor) else "_" for x in outputs]
        target = f"[{', '.join(targets)}]" if isinstance(result, tuple | list) else targets[0]
        call = f"{self._global(_BINDINGS.get(function, function))}({', '.join(listed)})"
        self.stretches[-1].append(_Line(f"{target} = {call}", names, targets, function is _release))
        return result

    def compiled(self, results: list[Tensor]) -> Callable[..., list[Tensor]]:
        returned: list[str] = []
        last_line = f"return {self._source(results, returned)}"
        lines: list[_Line] = []
        for stretch in reversed(self._split_further(returned)):
            later = {*returned, *(name for line in lines for name in line.reads)}
            lines[:0] = stretch if stretch[0].is_release else [self._as_one(stretch, later)]
        return self._function(self._inputs, lines, last_line, returned)

    def _split_further(self, returned: list[str]) -> list[list[_Line]]:
        """A stretch has its inputs to its end and its results from its start, so it ends where much could be freed."""
        last = {name: line for stretch in self.stretches for line in stretch for name in line.reads}
        found: list[list[_Line]] = []
        earlier: set[str] = set()
        much = max(_LARGE, sum(self._bytes[name] for name in self._inputs) // _SHARE)
        for stretch in self.stretches:
            ends = True
            for place, line in enumerate(stretch):
                if ends:
                    earlier.update(name for done in (found[-1] if found else ()) for name in done.sets)
                    found.append([])
                found[-1].append(line)
                freed = [name for name in line.reads if last[name] is line and name not in returned]
                to_come = max([self._bytes.get(name, 0) for x in stretch[place + 1 :] for name in x.sets], default=0)
                least = max(much, to_come) if to_come > _LARGE else math.inf  # A smaller one can lie in a result.
                ends = any(
                    self._bytes.get(name, 0) > (_LARGE if name in earlier else least)
                    for name in freed
                    if name not in self._inputs
                )
        return found

    def _as_one(self, stretch: list[_Line], later: set[str]) -> _Line:
        made = [name for line in stretch for name in line.sets]
        reads = list(dict.fromkeys(x for line in stretch for x in line.reads if x[0] == "t" and x not in made))
        sets = [name for name in made if name in later]
        function = self._function(reads, stretch, f"return [{', '.join(sets)}]", sets)
        name = self._global(graphs.Replayed(function, is_warm=True) if reads else function)
        return _Line(f"[{', '.join(sets)}] = {name}({', '.join(reads)})", reads, sets)

    def _function(self, inputs: list[str], lines: list[_Line], last_line: str, returned: list[str]) -> Any:
        uses = collections.Counter([*(name for line in lines for name in line.reads + line.sets), *returned])
        body = []
        for source, reads, sets, _ in lines:
            uses.subtract(names := reads + sets)
            body += [source, *(f"del {name}" for name in dict.fromkeys(names) if name[0] == "t" and not uses[name])]
        exec("\n ".join([f"def replay({', '.join(inputs)}):", *body, last_line]), self._globals)
        return self._globals.pop("replay")

    def _add_root(self, x: Tensor) -> str:
        self._count += 1
        self._bytes[f"t{self._count}"] = x.nbytes
        self._roots[x] = _Root(f"t{self._count}", _layout(x))
        return f"t{self._count}"

    def _global(self, value: object) -> str:
        self._globals[name := f"g{len(self._globals)}"] = value
        return name

    def _source(self, value: Any, names: list[str]) -> str:
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._source(item, names) for item in value)}]"
        if not isinstance(value, Tensor):
            return self._global(value)
        if value not in self._roots:  # What torch.tensor made
            self._roots[value] = _Root(self._global(value), _layout(value))
        (name, layout), (shape, strides, offset) = self._roots[value], _layout(value)
        names.append(name)
        if layout == (shape, strides, offset):
            return name
        start = f", {name}.storage_offset() + {offset - layout[2]}" * (offset != layout[2])
        return f"{name}.as_strided({shape}, {strides}{start})"


def _layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(x.shape), x.stride(), int(x.storage_offset())


def _is_plain_view(result: object, base: Tensor) -> bool:
    if not isinstance(result, Tensor) or result.untyped_storage() is not base.untyped_storage():
        return False
    return (result.dtype, result.is_conj(), result.is_neg()) == (base.dtype, base.is_conj(), base.is_neg())
