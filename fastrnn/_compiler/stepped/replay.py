"""Replays a scan's blocks as CUDA graphs, so that the host does the same small work for any number of kernels.

All graphs of a device share one buffer and one memory pool, and take turns. Nothing lives there between calls.
"""

import collections
import contextlib
import functools
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...ops._runtime import driver, private
from ...ops._runtime.graphs.capture import undisturbed
from ..refusal import gist

MOST_GRAPHS = 256
ALIGNMENT = 512  # As the allocator's, so that libraries choose the same kernels as for any other tensor.
Shape = tuple[Sequence[int], torch.dtype]


class Buffers(NamedTuple):
    fixed: Sequence[Tensor]
    carries: Sequence[Tensor]
    sums: Sequence[Tensor]
    xs: Sequence[Tensor]
    ys: Sequence[Tensor]


class Plan(NamedTuple):
    """What follows from a call's sizes and length."""

    sizes: tuple[int, ...]
    blocks: list[slice]  # In the order in which they run
    lengths: list[int]  # Of the blocks, the longer first, so that the buffer does not grow between the two
    ys: list[Shape]
    sums: list[Shape]
    halved: list[int]  # These carries have second terms, which follow the others and start at zero.


class Blocks(Protocol):
    device: torch.device
    without_graphs: str | None

    def block(self, sizes: Sequence[int], buffers: Buffers) -> Sequence[Tensor]: ...


def is_possible(device: torch.device) -> bool:
    """Inside a caller's own capture, the steps are launched, and so become part of that graph."""
    return device.type == "cuda" and not torch.version.hip and not torch.cuda.is_current_stream_capturing()


def run(
    scan: Blocks,
    plan: Plan,
    fixed: Sequence[Tensor],
    carries: Sequence[Tensor],
    xs: Sequence[Tensor],
    spare: Sequence[Tensor],
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Returns the ys, the last carries and the sums."""
    workspace, ys = _workspace(scan.device), _allocate(plan.ys, scan.device, spare)
    key = weakref.ref(scan), plan.sizes, _settings(), threading.get_ident()
    with workspace.turn():
        slots = {
            steps: workspace.slot((*key, steps), functools.partial(_shapes, plan, fixed, carries, xs, steps))
            for steps in plan.lengths
        }
        head = slots[plan.lengths[0]]
        given = *head.buffers.fixed, *head.buffers.carries[: len(carries)]
        for buffer, x in zip(given, (*fixed, *carries), strict=True):
            buffer.copy_(x)
        if head.zeros is not None:
            head.zeros.zero_()
        for times in plan.blocks:
            slot = slots[times.stop - times.start]
            for buffer, x in zip(slot.buffers.xs, xs, strict=True):
                buffer.copy_(x[times])
            slot.launch(scan, plan.sizes, workspace)
            for buffer, y in zip(slot.buffers.ys, ys, strict=True):
                y[times].copy_(buffer)
        return ys, whole(head.buffers.carries, plan.halved), [x.clone() for x in head.buffers.sums]


def whole(carries: Sequence[Tensor], halved: list[int]) -> list[Tensor]:
    """Contiguous copies of the carries, with their second terms added."""
    count = len(carries) - len(halved)
    rests = dict(zip(halved, carries[count:], strict=True))
    return [
        (x + rests[i]).contiguous() if i in rests else x.clone(memory_format=torch.contiguous_format)
        for i, x in enumerate(carries[:count])
    ]


def _allocate(ys: list[Shape], device: torch.device, spare: Sequence[Tensor]) -> list[Tensor]:
    """A block's xs have been copied before its ys are written, so a y may take the place of an x."""
    unused: dict[Shape, Tensor] = {(x.shape, x.dtype): x for x in spare if x.is_contiguous()}
    return [unused.pop(y).detach() if y in unused else torch.empty(y[0], dtype=y[1], device=device) for y in ys]


def _shapes(
    plan: Plan, fixed: Sequence[Tensor], carries: Sequence[Tensor], xs: Sequence[Tensor], steps: int
) -> list[list[Shape]]:
    """Of the fixed values, the carries, their second terms, the sums, the xs and the ys."""

    def of(tensors: Sequence[Tensor]) -> list[Shape]:
        return [(x.shape, x.dtype) for x in tensors]

    def of_block(shapes: list[Shape]) -> list[Shape]:
        return [((steps, *shape[1:]), dtype) for shape, dtype in shapes]

    rests = [carries[i] for i in plan.halved]
    return [of(fixed), of(carries), of(rests), plan.sums, of_block(of(xs)), of_block(plan.ys)]


def _settings() -> tuple[object, ...]:
    """The switches that choose among kernels, which a graph would go on using."""
    return tuple([read() for read in private.KERNEL_SWITCHES])


class _Slot:
    """A block of one length. Its first run is launched, which compiles it and readies this thread's libraries."""

    def __init__(self, buffers: Buffers, zeros: Tensor | None) -> None:
        """`zeros` are the bytes of the second terms and of the sums, which one launch then clears."""
        self.buffers, self.zeros, self._is_warm = buffers, zeros, False
        self._graph: Any = None

    def launch(self, scan: Blocks, sizes: Sequence[int], workspace: "_Workspace") -> None:
        if self._graph is None and self._is_warm and not scan.without_graphs:
            try:
                self._graph = workspace.capture(lambda: self._block(scan, sizes))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                scan.without_graphs = f"the capture failed: {gist(error)}"
                warnings.warn(
                    f"Recurrent runs this cell without CUDA graphs, since {scan.without_graphs}", stacklevel=1
                )
        if self._graph is None:
            self._block(scan, sizes)
            self._is_warm = True
        else:
            self._graph.replay()

    def _block(self, scan: Blocks, sizes: Sequence[int]) -> None:
        carries, memory = scan.block(sizes, self.buffers), self.buffers.xs[0].untyped_storage().data_ptr()
        carries = [
            x.clone() if x.untyped_storage().data_ptr() == memory else x for x in carries
        ]  # They may swap places.
        for buffer, x in zip(self.buffers.carries, carries, strict=True):
            buffer.copy_(x)


class _Workspace:
    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._slots: collections.OrderedDict[tuple[Any, ...], _Slot] = collections.OrderedDict()
        self._memory: Tensor | None = None
        self._done = torch.cuda.Event()
        self._kept: list[torch.cuda.CUDAGraph] = []
        self._start_pool()

    def _start_pool(self) -> None:
        # Not one of PyTorch's streams, which it hands out in rotation: another thread's work would be captured.
        self._stream = torch.cuda.ExternalStream(driver.new_stream(self._device), self._device)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool ends with its last graph, and cuBLAS keeps this stream's scratch memory there.
        self._kept.append(graph := torch.cuda.CUDAGraph())
        self._record(graph, lambda: torch.zeros(1, device=self._device))

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock:
            stream = torch.cuda.current_stream(self._device.index)
            self._done.wait(stream)
            try:
                yield
            finally:
                self._done.record(stream)

    @contextlib.contextmanager
    def emptied(self) -> Iterator[None]:
        with self._lock:
            kept, (self._slots, self._memory) = (self._slots, self._memory), (collections.OrderedDict(), None)
        try:
            yield
        finally:
            with self._lock:
                self._done.synchronize()
                self._slots, self._memory = kept

    def slot(self, key: tuple[Any, ...], shapes: Callable[[], list[list[Shape]]]) -> _Slot:
        if key not in self._slots:
            for old in [old for old in self._slots if old[0]() is None]:
                del self._slots[old]
            with torch.inference_mode(False):
                slot = self._carve(shapes())
            self._slots[key] = slot
            if len(self._slots) > MOST_GRAPHS:
                self._slots.popitem(last=False)
        self._slots.move_to_end(key)
        return self._slots[key]

    def capture(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        try:
            self._record(graph, work)
        except RuntimeError:
            # PyTorch's allocators may still refer to the graph and the pool, and its generator raises at every draw
            # until a capture succeeds.
            self._kept.append(graph)
            with contextlib.suppress(RuntimeError):
                private.end_allocating_to(self._pool)
            with contextlib.suppress(RuntimeError):  # The next launch may report the failure again.
                torch.zeros(1, device=self._device).add_(1)
            self._start_pool()
            raise
        return graph

    def _record(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        """Unlike torch.cuda.graph, it neither waits for the GPU nor empties the allocator's cache."""
        # A capture starts by resetting the random offset that all graphs read, so that must wait for earlier replays.
        stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(stream)
        with undisturbed(waits=True), torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        stream.wait_stream(self._stream)

    def _carve(self, shapes: list[list[Shape]]) -> _Slot:
        sizes = [math.prod(shape) * dtype.itemsize for group in shapes for shape, dtype in group]
        starts = [0]
        for size in sizes:
            starts.append(starts[-1] + -(-size // ALIGNMENT) * ALIGNMENT)
        if self._memory is None or len(self._memory) < starts[-1] or not self._slots:
            self._slots.clear()
            self._done.synchronize()  # The old buffer may belong to another stream than the one that last used it.
            self._memory = None
            self._memory = torch.empty(starts[-1], dtype=torch.uint8, device=self._device)
        pieces = iter([self._memory[start : start + size] for start, size in zip(starts, sizes, strict=False)])
        fixed, carries, rests, sums, xs, ys = (
            [next(pieces).view(dtype).view(shape) for shape, dtype in group] for group in shapes
        )
        first = len(fixed) + len(carries)
        zeros = self._memory[starts[first] : starts[first + len(rests) + len(sums)]]
        return _Slot(Buffers(fixed, carries + rests, sums, xs, ys), zeros if len(zeros) else None)


_workspaces: dict[torch.device, _Workspace] = {}
_creation = threading.Lock()


def _workspace(device: torch.device) -> _Workspace:
    with _creation:
        if device not in _workspaces:
            _workspaces[device] = _Workspace(device)
        return _workspaces[device]


@contextlib.contextmanager
def counting_memory() -> Iterator[None]:
    """Calls then allocate the buffer and a block's intermediates, which the allocator's peak would otherwise miss."""
    with contextlib.ExitStack() as stack:
        for workspace in list(_workspaces.values()):
            stack.enter_context(workspace.emptied())
        yield
