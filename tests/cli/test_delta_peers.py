"""How fla and cuDNN are called, with stand-ins that have their signatures and refusals."""

import sys
from types import SimpleNamespace

import pytest
import torch

from fastrnn import bench, test
from fastrnn.factory import delta
from fastrnn.ops import delta_rule

from .conftest import BRIEFLY

BF16 = "--dtype", "bf16", "--hiddenSize", "64"
AS_REQUESTED = "--regime", "default"


class NotSupported(Exception):
    pass


def checking_in_backward(o, check):
    if o.requires_grad:
        o.register_hook(lambda grad: check())
    return o, None


@pytest.fixture
def peers(monkeypatch):
    """On a Hopper GPU, under Triton 3.6."""
    switches = SimpleNamespace(IS_NVIDIA_HOPPER=True, TRITON_ABOVE_3_4_0=True, TRITON_ABOVE_3_7_1=False)

    def check_triton():
        if switches.IS_NVIDIA_HOPPER and not switches.TRITON_ABOVE_3_7_1:
            raise RuntimeError("Please upgrade Triton")

    def fla_by_head(q, k, v, g, beta):
        assert g.ndim == 3
        return checking_in_backward(delta_rule(q, k, v, g, beta)[0], check_triton)

    def fla_by_channel(q, k, v, g, beta):
        assert g.ndim == 4
        return delta_rule(q, k, v, g, beta)

    def fla_without_gates(q, k, v, beta):
        if q.dtype == torch.float32:
            raise AssertionError("does not support float32")
        return delta_rule(q, k, v, None, beta)

    def cudnn(gate_axes):
        def function(q, k, v, g, beta, cu_seqlens):
            def check_heads():
                if q.shape[1] != v.shape[1]:
                    raise NotSupported("needs equal head counts")

            assert (g.ndim, g.dtype, beta.dtype, cu_seqlens.dtype) == (gate_axes, *[torch.float32] * 2, torch.int32)
            if q.shape[-1] != 16:
                raise NotSupported("head dims must be 16")
            o = delta_rule(*(x[None] for x in (q, k, v, g, beta)), cu_seqlens=cu_seqlens)[0][0]
            return checking_in_backward(o, check_heads)

        return function

    modules = {
        "fla.ops.gated_delta_rule": SimpleNamespace(chunk_gated_delta_rule=fla_by_head),
        "fla.ops.kda": SimpleNamespace(chunk_kda=fla_by_channel),
        "fla.ops.delta_rule": SimpleNamespace(chunk_delta_rule=fla_without_gates),
        "cudnn.linear_attention.ops": SimpleNamespace(gated_delta_net=cudnn(2), kimi_delta_attention=cudnn(3)),
    }
    monkeypatch.setattr(delta, "gpu_kernels", lambda module, package, device: modules[module])
    monkeypatch.setitem(sys.modules, "fla.ops.common.chunk_o", switches)
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(cudnnGraphNotSupportedError=NotSupported))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    return switches


@pytest.mark.parametrize("gate", ["head", "channel", "none"])
def test_each_gate_reaches_its_function(run, peers, gate):
    result = run(test, "--rnns", "delta_fla", "delta_cudnn", *BF16, *AS_REQUESTED, "--option", f"gate={gate}")
    assert "3 pass" in result.out
    assert ("is lifted" in result.out) == (gate == "head")


@pytest.mark.parametrize("on_hopper", [True, False])
def test_flas_refusal_is_lifted_only_while_it_runs_and_the_note_tells(run, peers, on_hopper):
    peers.IS_NVIDIA_HOPPER = on_hopper
    row = run(bench, "--rnns", "delta_fla", *BRIEFLY).frame.set_index(["name", "phase"]).loc["delta_fla", "train"]
    assert (row["median_ms"] > 0, "is lifted" in str(row["note"]), peers.TRITON_ABOVE_3_7_1) == (True, on_hopper, False)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("delta_fla --dtype fp32 --option gate=none", "fla refuses it: does not support float32"),
        ("delta_fla --option gate=none valueHeads=2", "fla takes grouped value heads only with a gate"),
        ("delta_cudnn --dtype fp32", "cuDNN takes only fp16 and bf16"),
        ("delta_cudnn --hiddenSize 32", "cuDNN refuses it: head dims must be 16"),
        ("delta_cudnn --option valueHeads=2", "cuDNN refuses it: needs equal head counts"),
        ("delta_cudnn --option gate=channel gateScale=8", "cuDNN needs channel gates of at least -5"),
    ],
)
def test_a_refusal_skips_the_peer_with_its_reason(run, peers, flags, reason):
    result = run(test, *BF16, *AS_REQUESTED, "--rnns", *flags.split())
    assert f"{flags.split()[0]}: skipped: {reason}" in result.out
    assert (result.status, peers.TRITON_ABOVE_3_7_1) == (0, False)


@pytest.mark.parametrize(
    ("gate", "major", "refused"),
    [("channel", 9, {"saturated", "large_beta"}), ("head", 9, {"large_beta"}), ("channel", 10, set())],
)
def test_cudnn_is_not_tried_beyond_its_stated_limits(run, peers, monkeypatch, gate, major, refused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    regimes = "--regime", "default", "saturated", "zero_beta", "large_beta"
    result = run(test, "--rnns", "delta_cudnn", *BF16, *regimes, "--option", f"gate={gate}")
    assert "delta_cudnn: pass" in result.out
    assert set(result.frame.query("verdict == 'skipped'")["regime"]) == refused
