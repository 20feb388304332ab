"""Where Triton cannot build its kernels, everything takes its PyTorch path, warns once, and says why."""

import os
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from fastrnn._compiler.runner import can_fuse
from fastrnn.ops._runtime import backend, private

from ...helpers import ROOT

triton = pytest.importorskip("triton")
GPUS = torch.device("cuda:0"), torch.device("cuda:1")


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """A Hopper card, a compiler that is only a name, and a driver that starts."""
    gpu = SimpleNamespace(major=9, minor=0)
    caches = backend._find_obstacle, backend._warn_once, backend.can_launch_triton, backend._gpu_path
    (tmp_path / "gcc").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=None))
    for cache in caches:
        cache.cache_clear()
    yield gpu
    for cache in caches:
        cache.cache_clear()


def assert_falls_back(reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        for device in 2 * GPUS:
            assert backend.choose_backend(device, torch.float16) == (False, f"pytorch ({reason})")
            assert not backend.can_launch_triton(device) and not can_fuse(device)
            path = backend.path("fastrnn.ops._scan", SimpleNamespace(is_cuda=True, device=device), torch.float32)
            assert path.__name__.endswith("vectorised")
    assert len(caught) == 1


def test_with_all_in_place_the_kernels_run_and_the_machine_is_examined_once(gpu, monkeypatch):
    with warnings.catch_warnings(action="error"):
        assert backend.choose_backend(GPUS[0], torch.float32) == (True, "triton")
    monkeypatch.setenv("PATH", "")
    assert backend.can_launch_triton(GPUS[0])


@pytest.mark.parametrize("variable", ["PATH", "CC"])
def test_no_c_compiler(gpu, monkeypatch, tmp_path, variable):
    monkeypatch.setenv(variable, str(tmp_path / "missing"))
    assert_falls_back("Triton finds no C compiler")


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (subprocess.CalledProcessError(1, "gcc"), "Triton's C compiler fails"),
        (AssertionError("no libcuda.so"), "Triton cannot start"),
    ],
)
def test_a_driver_that_cannot_be_built(gpu, monkeypatch, error, reason):
    class Failing:
        @property
        def utils(self):
            raise error

    monkeypatch.setattr(triton.runtime.driver, "_active", Failing())
    assert_falls_back(reason)


def test_a_gpu_that_triton_cannot_build_for(gpu):
    assert not any(map(private.assembler_refuses, (80, 86, 89, 90, 100, 120)))
    gpu.major = 99
    assert_falls_back(f"Triton {triton.__version__} cannot build for sm_990")


@pytest.mark.filterwarnings("ignore:Triton")
def test_the_compiler_traces_the_choice_for_each_gpu(gpu, monkeypatch):
    other = SimpleNamespace(major=99, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: other if device.index else gpu)

    def function(x):
        return x + 1, [backend.choose_backend(device, x.dtype).kernels for device in GPUS]

    assert torch.compile(function, fullgraph=True, backend="eager")(torch.ones(1))[1] == [True, False]


EVERYTHING = """
import copy, warnings, torch
from fastrnn import nn, ops

def run(x):
    functions = [
        lambda x: ops.linear_scan(x.sigmoid(), x),
        lambda x: ops.gla(x[None], x[None], x[None], -x[None].sigmoid())[0],
        lambda x: ops.delta_rule(x[None], x[None].cos(), x[None], normalize_qk=True)[0],
        ops.relative_shift,
        *[copy.deepcopy(layer).to(x) for layer in layers],
    ]
    ys = [y[0] if isinstance(y := function(x), tuple) else y for function in functions]
    return [[y.float().cpu(), torch.autograd.grad(y.sin().sum(), x)[0].float().cpu()] for y in ys]

x = torch.randn(5, 2, 16)
layers = nn.Hgru1d(16), nn.PolyNorm(), nn.Recurrent(torch.nn.GRUCell(16, 16), backend="stepped")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    got = run(x.cuda().requires_grad_())
assert sum("no C compiler" in str(warning.message) for warning in caught) == 1
torch.testing.assert_close(got, run(x.double().requires_grad_()), rtol=1e-2, atol=1e-2)
for layer in layers:
    assert "no C compiler" in layer.cuda().backend(x.cuda())
"""


@pytest.mark.gpu
def test_every_operation_runs_without_a_c_compiler(tmp_path):
    bare = {name: value for name, value in os.environ.items() if name != "CC"}
    bare |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", EVERYTHING], cwd=ROOT, env=bare, check=True, timeout=600)
