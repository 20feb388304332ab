"""The products of products.py, on copies of their operands that suit cuBLAS better.

Its quick kernels need rows of whole 16-byte vectors, and take two to seven times as long without. In tf32, Hopper's
also need the summed axis of the right operand to be contiguous. Both weights' gradients come from one product, since
either alone may have too few tiles to fill the GPU.
"""

from collections.abc import Sequence

from torch import Tensor

from .._runtime import cublas
from . import products
from .copying import Copies, Copy
from .products import Operands, Stream
from .tiling import VECTOR, round_up

# Below these, the copies take as long as they save. Work counts the multiplications of both weights' gradients.
_LEAST_TO_PAD = 128, 1 << 28  # tokens and work
_LEAST_TO_TRANSPOSE = 1024, 1 << 32
# Rows that start on cache lines are up to a quarter quicker again.
_LINE = 128
# cuBLAS's transposed tf32 kernels do not split a long sum, though its result may have too few tiles to fill the GPU.
_SPLITS, _LEAST_TO_SPLIT, _MOST_TO_SPLIT = 8, 1 << 14, 1 << 20  # tokens, and elements of the result


def gates(of: Operands) -> "Gates | products.Gates":
    return Gates(of) if _pads(of, of.inputs, of.width) else products.Gates(of)


def gradients(
    of: Operands, architecture: int
) -> tuple["InputGradient | products.InputGradient", "WeightGradients | products.WeightGradients"]:
    transposes = architecture == 90 and of.problem.precision == "tf32"
    always = transposes and _reaches(of, _LEAST_TO_TRANSPOSE)
    # dz is too large to copy, so it must be aligned as it is.
    possible = _whole(of, 4 * of.problem.hidden) == 4 * of.problem.hidden
    for_input = possible and (always or _pads(of, of.inputs, of.width))
    for_weights = possible and (always or _pads(of, of.inputs, of.problem.hidden))
    return (
        InputGradient(of, transposes) if for_input else products.InputGradient(of),
        WeightGradients(of, transposes) if for_weights else products.WeightGradients(of),
    )


def dz_rows(tokens: int) -> int:
    """For each direction. A sum over tokens may run on until its parts are whole vectors, over rows that it zeroes."""
    return round_up(tokens, _SPLITS * VECTOR // 4)


class Gates:
    def __init__(self, of: Operands) -> None:
        precision, size = of.problem.precision, of.problem.stored_bytes
        width, inputs, stride = _whole(of, of.width), _whole(of, of.inputs), _stride(of, of.inputs)
        x = Copy(of.inputs, stride, (of.tokens, of.inputs), (of.tokens, inputs))
        w_ih = Copy(of.inputs, stride, (of.width, of.inputs), (width, inputs))
        self._stage = Copies([x, *[w_ih] * of.directions], precision, of.device)
        self._elements = (of.tokens + of.directions * width) * stride
        self._weights = [(of.tokens + direction * width) * stride * size for direction in range(of.directions)]
        self._multiply = cublas.Product(precision, "NT", (of.tokens, width, inputs), (stride, stride, of.row))

    def __call__(self, stream: Stream, like: Tensor, x: int, w_ih: Sequence[int], rows: Sequence[int]) -> None:
        scratch = like.new_empty(self._elements)
        start = scratch.data_ptr()
        weights = [start + offset for offset in self._weights]
        self._stage(stream, (x, start), *zip(w_ih, weights, strict=True))
        for own, out in zip(weights, rows, strict=True):
            self._multiply(start, own, out)


class InputGradient:
    def __init__(self, of: Operands, transposes: bool) -> None:
        precision, width, inputs = of.problem.precision, _whole(of, of.width), _whole(of, of.inputs)
        w_ih = _staging(of, of.inputs, (of.width, of.inputs), (width, inputs), transposes)
        self._stage = Copies([w_ih] * of.directions, precision, of.device)
        self._elements = w_ih.padded[0] * w_ih.to_stride
        self._bytes = self._elements * of.problem.stored_bytes
        stride, self._padded_elements, self._unstage = of.inputs, 0, None
        if inputs > of.inputs:
            stride, shape = _stride(of, inputs), (of.tokens, of.inputs)
            self._padded_elements = of.tokens * stride
            self._unstage = Copies([Copy(stride, of.inputs, shape, shape)], precision, of.device)
        strides = 4 * of.problem.hidden, w_ih.to_stride, stride
        self._multiply = cublas.Product(precision, "NT" if transposes else "NN", (of.tokens, inputs, width), strides)

    def __call__(self, stream: Stream, like: Tensor, dz: Sequence[int], w_ih: Sequence[int]) -> Tensor:
        dx, scratch = like.new_empty(like.shape), like.new_empty(len(dz) * self._elements + self._padded_elements)
        *weights, padded = [scratch.data_ptr() + index * self._bytes for index in range(len(dz) + 1)]
        self._stage(stream, *zip(w_ih, weights, strict=True))
        for direction, own in enumerate(dz):
            self._multiply(own, weights[direction], padded if self._unstage else dx.data_ptr(), add=direction > 0)
        if self._unstage:
            self._unstage(stream, (padded, dx.data_ptr()))
        return dx


class WeightGradients:
    """dzᵀ·[x, old h], from which the two are cut."""

    def __init__(self, of: Operands, transposes: bool) -> None:
        (_, precision, hidden), size = of.problem, of.problem.stored_bytes
        sums, both, tokens = 4 * hidden, _whole(of, of.inputs + hidden), dz_rows(of.tokens) if transposes else of.tokens
        stride, out_stride = _stride(of, tokens if transposes else both), _stride(of, both)
        copies = [
            _staging(of, of.inputs, (of.tokens, of.inputs), (tokens, of.inputs), transposes),
            _staging(of, of.row, (of.tokens, hidden), (tokens, both - of.inputs), transposes),
        ]
        zeros = Copy(0, sums, (0, 0), (tokens - of.tokens, sums))
        self._stage = Copies([*[copy._replace(to_stride=stride) for copy in copies], zeros], precision, of.device)
        self._old_h, self._past_dz = of.inputs * (stride if transposes else 1) * size, of.tokens * sums * size
        splits = _SPLITS if transposes and tokens >= _LEAST_TO_SPLIT and sums * both <= _MOST_TO_SPLIT else 1
        self._operand, self._product = (both if transposes else tokens) * stride, (splits, sums * out_stride)
        form, terms = "TT" if transposes else "TN", tokens // splits
        parts = splits, terms * sums, terms, sums * out_stride
        self._multiply = cublas.Product(precision, form, (sums, both, terms), (sums, stride, out_stride), parts)

        self._shapes = of.weight_shapes
        pieces = [self._shapes[0], *[(rows, hidden) for rows, _, _ in of.stretches]]
        self._unstage = Copies([Copy(out_stride, shape[1], shape, shape) for shape in pieces], precision, of.device)
        self._stretches = [
            ((column * out_stride + of.inputs) * size, row * hidden * size) for _, column, row in of.stretches
        ]

    def __call__(self, stream: Stream, like: Tensor, dz: int, x: int, old_h: int) -> list[Tensor]:
        operand, product = like.new_empty(self._operand), like.new_empty(self._product)
        start = operand.data_ptr()
        self._stage(stream, (x, start), (old_h, start + self._old_h), (0, dz + self._past_dz))
        self._multiply(dz, start, product.data_ptr())
        del operand
        if self._product[0] > 1:
            product = product.sum(0)
        out = product.data_ptr()
        dw_ih, dw_hh = found = [like.new_empty(*shape) for shape in self._shapes]
        of_h = [(out + source, dw_hh.data_ptr() + target) for source, target in self._stretches]
        self._unstage(stream, (out, dw_ih.data_ptr()), *of_h)
        return found


def _reaches(of: Operands, least: tuple[int, int]) -> bool:
    return of.tokens >= least[0] and of.tokens * of.width * (of.inputs + of.problem.hidden) >= least[1]


def _pads(of: Operands, *lengths: int) -> bool:
    """fp32 runs without tensor cores, and gains nothing."""
    ragged = any(_whole(of, length) > length for length in lengths)
    return ragged and of.problem.precision != "fp32" and _reaches(of, _LEAST_TO_PAD)


def _whole(of: Operands, length: int) -> int:
    return round_up(length, VECTOR // of.problem.stored_bytes)


def _stride(of: Operands, length: int) -> int:
    """Short rows would waste too much of their last line."""
    line = _LINE // of.problem.stored_bytes
    return round_up(length, line) if length > 4 * line else _whole(of, length)


def _staging(of: Operands, stride: int, shape: tuple[int, int], padded: tuple[int, int], transposes: bool) -> Copy:
    """Shapes are the source's."""
    if transposes:
        shape, padded = shape[::-1], padded[::-1]
    return Copy(stride, _stride(of, padded[1]), shape, padded, transposes)
