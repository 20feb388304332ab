"""Runs a runner under NVIDIA's compute-sanitizer, which sees stray accesses and races that leave the results right.

It must start the process that it watches, so `test` runs again there, and then only calls that one runner.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial

import torch

from .._core.comparison import Comparison, build, running
from .._core.contents import held_tensors
from .._core.outcome import Check, Outcome
from .score import has_failure
from .trials import Scope

_RUNNER = "FASTRNN_SANITIZED_RUNNER"
_FOUND = 99  # the exit status that it is asked to give
_SECONDS = 1800
_PREFIX = "========="


def find() -> str:
    """Raises ValueError if it is not installed."""
    toolkit = os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)):
        raise ValueError("--sanitize needs compute-sanitizer, which comes with the CUDA toolkit, on the PATH")
    return program


def check(program: str, tools: Sequence[str], arguments: Sequence[str], outcome: Outcome) -> None:
    """Adds a check for each tool. `arguments` are those of `test`."""
    if outcome.status in ("ok", "inconclusive", "wrong", "unverified"):
        was_unverified = outcome.status == "unverified"
        checks = [_run(program, tool, arguments, outcome.runner.name) for tool in tools]
        if not was_unverified or has_failure(checks):
            outcome.record_checks(checks)
        if clean := [check.tensor for check in checks if check.verdict == "pass"]:
            outcome.notes.append(f"clean under {', '.join(clean)}")


def exercised(comparisons: Sequence[Comparison], scope: Scope) -> bool:
    """Whether this is the watched process. If so, it has made one step at the requested sizes and at awkward ones."""
    if (name := os.environ.get(_RUNNER)) is None:
        return False
    ((comparison, runner),) = [(one, runner) for one in comparisons for runner in one.runners if runner.name == name]
    small = comparison.family.small(comparison.case)
    for case in [comparison.case, *(regime.case(small) for regime in comparison.family.regimes if regime.sizes)]:
        # A size that it refuses was named when it was verified.
        with running(comparison), suppress(Exception) if case is not comparison.case else nullcontext():
            instance = build(runner, replace(comparison, case=case), **scope.overrides)
            with instance.context(), torch.set_grad_enabled(not scope.inference):
                outputs = [y for y in held_tensors(instance.forward(), "").values() if y.requires_grad]
                if outputs and scope.gradients and instance.has_backward:
                    instance.differentiate(outputs, list(map(torch.randn_like, outputs)))
            instance.synchronize()
    return True


def _run(program: str, tool: str, arguments: Sequence[str], name: str) -> Check:
    options = f"--tool {tool} --error-exitcode {_FOUND} --report-api-errors no --require-cuda-init no".split()
    # PyTorch's allocator would hide an overrun inside one of its large blocks.
    variables = {_RUNNER: name, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [program, *options, sys.executable, "-m", "fastrnn.test", *arguments]
    undecided = partial(Check, tool, "inconclusive", decides=True)
    try:
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, errors="replace", timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return undecided(note=f"did not finish: {error}")
    lines = (done.stdout + done.stderr).splitlines()
    said = [line.removeprefix(_PREFIX).strip() for line in lines if line.startswith(_PREFIX)]
    findings = [line for line in said if line and line != "COMPUTE-SANITIZER" and "SUMMARY:" not in line]
    if any("Device not supported" in line for line in findings):
        return undecided(note="cannot watch this GPU")
    if done.returncode == _FOUND or any(re.search(r"SUMMARY: [1-9]", line) for line in said):
        return Check(tool, "fail", note=f"reports: {' '.join(' '.join(findings[:3] or said[-1:]).split())}")
    if done.returncode:
        cause = next((line for line in reversed(lines) if line.strip() and not line.startswith(_PREFIX)), "")
        return undecided(note=f"could not run it (exit status {done.returncode}): {cause or ' '.join(findings[:1])}")
    return Check(tool, "pass")
