"""The two clocks. Each turns a built runner into a function that takes one sample, in milliseconds by phase."""

import gc
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import torch

from ..._compiler.stepped.replay import counting_memory
from ..._unsupported import Unsupported
from ...ops._runtime import private
from .._core.contents import held_tensors
from .._core.errors import gist, is_out_of_memory
from .._core.runner import Instance

Sampler = Callable[[], dict[str, float]]


def clocks(device: torch.device) -> tuple[str, ...]:
    return ("wall", "device") if device.type == "cuda" else ("wall",)


def phases(inference: bool) -> tuple[str, ...]:
    return ("inference",) if inference else ("forward", "backward", "train")


def _by_phase(times: list[float], inference: bool) -> dict[str, float]:
    return dict(zip(phases(inference), [*times, sum(times)] if len(times) == 2 else times, strict=False))


def run_step(
    instance: Instance,
    inference: bool,
    run: Callable[[Callable[[], Any]], Any],
    around_setup: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> None:
    """One step, with the parts that count passed through `run`."""
    instance.clear_gradients()
    with instance.context(), torch.set_grad_enabled(not inference):
        out = run(instance.forward)
        if instance.has_backward and not inference:
            with around_setup():
                arguments = instance.backward_arguments(out)
            run(partial(instance.backward, arguments))
    instance.clear_gradients()


def wall_clock(instance: Instance, inference: bool, after: Callable[[str, Any], None] | None = None) -> Sampler:
    """A synchronised eager call, which is what a training loop feels. `after` is given each phase and its result."""

    def sample() -> dict[str, float]:
        times = []

        def timed(part: Callable[[], Any]) -> Any:
            instance.synchronize()
            start = time.perf_counter()
            result = part()
            instance.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
            if after:
                after(phases(inference)[len(times) - 1], result)
            return result

        run_step(instance, inference, timed)
        return _by_phase(times, inference)

    return sample


def peak_mib(instance: Instance, inference: bool) -> dict[str, float]:
    """The most GPU memory that each phase holds, beyond the inputs and parameters."""
    peaks = []

    def watched(part: Callable[[], Any]) -> Any:
        torch.cuda.reset_peak_memory_stats()
        result = part()
        peaks.append((torch.cuda.max_memory_allocated() - before) / 2**20)
        return result

    before = torch.cuda.memory_allocated()
    with counting_memory():
        run_step(instance, inference, watched)
    return _by_phase(peaks, inference) | ({"train": max(peaks)} if len(peaks) == 2 else {})


class Replay:
    """A runner's graphs, and the buffers that they read and write. Calling it takes a sample."""

    def __init__(self, instance: Instance, inference: bool, flush: torch.Tensor) -> None:
        self._instance, self._inference, self._flush = instance, inference, flush
        self._graphs: list[tuple[torch.cuda.CUDAGraph, torch.cuda.Event, torch.cuda.Event]] = []
        self.outputs: list[torch.Tensor] = []
        self.gradients: list[torch.Tensor | None] = []
        # Backward's. They live outside the graphs' pool, and must outlast the replays.
        self.arguments: Any = ()
        self._saved_by_setup: list[torch.Tensor] = []
        self.pool = torch.cuda.graph_pool_handle()

    def add(self, graph: torch.cuda.CUDAGraph, result: Any, part: Any) -> None:
        """Forward's, then backward's. What is kept is detached: a live autograd graph is tied to its stream."""
        if self._graphs:
            self.arguments = private.tree_map_only(torch.Tensor, torch.detach, part.args[0])
            self.gradients = [leaf.grad for leaf in self._instance.leaves]
        else:
            self.outputs = [y.detach() for y in held_tensors(result, "").values()]
        self._graphs.append((graph, torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))

    def around_setup(self) -> AbstractContextManager[Any]:
        """A loss in `backward_setup` needs real outputs, and backward's graph goes on reading what that loss saved."""

        def keep(x: torch.Tensor) -> torch.Tensor:
            self._saved_by_setup.append(x.detach())
            return x.detach()

        self._graphs[0][0].replay()
        return torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)

    def __call__(self) -> dict[str, float]:
        for graph, start, end in self._graphs:
            self._flush.max()  # A read leaves L2 clean; a write would bill its write-back to the runner.
            start.record()
            graph.replay()
            end.record()
        self._instance.synchronize()
        return _by_phase([start.elapsed_time(end) for _, start, end in self._graphs], self._inference)


class DeviceClock:
    """CUDA graph replays from a cold L2, which judge the kernels alone."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _flush(self) -> torch.Tensor:
        words = torch.cuda.get_device_properties(self._device).L2_cache_size  # of four bytes: four times the cache
        return torch.zeros(words, dtype=torch.int32, device=self._device)

    def __call__(self, instance: Instance, inference: bool) -> Sampler:
        """Raises Unsupported where the runner cannot be captured."""
        replay = Replay(instance, inference, self._flush)
        self._capture(replay, instance, inference)
        replay()  # The first replay uploads the graph.
        return replay

    def _capture(self, replay: Replay, instance: Instance, inference: bool) -> None:
        # cuBLAS keeps a workspace for each stream, which a discarded graph may take with it.
        stream = torch.cuda.Stream()

        def rehearsed(part: Callable[[], Any]) -> Any:
            with _refusing_to_synchronize():
                return part()

        def captured(part: Callable[[], Any]) -> Any:
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool=replay.pool, stream=stream):
                    result = part()
            except Exception:
                _end_failed_capture(replay.pool)
                raise
            replay.add(graph, result, part)
            return result

        gc.collect()  # An older autograd graph would tie the gradients to the stream that it ran on.
        instance.synchronize()
        with torch.cuda.stream(stream):
            run_step(instance, inference, lambda part: part())
            try:
                run_step(instance, inference, rehearsed)
                run_step(instance, inference, captured, replay.around_setup)
            except RuntimeError as error:
                instance.synchronize()  # Raises if the runner broke CUDA, which is more than a failure to capture.
                reason = "it waits for the GPU" if "synchronizing" in str(error) else gist(error)
                reason = "its graphs do not fit in memory" if is_out_of_memory(error) else reason
                raise Unsupported(f"no device clock, as a CUDA graph cannot capture it: {reason}") from error
        instance.synchronize()


def _end_failed_capture(pool: Any) -> None:
    """PyTorch leaves its allocator and its generator capturing, so every later random draw would raise."""
    with suppress(RuntimeError):  # It may have got this far.
        private.end_allocating_to(pool)
    with suppress(RuntimeError):  # The launch after a failed capture may report that failure again.
        torch.zeros(1, device="cuda").add_(1)
    # A capture that succeeds releases the generator.
    with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
        torch.zeros(1, device="cuda")


@contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Finds the usual obstacle to capture beforehand, since a failed capture can leave CUDA unusable."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
