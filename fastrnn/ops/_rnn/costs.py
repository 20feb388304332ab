"""Estimates of a step's time, in a multiprocessor's cycles. They only rank choices; no result depends on them."""

from .tiling import VECTOR, Problem, Tiling, divide_up

# From a send until the data can be read, if the block has nothing else to do.
_LATENCY = {"Local": 0, "Cluster": 450, "Mailbox": 700}


def step(tiling: Tiling, rows: int, tiles: int) -> float:
    """One tile's messages travel while the block works on its other tiles."""
    busy = _turn(tiling, rows)
    return max(tiles * busy, busy + _LATENCY[tiling.exchange])


def _turn(tiling: Tiling, rows: int) -> float:
    problem = tiling.problem
    # Each quarter of a multiprocessor has its own tensor core and scheduler; all four share one shared memory.
    if tiling.backward:
        products = divide_up(tiling.jobs, 4) * tiling.job_fragments
        operand_loads = tiling.jobs * tiling.job_fragments * problem.stored_bytes / 16
        terms = tiling.blocks * tiling.splits
    else:
        products = tiling.warps // 4 * tiling.fragments
        operand_loads = tiling.warps * tiling.slices
        terms = 4 * tiling.splits
    loads = operand_loads + tiling.warps * (tiling.fragments - tiling.in_registers)
    multiply = max(6 * products * (1.5 if problem.parts == 2 else 1), 4 * loads) + loads

    cell = divide_up(rows * tiling.units, 128) * (110 * problem.parts + 4 * terms)
    received = VECTOR * rows * tiling.blocks * tiling.own_vectors * (tiling.splits if tiling.backward else 1)
    if tiling.exchange == "Mailbox":
        trips = divide_up(tiling.inbox_vectors, 4 * tiling.threads)
        exchange = 500 * trips + received / (16 if tiling.backward else 32)
    else:
        exchange = received / 32 if tiling.exchange == "Cluster" else 0
    return 250 + 10 * tiling.warps + multiply + cell + exchange


def cudnn_step(problem: Problem, batch: int, directions: int, multiprocessors: int) -> float:
    """Two launches, and a product that reads W_hh from L2."""
    weights = directions * problem.gates * problem.hidden**2
    multiplies_a_cycle = {"fp16": 1200, "bf16": 1200, "tf32": 500, "fp32": 90}[problem.precision]
    elementwise = directions * batch * problem.hidden * 12 * problem.stored_bytes / 20
    work = weights * (batch / multiplies_a_cycle + problem.stored_bytes / 30) + elementwise
    return 9000 + work / multiprocessors
