"""The tiles of a step's kernels."""

from typing import NamedTuple

from ..chip import Chip
from ..tiling import Problem, divide_up


class Tiling(NamedTuple):
    rows: int  # Sequences
    units: int
    depth: int  # Bytes of a row that one turn of a product takes
    warps: int
    stages: int
    pieces: int = 1  # In which backward goes through the units
    registers: int | None = None  # The most for each thread, so that several programs share a multiprocessor
    prefetches: bool = True
    overlaps: bool = True

    def programs(self, hidden: int, batch: int, directions: int) -> int:
        return directions * divide_up(batch, self.rows) * divide_up(hidden, self.units)


def choose(chip: Chip, problem: Problem, backward: bool, batch: int, directions: int, is_single: bool) -> Tiling:
    if is_single and batch <= 32:
        return Tiling(16, 16 if backward else 4, 512, 4, 4)
    return Tiling(64, 64, 128, 4, 4, 2) if backward else Tiling(64, 32, 128, 4, 3)
