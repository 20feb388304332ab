#!/usr/bin/env python3
"""Times and compares many tilings of generated kernels on this GPU, and prints the prices for generated/costs.py."""

import argparse
import contextlib
import json
import multiprocessing
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from examples import cells
from fastrnn._compiler import choice
from fastrnn._compiler.loop import Steps
from fastrnn._compiler.trees import map_tensors
from fastrnn.ops._rnn import chip
from fastrnn.ops._rnn.generated import costs, launch, plan
from fastrnn.ops._rnn.generated.tiling import Layout

Case = tuple[str, int, int, str]  # The cell, the batch, the width and the precision
CASES: list[Case] = [
    ("LayerNormLstm", 64, 512, "tf32"),
    ("ResetFirstGru", 64, 512, "tf32"),
    ("Lstm", 64, 512, "tf32"),
    ("NormGru", 16, 512, "tf32"),
    ("SLstm", 16, 512, "tf32"),
    ("ResetLstm", 64, 256, "tf32"),
    ("LiGru", 8, 512, "tf32"),
    ("Lstm", 64, 512, "fp32"),
    ("Lstm", 32, 1024, "bf16"),
    ("LayerNormLstm", 32, 256, "fp16"),
    ("NormGru", 32, 1024, "tf32"),
    ("SLstm", 64, 768, "bf16"),
    ("LiGru", 256, 300, "fp32"),
    ("Lstm", 256, 128, "tf32"),
    ("ResetFirstGru", 4, 200, "fp16"),
    ("Lstm", 8, 1536, "tf32"),
    ("Lstm", 1024, 200, "tf32"),
    ("Lstm", 512, 384, "fp16"),
    ("LiGru", 2048, 128, "fp16"),
    ("LayerNormLstm", 1024, 256, "tf32"),
    ("ResetFirstGru", 512, 384, "bf16"),
]
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The difference between two lengths leaves out launching and loading the weights.
SHORT, LONG = 16, 144
_turn: Any = contextlib.nullcontext()


def kernels(case: Case, device: str) -> list[Any]:
    """Forward's and backward's."""
    name, batch, width, precision = case
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype = DTYPES.get(precision, torch.float32)
    cell = getattr(cells, name)(width).to(device, dtype)
    xs, state = map_tensors(
        lambda x: x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device),
        cell.example(2, batch),
    )
    found: Any = choice.choose(cell, Steps(xs, None, False), state, "persistent").outcome
    return [scan.kernel(found.sizes) for scan in found.chosen.program.usual.values()]


def candidates(found: chip.Chip, first: Layout, batch: int, count: int) -> list[Layout]:
    """The likeliest, and as many again at random among those that are not hopeless."""
    layouts = plan.layouts(found, first.schedule, first.precision, batch)
    ranked = sorted(((plan.step_ns(found, x, batch), x.tiling, x) for x in layouts), key=lambda entry: entry[:2])
    rest = [entry for entry in ranked[count // 2 :] if entry[0] < 1.8 * ranked[0][0]]
    return [x for *_, x in ranked[: count // 2] + random.Random(0).sample(rest, min(len(rest), count // 2))]


def arguments(layout: Layout, batch: int) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    schedule, dtype = layout.schedule, DTYPES.get(layout.precision, torch.float32)
    heads, matrices = schedule.core.heads, []
    for product in schedule.products:
        shape = product.units * len(product.rows), product.result_units * len(product.columns)
        matrices.append(torch.randn(heads, *shape, device="cuda", dtype=dtype) / shape[0])
    arrays = [
        (torch.rand(LONG if x.by_step else 1, batch, x.width, device="cuda") * 0.5 + 0.25).to(x.dtype)
        for x in (*schedule.inputs, *schedule.outputs)
    ]
    return matrices, arrays


def measure(task: tuple[Case, int]) -> list[dict[str, Any]]:
    (case, count), device, rows = task, torch.device("cuda", 0), []
    found, batch = chip.describe(device), case[1]
    assert isinstance(found, chip.Chip)
    flush = torch.zeros(1 << 27, dtype=torch.int32, device=device)  # Reading it empties L2, and gives the host a start.
    for direction, core in enumerate(kernels(case, "cuda")):
        compiled = [launch.Kernel(found, layout, device) for layout in candidates(found, core.layout, batch, count)]
        with _turn:
            matrices, arrays = arguments(core.layout, batch)
            outputs, first = arrays[len(core.schedule.inputs) :], None
            for kernel in compiled:
                times = []
                for steps in [SHORT] * 4 + [LONG] * 4:
                    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                    flush.max()
                    start.record()
                    kernel(steps, batch, launch.FORWARD, matrices, arrays)
                    end.record()
                    end.synchronize()
                    times.append(start.elapsed_time(end))
                for x in outputs:
                    x.zero_()
                kernel(4, batch, launch.FORWARD, matrices, arrays)
                results = torch.cat([x[:4].float().flatten() for x in outputs])
                first = results if first is None else first
                deal = plan.deal(found, kernel.layout, batch)
                rows.append(
                    {
                        "case": (*case, direction),
                        "tiling": kernel.layout.tiling,
                        "work": {name: n * deal.waves for name, n in costs.work(kernel.layout, deal.rows).items()},
                        "ns": 1e6 * (min(times[4:]) - min(times[:4])) / (LONG - SHORT),
                        "short_ns": 1e6 * min(times[:4]),
                        "difference": ((results - first).norm() / first.norm()).item(),
                    }
                )
    return rows


def fit(rows: Sequence[dict[str, Any]]) -> dict[str, float]:
    """Least squares on relative errors. A case's quicker tilings weigh more, since only their order matters."""
    names = list(costs.PRICES)
    weights = np.array([(min(x["ns"] for x in rows if x["case"] == row["case"]) / row["ns"]) ** 1.5 for row in rows])
    equations = np.array([[row["work"].get(name, 0) / row["ns"] for name in names] for row in rows])
    return dict(zip(names, nnls(equations * weights[:, None], weights)[0].tolist(), strict=True))


def _share(lock: Any) -> None:
    global _turn
    _turn = lock


def measure_all(count: int) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Pool(initializer=_share, initargs=(context.Lock(),)) as pool:
        for rows in pool.imap_unordered(measure, [(case, count) for case in CASES]):
            yield from rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("save", type=Path, help="where to write the measurements, as JSON lines")
    parser.add_argument("--tilings", type=int, default=16, help="for each kernel")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("fit_generated_costs: no CUDA GPU is available")
    rows = []
    with options.save.open("w", encoding="utf-8", buffering=1) as file:
        for row in measure_all(options.tilings):
            rows.append(row)
            print(json.dumps(row), file=file)
    for name, price in fit(rows).items():
        print(f'    "{name}": {price:.3g},')
    print(f"The largest difference between two tilings' results: {max(row['difference'] for row in rows):.2g}")


if __name__ == "__main__":
    main()
