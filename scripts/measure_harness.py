#!/usr/bin/env python3
"""Measures the timing harness itself, and prints a Markdown table. Exits 1 if a figure misses its goal."""

import argparse
import gc
import itertools
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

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

SHORT_TRIAL = 9  # rounds; by chance alone, its interval misses in 3.9% of trials
PAIRS = 10  # built anew, so that no single placement in memory decides the result
CALLS = 20  # against one more, which is 5% more work
TRIAL_SECONDS = {"cuda": 0.06, "cpu": 0.3}  # at most; by default bench gives a clock 1.5 s on a GPU and 3 s on a CPU
GPU_SECONDS = 7  # after which a row stops early, and says how many trials it took
REPLAYS = 20


class Row(NamedTuple):
    check: str
    clock: str
    result: str
    goal: str = ""
    met: bool | None = None  # None where there is no goal

    def __str__(self) -> str:
        verdict = {True: "yes", False: "no", None: ""}[self.met]
        return f"| {' | '.join([self.check, self.clock, self.result, self.goal, verdict])} |"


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


def in_time(trials: Iterable[Estimate], device: torch.device) -> list[Estimate]:
    deadline = time.perf_counter() + (GPU_SECONDS if device.type == "cuda" else float("inf"))
    taken = []
    for ratio in trials:
        taken.append(ratio)
        if time.perf_counter() > deadline:
            break
    return taken


def is_slower(ratio: Estimate, by: float = 0) -> bool:
    return ratio.high is not None and ratio.high < 1 - by


def is_different(ratio: Estimate, by: float = 0) -> bool:
    return is_slower(ratio, by) or (ratio.low is not None and ratio.low > 1 + by)


def equal_copies(device: torch.device, name: str, clock: Clock, trials: int) -> Iterator[Row]:
    case = Case.of(seqLength=4, miniBatch=8, inputSize=64, hiddenSize=64, device=device, seed=17)
    pairs = [[sampler(nn_runners["cudnn"], case, clock) for _ in range(2)] for _ in range(PAIRS)]
    turns = itertools.islice(itertools.cycle(pairs), trials)
    ratios = in_time((trial(first, second, SHORT_TRIAL) for first, second in turns), device)
    different, by_much = (sum(is_different(ratio, by) for ratio in ratios) for by in (0, 0.01))
    result = f"{different} of {len(ratios)} ({different / len(ratios):.1%}); {by_much} by over 1%"
    yield Row("Equal copies called different", name, result, "at most 7%", different <= 0.07 * len(ratios))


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


def planted_slowdown(device: torch.device, name: str, clock: Clock, trials: int) -> Iterator[Row]:
    """Each trial stops by bench's own rule. A kernel outlasts its launch, so that the device sets the pace."""
    on_gpu, x = device.type == "cuda", tensor_for(30, device)
    usual, slowed = (sampler(runner_of(torch.neg, x, n), Case.of(device=device), clock) for n in (CALLS, CALLS + 1))
    ratios = in_time((trial(usual, slowed, None, TRIAL_SECONDS[device.type]) for _ in range(trials)), device)
    found, size = sum(map(is_slower, ratios)), 1 / statistics.median(ratio.median for ratio in ratios) - 1
    row = Row("A planted 5% slowdown is found", name, f"{found} of {len(ratios)}; measured as {size:.1%}")
    yield row._replace(goal="at least 95%", met=found >= 0.95 * len(ratios)) if on_gpu else row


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
        row = Row(
            f"Against the profiler: {name}", "device", f"{ours:.1f} and {theirs:.1f} µs ({ours / theirs - 1:+.1%})"
        )
        yield row._replace(goal="within 5%", met=abs(ours / theirs - 1) <= 0.05) if theirs > 100 else row


def describe(device: torch.device) -> str:
    about, rates = environment(device), machine_rates(device)
    return (
        f"{about['hardware']}, torch {about['torch']}, threads: {about['threads']}.\n"
        f"Copies: {rates.memory_copy / 1e9:.0f} GB/s, and {rates.cache_copy / 1e9:.0f} in the cache. "
        f"Products: {rates.matmul_fp32 / 1e12:.3g} TFLOP/s in fp32, {rates.matmul_16_bit / 1e12:.3g} in 16 bits."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--trials", type=parse_count, default=1000, help="of equal copies; the slowdown gets a tenth")
    flags = parser.parse_args()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, "measure_harness: no CUDA GPU is available; use --device cpu\n")
    device = torch.device(flags.device)

    clocks: dict[str, Clock] = {"wall": wall_clock} | ({"device": DeviceClock(device)} if device.type == "cuda" else {})
    checks = [
        partial(check, device, name, clock, trials)
        for check, trials in [(equal_copies, flags.trials), (planted_slowdown, max(1, flags.trials // 10))]
        for name, clock in clocks.items()
    ]
    if "device" in clocks:
        checks.append(partial(against_profiler, device, clocks["device"]))  # Last: tracing can slow later launches.

    gc.freeze()  # Each capture collects garbage, and would walk every imported module to do so.
    missed, gpu = False, GpuWatch(device)
    with running(Comparison([nn_runners["cudnn"]], Case.of(device=device))):
        print(describe(device), "", "| Check | Clock | Result | Goal | Met |", "|---|---|---|---|---|", sep="\n")
        for check in checks:
            try:
                for row in check():
                    print(row, flush=True)
                    missed |= row.met is False
            except Exception:  # The other checks are still worth their time on a GPU.
                traceback.print_exc()
                missed = True
            gpu.look()
    if disturbance := gpu.note():
        print(f"\nNote: {disturbance}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
