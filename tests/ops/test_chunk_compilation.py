"""The chunked kernels compile, and fit in shared memory, with no GPU. This needs a process without the interpreter."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch

from fastrnn.ops import delta_rule, gla

from ..helpers import ROOT

pytest.importorskip("triton")
KERNELS = {
    "gla": "carry carry chunk_gradients fill_masks gradients_by_head prepare prepare_by_head",
    "delta_rule": "carry carry fill_masks gradients_by_channel gradients_by_head join_segments prepare prepare",
}
slow = partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "capability", "kibibytes", "K", "V", "dtype"),
    [
        ("gla", 80, 99, 256, 256, "float16"),  # sm_86 and sm_89 have the least shared memory.
        slow("gla", 90, 227, 256, 256, "bfloat16"),
        ("gla", 90, 227, 128, 128, "float16"),
        ("gla", 90, 227, 16, 32, "bfloat16"),
        ("delta_rule", 90, 227, 128, 128, "bfloat16"),
        slow("delta_rule", 80, 99, 256, 256, "float16"),
        slow("delta_rule", 86, 99, 64, 256, "bfloat16"),
        slow("delta_rule", 90, 227, 256, 256, "float16"),
        slow("delta_rule", 90, 227, 64, 20, "bfloat16"),
        slow("delta_rule", 90, 227, 128, 128, "float32"),
        slow("delta_rule", 100, 227, 128, 128, "bfloat16"),
        slow("delta_rule", 120, 99, 128, 128, "bfloat16"),
    ],
)
def test_fifty_lengths_compile_each_kernel_once_and_fit(name, capability, kibibytes, K, V, dtype):
    command = [sys.executable, "-m", __name__, *map(str, (capability, K, V, dtype, name))]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    compiled = json.loads(result.stdout)
    mild = ["gradients_by_channel"] * (name == "delta_rule" and dtype != "float32")
    assert sorted(name for name, _ in compiled) == sorted(KERNELS[name].split() + mild)
    assert max(shared for _, shared in compiled) <= kibibytes * 1024


if __name__ == "__main__":
    from ..ahead_of_time import compiling_for, has_narrow_operands, refills_too_early

    (capability, K, V), attention = map(int, sys.argv[1:4]), {"gla": gla, "delta_rule": delta_rule}[sys.argv[5]]
    with compiling_for(capability) as compiled:
        for T in range(1, 5000, 101):
            q, v = (torch.empty(1, T, 1, n, dtype=getattr(torch, sys.argv[4]), requires_grad=True) for n in (K, V))
            for gates in q, q[..., 0]:
                attention(q, q, v, gates, mode="chunk")[0].backward(torch.empty_like(v))
    assert not [kernel.name for kernel in compiled.values() if refills_too_early(kernel) or has_narrow_operands(kernel)]
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compiled.values()]))
