"""The tiles of a step's kernels, as measured on Hopper. Cards with 99 KB of shared memory can run them too."""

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


def operands(problem: Problem, sizes: Sizes) -> Operands:
    """What forward's kernel gets. A few sequences are multiplied as vectors, without tensor cores. Small tiles read the
    weights again for each 16 sequences, and ragged rows slowly, which soon costs more than to copy them. For a single
    step, large weights are not worth a copy either, and cuBLAS multiplies, unless it would crawl through ragged rows.
    """
    if sizes.steps > 1:
        return "staged"
    (_, precision, hidden), batch, inputs = problem, sizes.sequences, sizes.x[-1]
    is_ragged = max(hidden, inputs) * problem.stored_bytes % VECTOR > 0
    if batch <= (4 if is_ragged or problem.stored_bytes == 4 else 2):
        return "vectors"
    is_small = batch * hidden * (hidden + inputs) <= (1 << 27 if precision == "fp32" else 1 << 23)
    if is_small or (batch <= 16 and not is_ragged):
        return "given"
    is_large = hidden > 512 if precision == "tf32" else precision != "fp32" and hidden > 1024 and batch > 64
    return "multiplied" if is_large and not (is_ragged and batch > 64) else "staged"


def forward(chip: Chip, problem: Problem, batch: int, directions: int, operands: Operands) -> Tiling:
    if operands == "vectors":
        rows, warps = (batch, 4) if batch <= 2 else (4, 2)
        return Tiling(rows, 1, warps, 32 * warps * VECTOR)
    if operands != "staged":
        return Tiling(16, 4, 4, 128, 4, splits=4) if operands == "given" else Tiling(4, 64, 2)
    usual = Tiling(64, 32, 4, 128, 3)
    each = usual.programs(problem.hidden, batch, directions) / chip.multiprocessors
    if each < 0.7:
        return Tiling(64, 16, 4, 128, 4)
    # A long product gains from a tile that loads less from L2, and a short one from several tiles on a multiprocessor.
    if problem.hidden > 512 and batch > 64:
        return Tiling(128, 32, 8, 128, 3)
    return usual._replace(registers=168) if each > 2 else usual


def backward(hidden: int, is_scaled: bool) -> Tiling:
    units = 1 << (hidden - 1).bit_length()
    units = units if is_scaled else min(units, 512)
    return Tiling(max(1, 256 // units), units, min(max(2, units // 128), 16))
