"""The tiles of a step's kernels."""

from typing import NamedTuple

from ..chip import Chip
from ..tiling import Problem, divide_up


class Tiling(NamedTuple):
    rows: int  # Sequences
    units: int
    warps: int
    depth: int = 0  # Bytes of a row that one turn of a product takes
    stages: int = 1
    splits: int = 1  # Of a product's terms, among the warps
    registers: int | None = None  # The most for each thread, so that several programs share a multiprocessor
    prefetches: bool = False

    def programs(self, hidden: int, batch: int, directions: int) -> int:
        return directions * divide_up(batch, self.rows) * divide_up(hidden, self.units)


_LARGE = Tiling(128, 32, 8, 128, 3), Tiling(128, 16, 8, 128, 4)


def is_staged(problem: Problem, steps: int, batch: int) -> bool:
    return steps > 1 or batch > 64


def forward(chip: Chip, problem: Problem, batch: int, directions: int, is_staged: bool) -> Tiling:
    if not is_staged:
        return Tiling(16, 4, 4, 128, 4, 4, None, True)
    # A larger tile loads less from L2, so long as nearly every multiprocessor gets one.
    sizes = problem.hidden, batch, directions
    return next((x for x in _LARGE if x.programs(*sizes) >= 0.9 * chip.multiprocessors), Tiling(64, 16, 4, 128, 4))


def backward(hidden: int, is_scaled: bool) -> Tiling:
    units = 1 << (hidden - 1).bit_length()
    units = units if is_scaled else min(units, 512)
    return Tiling(max(1, 512 // units), units, min(max(4, units // 128), 16))
