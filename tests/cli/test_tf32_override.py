"""With NVIDIA_TF32_OVERRIDE=0 nothing runs in tf32, so no result may say that it did."""

import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

import fastrnn
from fastrnn import bench, profile, test
from fastrnn._cli import benchmarking
from fastrnn.ops._runtime.tf32 import has_tf32

from ..helpers import ROOT


@pytest.fixture(autouse=True)
def overridden(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")


@pytest.mark.parametrize("command", [bench, test, profile])
def test_asking_for_tf32_is_refused_with_the_cause(run, command):
    result = run(command, "--dtype", "tf32")
    assert (result.status, result.frame) == (2, None)
    assert "NVIDIA_TF32_OVERRIDE=0" in result.err


def test_asking_for_tf32_on_slurm_is_refused_before_any_job(run, monkeypatch):
    monkeypatch.setattr(benchmarking, "find_cluster", lambda *_: SimpleNamespace(has_gpus=True))
    result = run(bench, "--slurm", "gpus", "--dtype", "tf32", sizes=[])
    assert result.status == 2
    assert "NVIDIA_TF32_OVERRIDE=0" in result.err


@pytest.mark.parametrize(("value", "expected"), [("0", False), ("1", True), ("", True)])
def test_only_zero_takes_tf32_from_a_gpu_that_has_it(monkeypatch, value, expected):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", value)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert has_tf32(torch.device("cuda")) == expected


def test_benchmark_records_fp32_though_tf32_is_declared():
    frame = fastrnn.benchmark({"sine": torch.sin, "again": torch.sin}, torch.randn(4), precision="tf32", nloops=2)
    assert (set(frame["dtype"]), set(frame["status"])) == ({"fp32"}, {"ok"})


@pytest.mark.gpu
def test_bench_defaults_to_fp32(tmp_path):
    """In a new process, since NVIDIA's libraries may have read the variable in this one."""
    flags = "--rnns cudnn fused --seqLength 8 --inputSize 64 --hiddenSize 64 --miniBatch 4 --nloops 2 --no-verify"
    command = [sys.executable, "-m", "fastrnn.bench", *flags.split(), "--csv", tmp_path / "out.csv"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)
    frame = pd.read_csv(tmp_path / "out.csv")
    assert set(frame["dtype"]) == {"fp32"}
    (backend,) = set(frame.query("name == 'fused'")["backend"].dropna())
    assert "fp32 as two fp16 parts" in backend
