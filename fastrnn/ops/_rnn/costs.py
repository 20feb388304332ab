"""Estimates of a step's time, in nanoseconds. They only rank choices; no result depends on them."""

from typing import NamedTuple

from .tiling import VECTOR, Problem, Tiling, divide_up

# For one of each thing that `work` counts: its share of a turn's latency and of the interval between turns, forward
# and then backward. scripts/fit_rnn_costs.py gives this table.
PRICES: dict[str, tuple[float, float, float, float]] = {
    "Cluster": (58.3, 20.3, 28.4, 21.3),
    "Cluster messages": (2.07, 0.983, 0, 0.00336),
    "Cluster ragged": (0.311, 0.412, 0, 0.118),
    "Cluster vectors": (0, 0, 0.415, 0.274),
    "Mailbox": (391, 0, 256, 121),
    "Mailbox blocks": (2.38, 1.96, 6.5, 0),
    "Mailbox ragged": (0, 0, 0.0719, 0.172),
    "Mailbox vectors": (0.079, 0.0341, 0.284, 0.00972),
    "cell threads": (0, 0.656, 0, 0.611),
    "cell warps": (0.0283, 1.41, 0, 4.23),
    "cells": (48.3, 22.8, 86.3, 24),
    "exact": (111, 91.3, 79.1, 98),
    "half-warp scales": (0, 0, 38.6, 46.7),
    "operand loads": (1.06, 1.55, 1.62, 2.51),
    "polls": (14, 17.1, 3.44, 5.24),
    "products": (3.43, 1.49, 1.37, 0),
    "results": (3.91, 3.99, 33.5, 0),
    "scaled": (9.88, 44.2, 5.87, 20),
    "term loads": (2.11, 1.94, 0, 0),
    "trips": (3.89, 96.1, 194, 273),
    "turn": (133, 49.4, 145, 165),
    "vectors past L2": (0, 0, 0.00137, 0.0383),
    "warps": (2.48, 5.44, 5.68, 1.62),
    "weight loads": (1.56, 1.72, 1.89, 1.21),
}
# The prices were measured on an H100, with this many multiprocessors. cuDNN's in fp32 is from that card's peak rate.
MEASURED_ON = 132
CUDNN_MULTIPLY = {"fp16": 3e-6, "bf16": 3e-6, "tf32": 1.1e-5, "fp32": 3.3e-5}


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
    # Vectors in runs that do not fill whole 64-byte packets.
    ragged = received if tiling.own_vectors % 4 else 0
    mailbox_megabytes = all_tiles * tiling.mailbox_vectors * VECTOR * rows / tiling.most_rows / 1e6
    return {
        "turn": 1,
        "Cluster": tiling.exchange == "Cluster",
        "Mailbox": tiling.exchange == "Mailbox",
        "Cluster vectors": received if tiling.exchange == "Cluster" else 0,
        "Mailbox vectors": received if tiling.exchange == "Mailbox" else 0,
        "Cluster messages": rows * tiling.blocks * copies if tiling.exchange == "Cluster" else 0,
        "Mailbox blocks": tiling.blocks if tiling.exchange == "Mailbox" else 0,
        "Cluster ragged": ragged if tiling.exchange == "Cluster" and tiling.units > 16 else 0,
        "Mailbox ragged": ragged if tiling.exchange == "Mailbox" else 0,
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
        "cell threads": rows * tiling.units,
        "term loads": 0 if tiling.backward and tiling.polls else terms * rows * tiling.units / 32,
        "half-warp scales": problem.stored_bytes == 4 and tiling.backward and tiling.units % 32 != 0,
        "warps": tiling.warps,
        "cell warps": tiling.cell_warps,
    }


def cudnn_step(
    problem: Problem, batch: int, directions: int, multiprocessors: int, weights: int = 0, launches: int = 2
) -> float:
    """Forward: a product that reads W_hh from L2, and the cell. Other cells give their own weights and launches."""
    weights = weights or problem.gates * problem.hidden**2
    product = weights * (1.9e-4 * problem.stored_bytes + batch * CUDNN_MULTIPLY[problem.precision])
    cells = 1.5e-3 * problem.stored_bytes * batch * problem.hidden
    return 2650 * launches + directions * (product + cells) * MEASURED_ON / multiprocessors


class WideBatch(NamedTuple):
    """A step of one pass, with its share of the products over all steps. Fitted to 21 sizes on an H100."""

    problem: Problem
    sequences: int  # In all directions
    inputs: int
    backward: bool
    multiprocessors: int

    def persistent(self, step_ns: float) -> float:
        if not self.backward:
            return 1.23 * step_ns + self._cells(0.002 * self.problem.stored_bytes) + self._input_product()
        return 1.13 * step_ns + self._gradients(is_scaled=False)

    def wide(self, step_ns: float, directions: int, steps: int) -> float:
        rest = self._gradients(is_scaled=True) if self.backward else self._input_product()
        return directions * ((1.09 if self.backward else 1.16) * step_ns + 7400 / steps) + rest

    def stepwise(self, saves: bool) -> float:
        (_, _, hidden), size = self.problem, self.problem.stored_bytes
        if self.backward:
            return 5350 + 3.4 * hidden + self._cells(0.0035 * size, 3.6e-6 * hidden) + self._gradients(is_scaled=True)
        terms = hidden + self.inputs
        whole = 1490 + 0.76 * terms + self._cells(6.4e-4 * size * (7 if saves else 1), 4.2e-6 * terms)
        return whole * (1.7 if hidden % 4 else 1)  # Its accesses are then no vectors.

    def _input_product(self) -> float:
        each = 5.2e-6 if self.problem.precision == "tf32" else 3.3e-7
        return self._cells(0, each * self.inputs + 2.1e-4 * self.problem.stored_bytes)

    def _gradients(self, is_scaled: bool) -> float:
        prices = (
            (0.01, 1.5e-6) if self.problem.precision != "tf32" else (0.014, 2.9e-6) if is_scaled else (0.023, 4.6e-6)
        )
        return self._cells(prices[0], prices[1] * (2 * self.inputs + self.problem.hidden))

    def _cells(self, each: float, each_gate: float = 0) -> float:
        cells = self.sequences * self.problem.hidden * MEASURED_ON / self.multiprocessors
        return cells * (each + self.problem.gates * each_gate)
