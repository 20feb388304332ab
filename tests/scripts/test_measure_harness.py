import importlib.util
import itertools
import json
import sys
from pathlib import Path

import pytest
import torch

CPU = torch.device("cpu")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    spec = importlib.util.spec_from_file_location("script", Path(__file__).parents[2] / "scripts/measure_harness.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.PAIRS, module.TRIAL_SECONDS = 1, {"cpu": 0}
    return module


def clock_of(*milliseconds):
    """The samplers that it makes give these times, one each."""
    times = iter(milliseconds)
    return lambda instance, inference: itertools.repeat({"inference": next(times)}).__next__


def test_it_prints_a_table(script, monkeypatch, capsys):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(sys, "argv", ["measure_harness", "--device", "cpu", "--trials", "20"])
    status = script.main()
    *_, equal, slowed = capsys.readouterr().out.splitlines()
    assert " of 20 |" in equal
    assert " of 2; " in slowed
    assert status == equal.endswith("| no |")


@pytest.mark.parametrize(("second", "different", "found"), [(1, 0, 0), (1.05, 3, 3), (0.95, 3, 0)])
def test_trials_are_counted(script, second, different, found):
    (equal,) = script.equal_copies(CPU, clock_of(1, second), 3)
    (slowed,) = script.planted_slowdown(CPU, clock_of(1, second), 3)
    assert equal[1:] == (f"{different} of 3", not different)
    assert slowed[1] == f"{found} of 3; measured as {second - 1:.1%}"


def test_the_clock_is_compared_with_its_own_replays_and_not_with_the_flush(script):
    def span(category, name, number, length):
        return {"ph": "X", "cat": category, "name": name, "ts": number, "dur": length, "args": {"correlation": number}}

    events = []
    for number, length in zip(itertools.count(0, 2), [200, 400, 50] * script.REPLAYS):
        events += [span("cuda_runtime", "cudaLaunchKernel", number, 1), span("kernel", "flush", number, 70)]
        events += [span("cuda_runtime", "cudaGraphLaunch", number + 1, 1), span("kernel", "neg", number + 1, length)]
    script.record_trace = lambda *_, **__: json.dumps({"traceEvents": events}).encode()
    script.single_kernels = lambda device: dict.fromkeys("abc", script.runner_of(torch.neg, torch.ones(1)))
    assert [row[1:] for row in script.against_profiler(CPU, clock_of(0.204, 0.44, 0.06))] == [
        ("204.0 and 200.0 µs (+2.0%)", True),
        ("440.0 and 400.0 µs (+10.0%)", False),
        ("60.0 and 50.0 µs (+20.0%)", True),
    ]
