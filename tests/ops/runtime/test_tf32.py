"""The operations keep fp32's digits whenever torch.nn would."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch

from fastrnn.nn import GRU, LSTM
from fastrnn.ops import _delta, _gla, delta_rule, gla
from fastrnn.runners._core.contexts import tf32_switches

from ...helpers import ROOT, assert_matches
from ...nn.rnn_helpers import H, I, assert_like_torch, call


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def check_layer(kind, device):
    def call_compiled(module, x):
        return call(compiled(module) if module is layer else module, x)

    layer, x = kind(I, H, device=device), torch.randn(4, 2, I, device=device)
    assert_like_torch(layer, x)
    assert_like_torch(layer, x, use=call_compiled)
    assert "fp32 as two fp16 parts" in layer.backend(x)


def check_gla(mode, path, device):
    def attend(*inputs):
        return gla(*inputs, mode=mode)[0]

    q, k, v = (torch.randn(1, 40, 1, width, device=device) for width in (8, 8, 3))
    for function in attend, compiled(attend):
        assert_matches(function, attend, q, k, v, -torch.rand_like(k) / 16)
    assert _gla.backend(q, k, v, mode=mode).label.endswith(f"({path})")


def check_delta(device):
    def attend(*inputs):
        return delta_rule(*inputs, normalize_qk=True, mode="chunk")[0]

    q, k, v = (torch.randn(1, 40, 1, width, device=device) for width in (16, 16, 3))
    assert_matches(compiled(attend), attend, q, k, v)
    assert _delta.backend(q, k, v, "chunk").label.endswith("(chunk, tf32x3)")


CHECKS = {
    "lstm": partial(check_layer, LSTM),
    "gru": partial(check_layer, GRU),
    "gla_auto": partial(check_gla, "auto", "recurrent: exact fp32"),
    "gla_chunk": partial(check_gla, "chunk", "chunk, tf32x3"),
    "delta": check_delta,
}


@pytest.mark.parametrize("name", CHECKS)
def test_nvidias_variable_beats_pytorchs_switches(kernel_device, cuda_kernel_device, monkeypatch, name):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with tf32_switches(True):
        CHECKS[name](kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKS)
def test_a_process_that_starts_with_the_variable(name):
    """There cuBLAS has read it too."""
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}
    command = [sys.executable, "-m", __name__, name]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr


SWITCHING = """
import torch
from torch import backends
from fastrnn.ops._runtime.tf32 import allows_tf32

def show():
    print(allows_tf32("rnn"), allows_tf32("matmul"))

show()
backends.cudnn.allow_tf32 = False
show()
torch.set_float32_matmul_precision("highest")
show()
backends.cuda.matmul.allow_tf32 = True
show()
backends.cuda.matmul.fp32_precision = "none"
backends.fp32_precision = "tf32"
show()
backends.cudnn.fp32_precision = "ieee"
show()
"""


def test_every_way_to_set_pytorchs_switches_counts():
    """In a process of its own, since mixing the older switches with the newer cannot be undone."""
    environment = os.environ | {"TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "1"}
    environment.pop("NVIDIA_TF32_OVERRIDE", None)
    shown = subprocess.check_output([sys.executable, "-c", SWITCHING], cwd=ROOT, env=environment, text=True)
    assert shown.splitlines() == ["True True", "False True", "False False", "False True", "True True", "False False"]


if __name__ == "__main__":
    torch.manual_seed(0)
    with tf32_switches(True):
        CHECKS[sys.argv[1]]("cuda")
