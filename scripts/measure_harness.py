#!/usr/bin/env python3
"""Runs bench's clocks, rounds and statistics on cases whose answer is known, and prints a Markdown table.

Exits 1 if equal copies differ in over 7% of trials or, on a GPU, if the slowdown is found in under 95% of them, or the
device clock is over 5% from the profiler for a kernel of over 100 µs.
"""

import argparse
import gc
import itertools
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs from a checkout

from fastrnn._values import parse_count
from fastrnn.factory import ModelDef
from fastrnn.factory._case import Case, default_device
from fastrnn.runners import RNNRunner, nn_runners
from fastrnn.runners._core.comparison import Comparison, build, running
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._data.environment import environment
from fastrnn.runners._timing.clocks import DeviceClock, Sampler, wall_clock
from fastrnn.runners._timing.gpu_state import GpuWatch
from fastrnn.runners._timing.profiles import events_of, record_trace
from fastrnn.runners._timing.roofline import machine_rates
from fastrnn.runners._timing.rounds import Sampling, run_rounds
from fastrnn.runners._timing.statistics import Estimate, speedup
from fastrnn.runners._timing.trace import Event, launches

Clock = Callable[[Instance, bool], Sampler]
Row = tuple[str, str, bool]  # what was checked, the result, and whether it passed

SHORT_TRIAL = 9  # rounds; by chance alone, its interval misses in 3.9% of trials
PAIRS = 10  # built anew, so that no single placement in memory decides the result
CALLS = 20  # against one more, which is 5% more work
TRIAL_SECONDS = {"cuda": 0.06, "cpu": 0.3}  # at most; by default bench gives a clock 1.5 s on a GPU and 3 s on a CPU
REPLAYS = 20


def sampler(runner: RNNRunner, case: Case, clock: Clock) -> Sampler:
    instance = build(runner, Comparison([runner], case), training=False)
    warm_up = wall_clock(instance, True)
    for _ in range(1 + Sampling().warmup):
        warm_up()
    return clock(instance, True)


def trial(control: Sampler, other: Sampler, rounds: int | None, seconds: float = 0) -> Estimate:
    def reraise(name: str, error: Exception) -> None:
        raise error

    samples = run_rounds({"control": control, "other": other}, "control", rounds, seconds, reraise)
    return speedup(samples["control"]["inference"], samples["other"]["inference"])


def equal_copies(device: torch.device, clock: Clock, trials: int) -> Iterator[Row]:
    case = Case.of(seqLength=4, miniBatch=8, inputSize=64, hiddenSize=64, device=device, seed=17)
    pairs = [[sampler(nn_runners["cudnn"], case, clock) for _ in range(2)] for _ in range(PAIRS)]
    ratios = [trial(*pair, SHORT_TRIAL) for pair in itertools.islice(itertools.cycle(pairs), trials)]
    different = sum(not ratio.low <= 1 <= ratio.high for ratio in ratios)
    yield "Equal copies called different", f"{different} of {trials}", different <= 0.07 * trials


def runner_of(function: Callable[[Tensor], Tensor], x: Tensor, calls: int = 1) -> RNNRunner:
    def forward(x: Tensor) -> Tensor:
        for _ in range(calls - 1):
            function(x)
        return function(x)

    return RNNRunner("kernel", lambda **_: ModelDef([x], [], forward, None, None))


def tensor_for(microseconds: float, device: torch.device) -> Tensor:
    """One that takes about so long to read and write."""
    rows = round(machine_rates(device).memory_copy * microseconds / 1e6 / (2 * 4 * 1024))
    return torch.randn(rows, 1024, device=device)


def planted_slowdown(device: torch.device, clock: Clock, trials: int) -> Iterator[Row]:
    """Each trial stops by bench's own rule. A kernel outlasts its launch, so that the device sets the pace."""
    x = tensor_for(30, device)
    usual, slowed = (sampler(runner_of(torch.neg, x, n), Case.of(device=device), clock) for n in (CALLS, CALLS + 1))
    ratios = [trial(usual, slowed, None, TRIAL_SECONDS[device.type]) for _ in range(trials)]
    found, size = sum(ratio.high < 1 for ratio in ratios), 1 / statistics.median(ratio.median for ratio in ratios) - 1
    has_passed = found >= 0.95 * trials or device.type == "cpu"
    yield "A planted 5% slowdown is found", f"{found} of {trials}; measured as {size:.1%}", has_passed


def single_kernels(device: torch.device) -> dict[str, RNNRunner]:
    tensors = [tensor_for(microseconds, device) for microseconds in (125, 300, 1000)]
    negations = {f"negating {x.nbytes / 2**20:.0f} MiB": runner_of(torch.neg, x) for x in tensors}
    square = torch.randn(4096, 4096, device=device, dtype=torch.float16)
    return negations | {"a 4096³ fp16 product": runner_of(lambda x: x @ x, square)}


def replayed_us(events: list[Event]) -> list[float]:
    """The kernel time of each graph replay in turn. A kernel carries the number of the call that launched it."""
    calls = [event for event in events if event.get("name", "").startswith("cudaGraphLaunch")]
    totals = dict.fromkeys(sorted(call["args"]["correlation"] for call in calls), 0.0)
    for kernel, _ in launches(events):
        if kernel["args"]["correlation"] in totals:
            totals[kernel["args"]["correlation"]] += kernel["dur"]
    return list(totals.values())


def against_profiler(device: torch.device, clock: Clock) -> Iterator[Row]:
    """The profiler traces the clock's own replays, so that both start from a cold L2. The clock is read untraced."""
    case = Case.of(device=device)
    samplers = {name: sampler(runner, case, clock) for name, runner in single_kernels(device).items()}

    def take_each() -> list[float]:
        return [1e3 * sample()["inference"] for sample in samplers.values()]

    clocked = [take_each() for _ in range(REPLAYS)]
    traced = replayed_us(events_of(record_trace(take_each, REPLAYS, on_gpu=True)))[-REPLAYS * len(samplers) :]
    if len(traced) < REPLAYS * len(samplers):
        raise RuntimeError(f"the profiler saw only {len(traced)} of {REPLAYS * len(samplers)} replays")
    for index, name in enumerate(samplers):
        ours = statistics.median(times[index] for times in clocked)
        theirs = statistics.median(traced[index :: len(samplers)])
        result = f"{ours:.1f} and {theirs:.1f} µs ({ours / theirs - 1:+.1%})"
        yield f"Against the profiler: {name}", result, theirs <= 100 or abs(ours / theirs - 1) <= 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--trials", type=parse_count, default=1000, help="of equal copies; the slowdown gets a tenth")
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "measure_harness: no CUDA GPU is available; use --device cpu\n")
    device = torch.device(flags.device)

    clocks: dict[str, Clock] = {"wall": wall_clock} | ({"device": DeviceClock(device)} if device.type == "cuda" else {})
    checks = [(name, equal_copies(device, clock, flags.trials)) for name, clock in clocks.items()]
    checks += [(name, planted_slowdown(device, clock, max(1, flags.trials // 10))) for name, clock in clocks.items()]
    if "device" in clocks:
        checks.append(("device", against_profiler(device, clocks["device"])))  # Last: tracing can slow later launches.

    gc.freeze()  # Each capture collects garbage, and would walk every imported module to do so.
    has_failed, gpu = False, GpuWatch(device)
    print("{hardware}, torch {torch}, threads: {threads}.\n".format_map(environment(device)))
    print("| Check | Clock | Result | Passed |\n|---|---|---|---|")
    with running(Comparison([nn_runners["cudnn"]], Case.of(device=device))):
        for clock, rows in checks:
            for check, result, has_passed in rows:
                print(f"| {check} | {clock} | {result} | {'yes' if has_passed else 'no'} |", flush=True)
                has_failed |= not has_passed
            gpu.look()
    for disturbance in gpu.disturbances().values():
        print(f"\nNote: {disturbance}.")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
