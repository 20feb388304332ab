import os
import shutil
import subprocess
import sys

import pytest

from fastrnn import test
from fastrnn.factory import relshift_torch_creator

from ...helpers import ROOT

FLAGS = ["--rnns", "relshift_torch", "--device", "cpu", "--seqLength", "3", "--regime", "default", "--sanitize"]
OVERRUN = """
import torch, triton, triton.language as tl
from fastrnn.factory import ModelDef

@triton.jit
def doubled(x, y, count, readable):
    i = tl.arange(0, 256)
    tl.store(y + i, 2 * tl.load(x + i, i < readable), i < count)

def creator_of(beyond):
    def forward(x):
        y = torch.empty(100, device=x.device)
        doubled[(1,)](x.contiguous(), y, 100, 100 + beyond)
        return y
    chosen = (lambda x: 2 * x) if beyond is None else forward
    return lambda device, **others: ModelDef([torch.randn(100, device=device)], [], chosen, None, None)

plain, honest, overrunning = map(creator_of, (None, 0, 100))
"""


@pytest.fixture
def sanitizer(tmp_path, monkeypatch):
    """Installs a shell script in compute-sanitizer's place."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def install(script):
        (tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "compute-sanitizer").chmod(0o755)

    return install


@pytest.mark.parametrize(
    ("script", "status", "line"),
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", 0, "pass"),
        (
            "echo '========= Invalid __global__ write'; echo '========= ERROR SUMMARY: 2 errors'; exit 99",
            1,
            "fail: memcheck reports: Invalid __global__ write",
        ),
        ("echo '========= Error: Device not supported'; exit 99", 0, "inconclusive: memcheck cannot watch this GPU"),
        ("echo 'no driver' >&2; exit 3", 0, "inconclusive: memcheck could not run it (exit status 3): no driver"),
    ],
)
def test_its_findings_are_the_verdict(sanitizer, capsys, script, status, line):
    sanitizer(script)
    assert test.main([*FLAGS, "memcheck"]) == status
    assert f"relshift_torch: {line}" in capsys.readouterr().out


def logging(**keywords):
    if "SANITIZED" in os.environ:
        with open(os.environ["SANITIZED"], "a") as log:
            print(keywords["seqLength"], file=log)
    return relshift_torch_creator(**keywords)


def test_the_watched_process_calls_the_runner_at_awkward_sizes_too(sanitizer, tmp_path):
    sanitizer(f'while [ "$1" != "{sys.executable}" ]; do shift; done; SANITIZED={tmp_path}/sizes exec "$@"')
    runner = f"{__name__}:logging"
    assert test.main([*FLAGS, "memcheck", "--rnns", runner, "--control", "relshift_torch", "--strict"]) == 0
    assert (tmp_path / "sizes").read_text().split() == ["3", "1", "3", "131", "131"]


def test_where_it_is_missing_nothing_runs(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="2"):
        test.main(FLAGS)
    assert "needs compute-sanitizer" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("compute-sanitizer") is None, reason="needs compute-sanitizer")
def test_a_read_past_the_end_that_changes_no_result(tmp_path):
    (path := tmp_path / "kernels.py").write_text(OVERRUN)
    runners = ["--rnns", f"{path}:honest", f"{path}:overrunning", "--control", f"{path}:plain"]
    command = [sys.executable, "-m", "fastrnn.test", *runners, "--regime", "default", "--sanitize", "memcheck"]
    out = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=280).stdout
    if "cannot watch this GPU" in out:
        pytest.skip("compute-sanitizer cannot watch this GPU")
    assert "honest: pass" in out and "overrunning: fail: memcheck reports: Invalid __global__ read" in out, out
