#!/usr/bin/env python3
"""Times the LSTM and GRU kernels' likelier tilings on this GPU, and prints the prices for ops/_rnn/costs.py."""

import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import nnls

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fastrnn.ops import _nvrtc
from fastrnn.ops._rnn import chip, costs, plan, recurrence
from fastrnn.ops._rnn.plan import Plan
from fastrnn.ops._rnn.tiling import Problem

CASES = [
    *[(Problem(cell, precision, 512), 64) for cell in ("lstm", "gru") for precision in ("fp16", "tf32", "fp32")],
    *[
        (Problem("lstm", precision, hidden), batch)
        for precision in ("fp16", "tf32")
        for hidden, batch in [(64, 32), (128, 1), (200, 100), (256, 16), (512, 256), (650, 20), (1024, 32), (2048, 7)]
    ],
]
TILINGS_A_CASE = 12
# The difference between two lengths leaves out launching and loading the weights.
SHORT, LONG = 16, 116

Timings = list[tuple[Plan, float]]


def step_ns(chosen: Plan, batch: int, device: torch.device) -> float:
    problem = chosen.tiling.problem
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(problem.precision, torch.float32)
    draw, hidden = partial(torch.randn, device=device, dtype=dtype), problem.hidden
    w_hh, gates = draw(problem.gates * hidden, hidden) / hidden, draw(LONG * batch, problem.gates * hidden)
    (y, extra, old_h), (h_n, c_n) = draw(3, LONG * batch, hidden), draw(2, batch, hidden)
    tensors = [*[None] * 6, gates, y, h_n, c_n, extra, old_h]
    if chosen.tiling.backward:
        tensors = [gates, extra, old_h, y, h_n, c_n, draw(LONG * batch, 4 * hidden), None, None, None]
    # Reading this empties L2, and keeps the GPU busy while the host launches.
    flush = torch.zeros(1 << 28, dtype=torch.int32, device=device)

    def milliseconds(steps: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush.max()
        start.record()
        recurrence.run(chosen, recurrence.Batch(None, None, None, steps * batch, steps, batch, 1), [w_hh], tensors)
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    short, long = (min(milliseconds(steps) for _ in range(3)) for steps in (SHORT, LONG))
    return 1e6 * (long - short) / (LONG - SHORT)


def measure(found: chip.Chip, backward: bool, device: torch.device) -> Iterator[Timings]:
    for problem, batch in CASES:
        likely = sorted(plan.plans(found, problem, backward, batch, 1), key=lambda each: each.step_ns)[:TILINGS_A_CASE]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for each in likely:
                pool.submit(_nvrtc.cubin, each.tiling.source, each.tiling.macros(False), found.architecture)
        if likely:
            timings = [(each, step_ns(each, batch, device)) for each in likely]
            print(problem, batch, "backward" if backward else "forward", [round(ns) for _, ns in timings], flush=True)
            yield timings


def fit(found: chip.Chip, cases: Sequence[Timings]) -> dict[str, float]:
    """Least squares on relative errors. A case's quicker plans weigh more, since only their order matters."""
    names, equations, weights = sorted(costs.PRICES), [], []
    for timings in cases:
        quickest = min(ns for _, ns in timings)
        for each, ns in timings:
            work = costs.work(each.tiling, each.rows)
            turns = plan.turns_a_step(found, each.tiling, each.tiles, each.teams)
            weights.append((quickest / ns) ** 1.5)
            equations.append([weights[-1] * turns * work.get(name, 0) / ns for name in names])
    return dict(zip(names, nnls(np.array(equations), np.array(weights))[0].tolist(), strict=True))


def main() -> None:
    device = torch.device("cuda", 0)
    found = chip.describe(device) if torch.cuda.is_available() else "no CUDA GPU is available"
    if isinstance(found, str):
        sys.exit(f"fit_rnn_costs: {found}")
    forward, backward = (fit(found, list(measure(found, way, device))) for way in (False, True))
    for name in forward:
        print(f'    "{name}": ({forward[name]:.3g}, {backward[name]:.3g}),')


if __name__ == "__main__":
    main()
