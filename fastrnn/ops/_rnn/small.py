"""A small layer's gradients from dz in one launch. The structure mirrors that of small.cu."""

import struct
from collections.abc import Sequence

from .._runtime import driver
from .._runtime.nvrtc import Macros
from .products import Operands, Stream
from .tiling import SOURCES, Problem, divide_up

_TILE, _TERMS, _MOST_WARPS = 16, 32, 16
# Beyond these, cuBLAS's launches are quicker: the terms of a sum, and the times that a warp takes its 32
_MOST_TERMS, _MOST_TURNS = 2048, 6000
# Elements of dz, by their bytes. Beyond, PyTorch's sum is quicker for the biases alone.
_MOST_SUMMED = {2: 5 << 20, 4: 1 << 20}
_ARGUMENTS = struct.Struct("16P6i")


def suits(of: Operands) -> bool:
    weight_tiles, x_tiles = _tiles(of, wants_dw=True)
    terms = of.tokens, of.directions * of.width
    # A block costs about as much as two more turns.
    turns = sum(tiles * (divide_up(n, _TERMS) + 2) for tiles, n in zip((weight_tiles, x_tiles), terms, strict=True))
    return max(terms) <= _MOST_TERMS and turns <= _MOST_TURNS


def suits_biases(of: Operands) -> bool:
    return of.tokens <= _MOST_TERMS and of.tokens * of.width <= _MOST_SUMMED[of.problem.stored_bytes]


def macros(problem: Problem, warps: int) -> Macros:
    return ("CELL", problem.cell), ("PRECISION", problem.precision), ("WARPS", warps)


class Gradients:
    def __init__(self, of: Operands) -> None:
        self._of, self._warps = of, _MOST_WARPS if of.tokens > 512 else _MOST_WARPS // 2
        self._kernel = driver.kernel(SOURCES / "small.cu", macros(of.problem, self._warps), "gradients", of.device)

    def __call__(self, stream: Stream, given: Sequence[int], x: int, found: Sequence[int], dx: int) -> None:
        """`given` has dz, the old h and w_ih, and `found` the parameters' gradients: two addresses for each."""
        of, (weight_tiles, x_tiles) = self._of, _tiles(self._of, wants_dw=found[0] != 0)
        sizes = of.tokens, of.inputs, of.problem.hidden, of.row, of.directions, weight_tiles
        arguments, threads = _ARGUMENTS.pack(*given, x, *found, dx, *sizes), 32 * self._warps
        self._kernel.launch(stream, arguments, weight_tiles + x_tiles * (dx != 0), threads, 4 * 36 * threads)


def _tiles(of: Operands, wants_dw: bool) -> tuple[int, int]:
    columns = divide_up(1 + wants_dw * (of.inputs + of.problem.hidden), _TILE)
    of_weights = of.directions * divide_up(4 * of.problem.hidden, _TILE) * columns
    return of_weights, divide_up(of.tokens, _TILE) * divide_up(of.inputs, _TILE)
