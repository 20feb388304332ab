"""A Triton launch whose sizes are settled, for operations so short that the host's time matters."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .private import current_raw_stream, launch_compiled


def floats(tensor: Tensor | None) -> Tensor | None:
    """Triton has no complex numbers, so they go in as interleaved pairs."""
    return torch.view_as_real(tensor) if tensor is not None and tensor.is_complex() else tensor


def on_grid(kernel: Any, *grid: int) -> Callable[..., Any]:
    """`kernel[grid]`. Triton is to stop fusing products with sums unless asked, which would cost speed and accuracy."""
    return functools.partial(kernel[grid], enable_fp_fusion=True)


class Launch:
    """Calls `kernel(*tensors, *scalars)`. Keep one for each device, which must be the current one at a call.

    Triton finds the compiled kernel anew from all the arguments at every launch. Here only the tensors can change,
    and of those it specialises on the dtype and the 16-byte alignment alone.
    """

    def __init__(self, kernel: Any, programs: int, *scalars: Any, **options: Any) -> None:
        self.programs = programs
        self._kernel, self._scalars, self._options = kernel, scalars, options
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, first: Tensor, *others: Tensor | None) -> None:
        self._run([self._scalars], (first, *others))

    def steps(self, count: int, *tensors: Any) -> None:
        """Launches it with 0, 1, ... for its first scalar, on which the kernel must not specialise."""
        self._run([(step, *self._scalars[1:]) for step in range(count)], tensors)

    def _run(self, launches: list[tuple[Any, ...]], tensors: tuple[Any, ...]) -> None:
        pointers = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        key = (*[None if x is None else x.dtype for x in tensors], *[pointer and pointer % 16 for pointer in pointers])
        compiled = self._compiled.get(key)
        for scalars in launches:
            if compiled is None:  # Always so in the interpreter, which returns nothing to keep.
                compiled = on_grid(self._kernel, self.programs)(*map(floats, tensors), *scalars, **self._options)
                self._compiled[key] = compiled
            else:
                launch_compiled(compiled, self.programs, current_raw_stream(tensors[0].get_device()), pointers, scalars)
