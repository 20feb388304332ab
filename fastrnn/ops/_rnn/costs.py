"""Estimates of a step's time, in nanoseconds. They only rank choices; no result depends on them."""

from .tiling import VECTOR, Problem, Tiling, divide_up

# For one of each thing that `work` counts: its share of a turn's latency and of the interval between turns, forward
# and then backward. scripts/fit_rnn_costs.py gives this table.
PRICES: dict[str, tuple[float, float, float, float]] = {
    "Cluster": (71, 30, 27, 0),
    "Cluster vectors": (0.885, 0.46, 0.407, 0.323),
    "Mailbox": (541, 2, 427, 43),
    "Mailbox vectors": (0.145, 0.11, 0.274, 0),
    "cell warps": (0, 3.68, 0, 3.49),
    "cells": (41.4, 54, 80.6, 72.3),
    "exact": (167, 153, 56.5, 71),
    "half-warp scales": (0, 0, 61.4, 38.7),
    "operand loads": (1.04, 1.55, 2.03, 2.07),
    "polls": (22.8, 11.3, 24, 28.1),
    "products": (1.8, 1.17, 1.79, 0),
    "ragged vectors": (0, 0, 0.233, 0.406),
    "results": (1.97, 0, 40.1, 4.95),
    "scaled": (10.1, 14.3, 15.6, 0),
    "terms": (15, 20.8, 1.41, 0),
    "trips": (0, 223, 175, 270),
    "turn": (150, 110, 167, 239),
    "vectors past L2": (0, 0, 0, 0.0473),
    "warps": (10.1, 0.108, 2.05, 0),
    "weight loads": (2.11, 2.12, 1.52, 1.29),
}
# The prices were measured on an H100, with this many multiprocessors. cuDNN's in fp32 is from that card's peak rate.
_MEASURED_ON = 132
_CUDNN_MULTIPLY = {"fp16": 3e-6, "bf16": 3e-6, "tf32": 1.1e-5, "fp32": 3.3e-5}


def step(tiling: Tiling, rows: int, tiles: int, teams: int) -> float:
    """A tile's turns follow one another, while those of different tiles overlap."""
    column = 2 * tiling.backward
    counts = work(tiling, rows, tiles * teams).items()
    latency = sum(count * PRICES[name][column] for name, count in counts)
    if tiles == 1:
        return latency
    return max(latency, tiles * sum(count * PRICES[name][column + 1] for name, count in counts))


def work(tiling: Tiling, rows: int, all_tiles: int) -> dict[str, float]:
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
    mailbox_megabytes = all_tiles * tiling.mailbox_vectors * VECTOR * rows / tiling.most_rows / 1e6
    return {
        "turn": 1,
        "Cluster": tiling.exchange == "Cluster",
        "Mailbox": tiling.exchange == "Mailbox",
        "Cluster vectors": received if tiling.exchange == "Cluster" else 0,
        "Mailbox vectors": received if tiling.exchange == "Mailbox" else 0,
        "ragged vectors": received if tiling.exchange == "Cluster" and tiling.units % 32 and tiling.units > 16 else 0,
        "vectors past L2": received * min(max(mailbox_megabytes - 8, 0), 16),
        "polls": tiling.polls,
        "trips": divide_up(tiling.polls, tiling.polls_at_once),
        "products": products * (1.5 if problem.parts == 2 else 1),
        "operand loads": operand_loads,
        "weight loads": tiling.warps * (tiling.fragments - tiling.in_registers),
        "results": results,
        "cells": divide_up(rows * tiling.units, 128),
        "exact": problem.parts == 2,
        "scaled": problem.stored_bytes == 4,
        "terms": 0 if tiling.backward and tiling.polls else terms,
        "half-warp scales": problem.stored_bytes == 4 and tiling.backward and tiling.units % 32 != 0,
        "warps": tiling.warps,
        "cell warps": tiling.cell_warps,
    }


def cudnn_step(problem: Problem, batch: int, directions: int, multiprocessors: int) -> float:
    """Forward: two launches, a product that reads W_hh from L2, and the cell."""
    weights = problem.gates * problem.hidden**2
    product = weights * (1.9e-4 * problem.stored_bytes + batch * _CUDNN_MULTIPLY[problem.precision])
    cells = 1.5e-3 * problem.stored_bytes * batch * problem.hidden
    return 5300 + directions * (product + cells) * _MEASURED_ON / multiprocessors
