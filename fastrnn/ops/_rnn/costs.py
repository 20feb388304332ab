"""Estimates of a step's time, in nanoseconds. They only rank choices; no result depends on them."""

from .tiling import Problem, Tiling, divide_up

# Forward's and backward's cost for one of each thing that `work` counts. scripts/fit_rnn_costs.py gives this table.
PRICES: dict[str, tuple[float, float]] = {
    "Cluster": (437, 273),
    "Cluster vectors": (0.619, 0.0586),
    "Local": (407, 240),
    "Mailbox": (529, 418),
    "Mailbox vectors": (0.314, 0.387),
    "cells": (54.7, 127),
    "half-warp scales": (0, 30.6),
    "operand loads": (0.769, 1.83),
    "operand loads beside weights": (2.38, 2.68),
    "polls": (175, 56.9),
    "products": (2.02, 1.77),
    "results": (4.1, 108),
    "terms": (1.92, 2.1),
    "warps": (0, 6.02),
    "weight loads": (0.981, 1.38),
}
# The prices were measured on an H100, with this many multiprocessors. cuDNN's in fp32 is from that card's peak rate.
_MEASURED_ON = 132
_CUDNN_MULTIPLY = {"fp16": 3e-6, "bf16": 3e-6, "tf32": 1.1e-5, "fp32": 3.3e-5}


def turn(tiling: Tiling, rows: int) -> float:
    return sum(count * PRICES[name][tiling.backward] for name, count in work(tiling, rows).items())


def work(tiling: Tiling, rows: int) -> dict[str, float]:
    """What a block does in a turn."""
    problem = tiling.problem
    # Each quarter of a multiprocessor has its own tensor core and scheduler; all four share one shared memory.
    if tiling.backward:
        products = divide_up(tiling.jobs, 4) * tiling.job_fragments
        operand_loads = tiling.jobs * tiling.job_fragments * problem.stored_bytes / 16
        terms, copies = tiling.blocks * tiling.splits, tiling.splits
        results = divide_up(tiling.jobs, tiling.warps)
    else:
        products = tiling.warps // 4 * tiling.fragments
        operand_loads = tiling.warps * tiling.slices
        terms, copies = tiling.splits, 1
        results = tiling.fragments // tiling.slices
    received = rows * tiling.blocks * tiling.own_vectors * copies
    overflow = tiling.fragments - tiling.in_registers
    return {
        tiling.exchange: 1,
        "Cluster vectors": received if tiling.exchange == "Cluster" else 0,
        "Mailbox vectors": received if tiling.exchange == "Mailbox" else 0,
        "polls": divide_up(tiling.inbox_vectors, tiling.threads) if tiling.exchange == "Mailbox" else 0,
        "products": products * (1.5 if problem.parts == 2 else 1),
        "operand loads beside weights" if overflow else "operand loads": operand_loads,
        "weight loads": tiling.warps * overflow,
        "results": results,
        "cells": divide_up(rows * tiling.units, 128) * problem.parts,
        "terms": terms,
        "half-warp scales": problem.stored_bytes == 4 and tiling.backward and tiling.units % 32 != 0,
        "warps": tiling.warps,
    }


def cudnn_step(problem: Problem, batch: int, directions: int, multiprocessors: int) -> float:
    """Forward: two launches, a product that reads W_hh from L2, and the cell."""
    weights = problem.gates * problem.hidden**2
    product = weights * (1.9e-4 * problem.stored_bytes + batch * _CUDNN_MULTIPLY[problem.precision])
    cells = 1.5e-3 * problem.stored_bytes * batch * problem.hidden
    return 5300 + directions * (product + cells) * _MEASURED_ON / multiprocessors
