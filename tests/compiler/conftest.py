import collections
import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch

from fastrnn._compiler import parts, program, runner
from fastrnn._compiler.passes import products, split
from fastrnn._compiler.stepped import replay


class Workspace(replay._Workspace):
    """On a CPU. Its graphs run their work again, on the buffers that they were captured with."""

    def __init__(self, device):
        self._device, self._lock, self._slots, self._memory = (
            device,
            threading.Lock(),
            collections.OrderedDict(),
            None,
        )
        self._done = SimpleNamespace(synchronize=lambda: None)

    @contextlib.contextmanager
    def turn(self):
        with self._lock:
            yield
            self._memory.fill_(255)  # Nothing may live there between calls.

    def capture(self, work):
        return SimpleNamespace(replay=work)


@pytest.fixture(autouse=True)
def matmul_precision():
    """A test may set it. monkeypatch cannot put this switch back."""
    before = torch.backends.cuda.matmul.fp32_precision
    yield
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.fixture
def planned_for_gpu(monkeypatch):
    """A GPU's rewrites, split and buffers, but neither Inductor nor CUDA."""
    monkeypatch.setattr(program, "can_fuse", lambda device: True)
    monkeypatch.setattr(program, "ROOMY_DEVICES", ())
    monkeypatch.setattr(split, "MERGE_PRODUCTS", [*products.MERGE_PRODUCTS, products.lay_out_weight])
    monkeypatch.setattr(replay, "is_possible", lambda device: True)
    monkeypatch.setattr(replay, "_Workspace", Workspace)
    monkeypatch.setattr(replay, "_workspaces", {})


@pytest.fixture
def fused_on_cpu(planned_for_gpu, monkeypatch):
    """With Inductor too, which writes C++ there."""
    monkeypatch.setattr(runner, "can_fuse", lambda device: True)
    parts._versions.cache_clear()


@pytest.fixture(params=["cpu", "planned_for_gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request):
    """The device, for each way to run a scan."""
    if request.param == "planned_for_gpu":
        request.getfixturevalue(request.param)
    return "cuda" if request.param == "cuda" else "cpu"
