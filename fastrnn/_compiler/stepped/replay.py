"""Replays a scan's blocks as CUDA graphs, so that the host does the same small work for any number of kernels.

All graphs of a device share one buffer and one memory pool, and take turns. Nothing lives there between calls.
"""

import collections
import contextlib
import functools
import gc
import math
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ...ops._runtime import driver, private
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


class Blocks(Protocol):
    device: torch.device
    without_graphs: str | None

    def block(self, sizes: Sequence[int], buffers: Buffers) -> Sequence[Tensor]: ...


def is_possible(device: torch.device) -> bool:
    """Inside a caller's own capture, the steps are launched, and so become part of that graph."""
    return device.type == "cuda" and not torch.version.hip and not torch.cuda.is_current_stream_capturing()


def run(
    scan: Blocks, sizes: Sequence[int], blocks: list[slice], given: Buffers, sums: Sequence[Shape]
) -> tuple[list[Tensor], list[Tensor]]:
    """Writes the ys, and returns the last carries and the sums."""
    workspace, lengths = _workspace(scan.device), sorted({times.stop - times.start for times in blocks}, reverse=True)
    key = weakref.ref(scan), tuple(sizes), _settings(), threading.get_ident()
    with workspace.turn():
        # The longer goes first, so that the buffer does not grow between the two.
        slots = {
            steps: workspace.slot((*key, steps), functools.partial(_shapes, given, sums, steps)) for steps in lengths
        }
        head = slots[lengths[0]].buffers
        for buffer, x in zip((*head.fixed, *head.carries), (*given.fixed, *given.carries), strict=True):
            buffer.copy_(x)
        for total in head.sums:
            total.zero_()
        for times in blocks:
            slot = slots[times.stop - times.start]
            for buffer, x in zip(slot.buffers.xs, given.xs, strict=True):
                buffer.copy_(x[times])
            slot.launch(scan, sizes, workspace)
            for buffer, y in zip(slot.buffers.ys, given.ys, strict=True):
                y[times].copy_(buffer)
        return [x.clone() for x in head.carries], [x.clone() for x in head.sums]


def _shapes(given: Buffers, sums: Sequence[Shape], steps: int) -> list[list[Shape]]:
    def of(tensors: Sequence[Tensor], *time: int) -> list[Shape]:
        return [((*time, *x.shape[len(time) :]), x.dtype) for x in tensors]

    return [of(given.fixed), of(given.carries), list(sums), of(given.xs, steps), of(given.ys, steps)]


def _settings() -> tuple[object, ...]:
    """The switches that choose among kernels, which a graph would go on using."""
    matmul = torch.backends.cuda.matmul
    return (
        private.fp32_precision("cuda", "matmul"),
        private.fp32_precision("cuda", "conv"),
        matmul.allow_fp16_reduced_precision_reduction,
        matmul.allow_bf16_reduced_precision_reduction,
        matmul.allow_fp16_accumulation,
        torch.backends.cudnn.enabled,
        torch.backends.cudnn.deterministic,
        torch.are_deterministic_algorithms_enabled(),
    )


class _Slot:
    """A block of one length. Its first run is launched, which compiles it and readies this thread's libraries."""

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, self._is_warm = buffers, False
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
            stream = torch.cuda.current_stream(self._device)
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
                buffers = self._carve(shapes())
            self._slots[key] = _Slot(buffers)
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
        with _no_collection(), torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        stream.wait_stream(self._stream)

    def _carve(self, shapes: list[list[Shape]]) -> Buffers:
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
        return Buffers(*([next(pieces).view(dtype).view(shape) for shape, dtype in group] for group in shapes))


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing somebody's old CUDA graph would spoil a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
