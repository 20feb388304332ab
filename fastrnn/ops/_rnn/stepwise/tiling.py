"""The tiles of a step's kernels, as measured on Hopper. Those that other cards get fit 99 KB of shared memory."""

import math
from typing import Literal, NamedTuple

from ..chip import Chip
from ..passes import Sizes
from ..tiling import VECTOR, Problem, divide_up


class Tiling(NamedTuple):
    rows: int  # Sequences
    units: int
    warps: int
    depth: int = 0  # Bytes of a row that one turn of a product takes
    stages: int = 1
    splits: int = 1  # Of a product's terms, among the warps
    registers: int | None = None  # The most for a thread

    def programs(self, hidden: int, batch: int, directions: int) -> int:
        return directions * divide_up(batch, self.rows) * divide_up(hidden, self.units)


Operands = Literal["vectors", "given", "staged", "multiplied"]


def operands(chip: Chip, problem: Problem, sizes: Sizes) -> Operands:
    """What forward's kernel gets. A few sequences are multiplied as vectors, without tensor cores. Small tiles read the
    weights again for each 16 sequences, and ragged rows slowly, which soon costs more than to copy them. For a single
    step, large weights are not worth a copy either, and cuBLAS multiplies, unless it would crawl through ragged rows.
    """
    if sizes.steps > 1:
        return "staged"
    (_, precision, hidden), batch = problem, sizes.sequences
    is_ragged = _is_ragged(problem, max(hidden, sizes.x[-1]))  # The longer rows take most of the time.
    if batch <= (4 if is_ragged or problem.stored_bytes == 4 else 2):
        return "vectors"
    if _is_small(problem, sizes) or (batch <= 16 and not is_ragged) or _in_one_wave(chip, problem, sizes):
        return "given"
    if precision == "tf32":
        is_large = hidden > (1024 if batch >= 256 else 768) and not (is_ragged and batch > 64)
    elif precision == "fp32":  # Three products on tensor cores repay the copy only for many sequences.
        is_large = batch <= 256
    else:  # Our tiles are slower on rows that do not start on cache lines.
        is_large = hidden > (512 if hidden % 64 else 1024) and not is_ragged
    return "multiplied" if is_large else "staged"


def _is_ragged(problem: Problem, length: int) -> bool:
    return length * problem.stored_bytes % VECTOR > 0


def _is_small(problem: Problem, sizes: Sizes) -> bool:
    terms = sizes.sequences * problem.hidden * (problem.hidden + sizes.x[-1])
    return terms <= (30_000_000 if problem.precision == "fp32" else 1 << 23)


def _in_one_wave(chip: Chip, problem: Problem, sizes: Sizes) -> Tiling | None:
    """The narrowest tile of a single step that has a multiprocessor to itself, and so room to load far ahead."""
    hidden, batch, tilings = problem.hidden, sizes.sequences, []
    if _is_ragged(problem, hidden) or _is_ragged(problem, sizes.x[-1]):
        return None
    if problem.precision == "tf32" and batch > 16 and not _is_small(problem, sizes):
        tilings = [Tiling(32, 8, 4, 256, 6)]
    elif problem.stored_bytes == 2 and chip.architecture == 90:
        tilings = [Tiling(64, 8, 4, 256, 4), Tiling(64, 16, 4, 256, 5)]
        if hidden <= (768 if hidden % 64 else 1024):
            tilings.append(Tiling(64, 32, 4, 128, 6))
    return next((t for t in tilings if t.programs(hidden, batch, sizes.directions) <= chip.multiprocessors), None)


def forward(chip: Chip, problem: Problem, sizes: Sizes, operands: Operands) -> Tiling:
    hidden, batch = problem.hidden, sizes.sequences

    def waves(tiling: Tiling) -> float:
        return tiling.programs(hidden, batch, sizes.directions) / chip.multiprocessors

    if operands == "vectors":
        rows, warps = (batch, 4) if batch <= 2 else (4, 2)
        return Tiling(rows, 1, warps, 32 * warps * VECTOR)
    if operands == "given":
        return _in_one_wave(chip, problem, sizes) or Tiling(16, 4 if hidden <= 1536 else 8, 4, 128, 4, splits=4)
    if operands == "multiplied":
        return Tiling(2, 64, 4) if batch <= 128 else Tiling(4, 64, 2)
    usual, largest = Tiling(64, 32, 4, 128, 3), Tiling(128, 64, 8, 64, 4)
    if waves(usual) < 0.7:
        return Tiling(64, 16, 4, 128, 4)
    # A long product gains from a tile that loads less from L2, and a short one from several tiles on a multiprocessor.
    if hidden > 512 and batch > 64:
        if sizes.steps > 1 or problem.precision == "fp32":
            return Tiling(128, 32, 8, 128, 3)
        # No later step fills the multiprocessors that a single one's last wave leaves idle.
        if chip.architecture == 90 and not sizes.save and waves(largest) >= 0.9 * math.ceil(waves(largest)):
            return largest
    return usual._replace(registers=168) if waves(usual) > 2 else usual


def backward(hidden: int, is_scaled: bool) -> Tiling:
    units = 1 << (hidden - 1).bit_length()
    units = units if is_scaled else min(units, 512)
    return Tiling(max(1, 256 // units), units, min(max(2, units // 128), 16))
