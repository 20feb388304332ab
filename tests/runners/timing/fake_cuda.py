"""Enough of torch.cuda to drive the device clock on a CPU. It logs what a GPU would be asked to do."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

L2_BYTES = 4096


class FakeCuda(TorchDispatchMode):
    """As a mode, it also logs each operator that reads at least twice the cache."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log, self.graphs, self.capturing, self.sync_debug_mode = [], [], None, 0
        fakes = {
            "Stream": object,
            "stream": lambda stream: contextlib.nullcontext(),
            "CUDAGraph": self._graph,
            "graph": self._capture,
            "graph_pool_handle": object,
            "Event": self._event,
            "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=L2_BYTES),
            "get_sync_debug_mode": lambda: self.sync_debug_mode,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, fake)

    def launch(self, name):
        (self.log if self.capturing is None else self.capturing.kernels).append(name)

    def wait_for_gpu(self):
        assert self.capturing is None, "a failed capture can leave CUDA unusable"
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(isinstance(x, torch.Tensor) and x.nbytes >= 2 * L2_BYTES for x in args):
            self.launch("dirty L2" if func._schema.is_mutable else "empty L2")
        return func(*args, **(kwargs or {}))

    def _graph(self):
        graph = SimpleNamespace(kernels=[], replay=lambda: self.log.extend(graph.kernels), pool=lambda: graph.memory)
        self.graphs.append(graph)
        return graph

    @contextlib.contextmanager
    def _capture(self, graph, pool=None, stream=None):
        graph.memory, graph.stream, self.capturing = pool or object(), stream, graph
        try:
            yield
        finally:
            self.capturing = None

    def _event(self, enable_timing):
        """Every entry in the log takes a millisecond."""

        def record():
            event.position = len(self.log)
            self.log.append("event")

        event = SimpleNamespace(record=record, elapsed_time=lambda end: float(end.position - event.position - 1))
        return event
