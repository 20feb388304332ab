"""A product over all tokens, on copies of the matrices where cuBLAS is much quicker so. staged.py has the reasons."""

import torch
from torch import Tensor

from ..._runtime import cublas, driver
from ..copying import Copies, Copy
from ..tiling import VECTOR, round_up

# Multiplications below which the copies take as long as they save
_LEAST_TO_PAD, _LEAST_TO_TRANSPOSE = 1 << 27, 1 << 31
_ALIGNMENT = 256


class Product:
    """As cublas.Product, and it allocates `like` a tensor."""

    def __init__(
        self,
        form: str,
        shape: tuple[int, int, int],
        strides: tuple[int, int, int],
        precision: str,
        dtype: torch.dtype,
        device: torch.device,
        architecture: int,
    ) -> None:
        size, work = dtype.itemsize, shape[0] * shape[1] * shape[2]
        transposes = architecture == 90 and precision == "tf32" and form[1] == "N" and work >= _LEAST_TO_TRANSPOSE
        whole = VECTOR // size if precision != "fp32" and work >= _LEAST_TO_PAD else 1
        form = form[0] + ("T" if transposes else form[1])
        # Each matrix's rows and columns as cuBLAS gets it, by their places in `shape`
        axes = (2, 0) if form[0] == "T" else (0, 2), (1, 2) if form[1] == "T" else (2, 1), (0, 1)
        contiguous = {columns for _, columns in axes}
        m, n, k = padded = [round_up(shape[axis], whole if axis in contiguous else 1) for axis in range(3)]

        self._offsets: dict[int, int] = {}  # In the scratch memory, of the matrices that are copied
        copies, new_strides, end = {}, list(strides), 0
        for index, (rows, columns) in enumerate(axes):
            own, wanted = (shape[rows], shape[columns]), (padded[rows], padded[columns])
            turns = transposes and index == 1
            if turns or own != wanted or strides[index] % whole:
                new_strides[index], self._offsets[index] = wanted[1], end
                end += round_up(wanted[0] * wanted[1] * size, _ALIGNMENT)
                staging = Copy(strides[index], wanted[1], own, wanted, turns)
                copies[index] = staging if index < 2 else Copy(wanted[1], strides[index], own, own)
        result = copies.pop(2, None)
        self._operands, self._elements = list(copies), end // size
        self._stage = Copies(list(copies.values()), precision, device) if copies else None
        self._unstage = Copies([result], precision, device) if result else None
        self._multiply = cublas.Product(precision, form, (m, n, k), (new_strides[0], new_strides[1], new_strides[2]))

    def __call__(self, like: Tensor, left: int, right: int, out: int) -> None:
        if not self._offsets:
            self._multiply(left, right, out)
            return
        scratch, stream, given = like.new_empty(self._elements), driver.current_stream(like.device), [left, right, out]
        used = given.copy()
        for index, offset in self._offsets.items():
            used[index] = scratch.data_ptr() + offset
        if self._stage:
            self._stage(stream, *[(given[index], used[index]) for index in self._operands])
        self._multiply(used[0], used[1], used[2])
        if self._unstage:
            self._unstage(stream, (used[2], out))
