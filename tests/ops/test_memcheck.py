"""The kernels under compute-sanitizer, where that is installed."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from fastrnn.nn import GRU, LSTM
from fastrnn.ops import gla

from ..helpers import ROOT


def recurrent_layers():
    for kind, inputs, hidden, batch, dtype in (
        (LSTM, 8, 60, 300, torch.float16),
        (GRU, 8, 200, 13, torch.float32),
        (LSTM, 8, 500, 50, torch.bfloat16),
        (LSTM, 8, 1000, 9, torch.float16),
        # These two take staged products.
        (GRU, 2001, 250, 101, torch.float16),
        (GRU, 2001, 201, 101, torch.float32),
    ):
        layer = kind(inputs, hidden, bidirectional=True, dtype=dtype).cuda()
        x = torch.randn(4, batch, inputs, dtype=dtype).cuda().requires_grad_()
        packed = pack_padded_sequence(x, torch.randint(1, 5, (batch,)), enforce_sorted=False)
        assert layer.backend(packed).startswith("cuda")
        layer(packed)[0].data.sum().backward()


def chunked_gla():
    gates = -torch.rand(1, 150, 2, 8) / 16
    gates[:, 70:90] *= 500
    q, k, v = (torch.randn(1, 150, 2, width) for width in (8, 8, 3))
    leaves = [x.to("cuda", torch.bfloat16).requires_grad_() for x in (q, k, v, gates)]
    # Offsets on the GPU are not checked, and the last two are wrong.
    for offsets in [0, 0, 65, 150], [0, 140, 3, 150], [-5, 4, 4, 10**6]:
        gla(*leaves, cu_seqlens=torch.tensor(offsets).cuda(), mode="chunk")[0].sum().backward()


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
@pytest.mark.parametrize("work", [recurrent_layers, chunked_gla])
def test_no_access_is_out_of_bounds(work):
    # PyTorch's allocator would hide an overrun inside one of its large blocks.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    sanitizer = ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [*sanitizer, sys.executable, "-m", __name__, work.__name__]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, result.stdout + result.stderr


if __name__ == "__main__":
    globals()[sys.argv[1]]()
    torch.cuda.synchronize()
