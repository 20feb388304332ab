#!/usr/bin/env python3
"""Times the LSTM and GRU kernels' likelier tilings on this GPU, and prints the prices for ops/_rnn/costs.py."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import nnls

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fastrnn.ops._rnn import chip, costs, plan, recurrence
from fastrnn.ops._rnn.plan import Plan
from fastrnn.ops._rnn.tiling import Problem, Tiling
from fastrnn.ops._runtime import driver, nvrtc

PROBLEMS = [
    *[
        Problem("lstm", precision, hidden)
        for precision in ("fp16", "tf32")
        for hidden in (64, 128, 200, 256, 512, 650, 768, 1024, 2048)
    ],
    *[Problem("gru", precision, hidden) for precision, hidden in (("fp16", 200), ("fp16", 512), ("tf32", 1024))],
    *[Problem("lstm", "fp32", hidden) for hidden in (128, 512)],
    Problem("gru", "tf32", 512),
]
BATCHES = 1, 7, 16, 32, 64, 100, 256, 1024
TILINGS_A_BATCH = 6
# cuDNN wins long before this.
SLOWEST_NS = 20000
# The difference between two lengths leaves out launching and loading the weights.
SHORT, LONG = 16, 96

Timings = list[tuple[Plan, float]]


def candidates(found: chip.Chip, problem: Problem, backward: bool) -> dict[int, list[Plan]]:
    """By batch size. A tiling that is likely for one size is timed at each where it is not hopeless."""
    ranked = {b: sorted(plan.plans(found, problem, backward, b, 1), key=lambda each: each.step_ns) for b in BATCHES}
    likely = {each.tiling for plans in ranked.values() for each in plans[:TILINGS_A_BATCH]}
    return {
        batch: [each for each in plans if each.tiling in likely and each.step_ns < 2 * plans[0].step_ns]
        for batch, plans in ranked.items()
        if plans and plans[0].step_ns < SLOWEST_NS
    }


def compile_for(architecture: int, tiling: Tiling) -> None:
    nvrtc.cubin(tiling.source, tiling.macros(False), architecture)


def step_ns(chosen: Plan, batch: int, flush: torch.Tensor) -> float:
    problem, device = chosen.tiling.problem, flush.device
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(problem.precision, torch.float32)
    draw, hidden, parts = partial(torch.randn, device=device, dtype=dtype), problem.hidden, problem.gates + 2
    kernels = recurrence.Recurrence(chosen, 1, False, device)
    tensors = [draw(problem.gates * hidden, hidden) / hidden, draw(kernels.scratch_bytes // dtype.itemsize)]
    tensors += [*[draw(LONG * batch, count * hidden) for count in (parts, 1, 4)], *draw(2, batch, hidden)]
    w_hh, scratch, rows, y, dz, h_n, c_n = (tensor.data_ptr() for tensor in tensors)
    forward = *[0] * 6, y, h_n, c_n, rows, parts * hidden, True
    values = (rows, y, h_n, c_n, dz, 0, 0, 0, parts * hidden, LONG * batch) if chosen.tiling.backward else forward

    def events(steps: int) -> list[torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.max()
        start.record()
        kernels(driver.current_stream(device), scratch, (steps * batch, steps, batch), 0, 0, w_hh, 0, values)
        end.record()
        return [start, end]

    runs = [[events(steps) for _ in range(3)] for steps in (SHORT, LONG)]
    torch.cuda.synchronize()
    short, long = (min(start.elapsed_time(end) for start, end in run) for run in runs)
    return 1e6 * (long - short) / (LONG - SHORT)


def measure(found: chip.Chip, backward: bool, device: torch.device) -> Iterator[Timings]:
    cases = [case for problem in PROBLEMS for case in candidates(found, problem, backward).items()]
    with ProcessPoolExecutor() as pool:
        list(pool.map(partial(compile_for, found.architecture), {each.tiling for _, plans in cases for each in plans}))
    # Reading this empties L2, and keeps the GPU busy while the host launches.
    flush = torch.zeros(1 << 26, dtype=torch.int32, device=device)
    for batch, plans in cases:
        yield [(each, step_ns(each, batch, flush)) for each in plans]


def fit(found: chip.Chip, cases: Sequence[Timings], overlapping: bool) -> dict[str, float]:
    """The prices of the interval, from plans with several tiles, or else of the latency, from those with one.

    Least squares on relative errors. A case's quicker plans weigh more, since only their order matters.
    """
    names, equations, weights = sorted(costs.PRICES), [], []
    for timings in cases:
        quickest = min(ns for _, ns in timings)
        for each, ns in timings:
            if (each.tiles > 1) == overlapping:
                work = costs.work(each.tiling, each.rows, each.tiles * each.teams)
                turns = each.tiles * plan.waves_of(found, each.tiling, each.teams)
                weights.append((quickest / ns) ** 1.5)
                equations.append([weights[-1] * turns * work.get(name, 0) / ns for name in names])
    return dict(zip(names, nnls(np.array(equations), np.array(weights))[0].tolist(), strict=True))


def main() -> None:
    device = torch.device("cuda", 0)
    found = chip.describe(device) if torch.cuda.is_available() else "no CUDA GPU is available"
    if isinstance(found, str):
        sys.exit(f"fit_rnn_costs: {found}")
    measured = [list(measure(found, backward, device)) for backward in (False, True)]
    columns = [fit(found, cases, overlapping) for cases in measured for overlapping in (False, True)]
    for name in columns[0]:
        print(f'    "{name}": ({", ".join(f"{column[name]:.3g}" for column in columns)}),')


if __name__ == "__main__":
    main()
