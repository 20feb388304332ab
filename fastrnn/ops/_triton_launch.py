"""A Triton launch whose sizes are settled, for operations so short that the host's time matters."""

from typing import Any

from torch import Tensor


class Launch:
    """Calls `kernel(*tensors, *scalars)`. Keep one for each device, which must be the current one at a call.

    Triton finds the compiled kernel anew from all the arguments at every launch. Here only the tensors can change,
    and of those it specialises on the dtype and the 16-byte alignment alone.
    """

    def __init__(self, kernel: Any, programs: int, *scalars: Any, **options: Any) -> None:
        self.programs = programs
        self._kernel, self._scalars, self._options = kernel, scalars, options
        self._compiled: dict[tuple[object, ...], Any] = {}

    def __call__(self, *tensors: Tensor) -> None:
        pointers = [tensor.data_ptr() for tensor in tensors]
        key = (*[tensor.dtype for tensor in tensors], *[pointer % 16 for pointer in pointers])
        if run := self._compiled.get(key):
            run(*pointers, *self._scalars)
        elif compiled := self._kernel[(self.programs,)](*tensors, *self._scalars, **self._options):
            self._compiled[key] = compiled[self.programs, 1, 1]  # The interpreter returns nothing to keep.
