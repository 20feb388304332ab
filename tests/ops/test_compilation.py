"""Every kernel compiles for Ampere, Hopper and Blackwell, with no GPU. This needs a process without the interpreter."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from fastrnn.nn import BiHgru1d, Hgru1d, HgruReal1d
from fastrnn.ops import _rnn, delta_rule, gla, linear_scan, poly_norm, relative_shift
from fastrnn.ops._hgru.reference import ACTIVATIONS
from fastrnn.ops._rnn import chip, choice
from fastrnn.ops._runtime import cublas, driver
from fastrnn.ops._scan import launch as scan_launch

from ..helpers import ROOT

pytest.importorskip("triton")
SMALLEST_SHARED_MEMORY = 99 * 1024  # sm_86 and sm_89


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def scans():
    for dtype in torch.complex64, torch.float32, torch.bfloat16:
        for T, channels in (2, 1 << 20), (600, 128 // dtype.itemsize), (600, 4099), (5000, 4), (8, 3):
            yield linear_scan(empty(T, channels, dtype=dtype), empty(T, channels, dtype=dtype))
    for share in list(scan_launch._WHOLE)[:-1]:  # For two multiprocessors
        yield linear_scan(empty(2, share // 2), empty(2, share // 2))


def layers():
    for layer, T, B, dtype in [
        (Hgru1d(512), 4, 16, torch.float32),
        (Hgru1d(32), 40, 256, torch.bfloat16),
        (BiHgru1d(24), 3000, 1, torch.float16),
        (HgruReal1d(128), 3000, 1, torch.float32),
        (Hgru1d(2048), 1, 1, torch.float32),
    ]:
        yield layer.to(dtype)(empty(T, B, layer.embed_dim, dtype=dtype))


def activations():
    for act_fun in ACTIVATIONS:
        yield HgruReal1d(16, act_fun)(empty(2, 1, 16))


def attention():
    for K, V, dtype in (128, 128, torch.float32), (60, 256, torch.bfloat16), (3, 2048, torch.float16):
        q, v = empty(1, 4, 2, K, dtype=dtype), empty(1, 4, 2, V, dtype=dtype)
        yield gla(q, q, v, q, mode="recurrent")[0]
    yield gla(q, q, v, q, v, initial_state=empty(2, 2, K, V), cu_seqlens=torch.tensor([0, 1, 4]))[0]


def delta_steps():
    q, v, offsets = empty(1, 4, 1, 60, dtype=torch.bfloat16), empty(1, 4, 2, 9), torch.tensor([0, 1, 4])
    yield delta_rule(q, q, v, empty(1, 4, 2, 60), empty(1, 4, 2), normalize_qk=True, cu_seqlens=offsets)[0]


def norms_and_shifts():
    for W, dtype in (5120, torch.bfloat16), (100003, torch.float16):
        yield poly_norm(empty(2, W, dtype=dtype), empty(3), empty(1, dtype=dtype))
    yield poly_norm(empty(64, 2, 3).permute(2, 1, 0), empty(3), empty(1))
    for R, dtype in (5, torch.float64), (2047, torch.bfloat16):
        yield relative_shift(empty(2, 3, R, dtype=dtype))


def stepwise():
    small_card = chip.Chip(int(sys.argv[2]), 132, SMALLEST_SHARED_MEMORY)
    chip.describe, choice.kind, driver.current_stream = lambda _: small_card, lambda *_: "stepwise", lambda _: 0
    driver.kernel = lambda *_: mock.Mock()
    cublas.Product = lambda *_: mock.Mock()
    for cell, T, B, H, dtype in [
        ("lstm", 1, 32, 1024, torch.float32),
        ("lstm", 1, 64, 1024, torch.float16),
        ("gru", 1, 256, 1024, torch.bfloat16),
        ("lstm", 2, 4096, 512, torch.float32),
        ("gru", 1, 3, 75, torch.bfloat16),
        ("lstm", 1, 1, 640, torch.float32),
        ("lstm", 1, 16, 640, torch.float32),
        ("gru", 1, 16, 2048, torch.float16),
        ("gru", 1, 64, 640, torch.float32),
        ("gru", 2, 600, 75, torch.float16),
    ]:
        gates, inputs = H * (4 if cell == "lstm" else 3), H if H >= 1024 else 30
        weights = [empty(*shape, dtype=dtype) for shape in [(gates, inputs), (gates, H), (gates,), (gates,)]]
        yield _rnn.layer(cell, empty(T, B, inputs, dtype=dtype), None, [weights])[0]


def fifty_lengths():
    for T in range(1, 5000, 100):
        yield linear_scan(empty(T, 16), empty(T, 16))
        yield Hgru1d(16)(empty(T, 1, 16))
        yield gla(*[empty(1, T, 1, 16)] * 4)[0]
        yield poly_norm(empty(T, 16), empty(3), empty(1))
        yield relative_shift(empty(1, T % 7 + 1, T))


def compile_in_a_fresh_process(workload, capability):
    command = [sys.executable, "-m", __name__, workload.__name__, str(capability)]
    environment = os.environ | {"TRITON_DEFAULT_FP_FUSION": "0"}  # As it is to be
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("capability", [80, 90, *[pytest.param(n, marks=pytest.mark.slow) for n in (86, 100, 120)]])
@pytest.mark.parametrize(
    ("workload", "kernels"),
    [
        (scans, {"scan_kernel", "chain_kernel"}),
        (
            layers,
            {"recurrence_forward", "recurrence_backward", "norm_gate_forward", "norm_gate_backward", "scan_kernel"},
        ),
        (
            stepwise,
            {
                "stage_forward",
                "forward_step",
                "stage_transposed",
                "backward_step",
                "stage_factors",
                "cut_weights",
                "join_directions",
            },
        ),
        (attention, {"sweep", "sweep_back"}),
        (delta_steps, {"sweep", "sweep_back", "sweep_keys", "gather_gradients"}),
        (
            norms_and_shifts,
            {"poly_norm_forward", "poly_norm_backward", "poly_norm_totals", "shift_elements", "shift_rows"},
        ),
    ],
    ids=["scan", "hgru", "stepwise", "gla", "delta", "polynorm and relshift"],
)
def test_kernels_compile_and_fit_small_cards(workload, kernels, capability):
    compiled = compile_in_a_fresh_process(workload, capability)
    assert {name for name, _ in compiled} == kernels
    # Asynchronous products take more buffers, and all cards that have them have room.
    limit = 227 * 1024 if workload is stepwise and capability in (90, 100) else SMALLEST_SHARED_MEMORY
    assert max(shared for _, shared in compiled) <= limit


def test_every_activation_compiles():
    assert len(compile_in_a_fresh_process(activations, 90)) == 4 * len(ACTIVATIONS)


def test_new_lengths_do_not_keep_compiling():
    # One for each tiling and role: 6 for the scan, 11 for HGRU, 5 for GLA, 3 for PolyNorm and 8 for the shift.
    assert len(compile_in_a_fresh_process(fifty_lengths, 90)) <= 33


if __name__ == "__main__":
    from ..ahead_of_time import compiling_for, refills_too_early

    with compiling_for(int(sys.argv[2])) as compiled:
        for y in globals()[sys.argv[1]]():
            y.backward(torch.empty_like(y))
    assert all(kernel.metadata.enable_fp_fusion for kernel in compiled.values())
    assert not [kernel.name for kernel in compiled.values() if refills_too_early(kernel)]
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compiled.values()]))
