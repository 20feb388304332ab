"""The chunked kernels compile, and fit in shared memory, with no GPU. This needs a process without the interpreter."""

import json
import subprocess
import sys

import pytest
import torch

from fastrnn.ops import gla

from ..helpers import ROOT

pytest.importorskip("triton")
KERNELS = ["carry", "carry", "chunk_gradients", "fill_masks", "gradients_by_head", "prepare", "prepare_by_head"]


@pytest.mark.parametrize(
    ("capability", "kibibytes", "K", "V", "dtype"),
    [
        (80, 99, 256, 256, "float16"),  # sm_86 and sm_89 have the least shared memory.
        (90, 227, 256, 256, "bfloat16"),
        (90, 227, 128, 128, "float16"),
    ],
)
def test_fifty_lengths_compile_each_kernel_once_and_fit(capability, kibibytes, K, V, dtype):
    command = [sys.executable, "-m", __name__, *map(str, (capability, K, V, dtype))]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)
    assert sorted(name for name, _ in compiled) == KERNELS
    assert max(shared for _, shared in compiled) <= kibibytes * 1024


if __name__ == "__main__":
    from ..ahead_of_time import compiling_for, refills_too_early

    capability, K, V = map(int, sys.argv[1:4])
    with compiling_for(capability) as compiled:
        for T in range(1, 5000, 101):
            q, v = (torch.empty(1, T, 1, n, dtype=getattr(torch, sys.argv[4]), requires_grad=True) for n in (K, V))
            for gk in q, q[..., 0]:
                gla(q, q, v, gk, mode="chunk")[0].backward(torch.empty_like(v))
    assert not [kernel.name for kernel in compiled.values() if refills_too_early(kernel)]
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compiled.values()]))
