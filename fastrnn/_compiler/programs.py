"""Chooses between a step's persistent and stepped programs, and makes each when it is first needed."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..ops._rnn import chip
from ..ops._runtime.tf32 import allows_tf32
from . import internals
from .passes.step import Step
from .persistent.kernel import CoreKernel
from .persistent.program import PersistentProgram
from .persistent.scan import Persistent
from .program import Program
from .refusal import Refusal


class Chosen(NamedTuple):
    program: Program
    reason: Refusal | None  # Why it is not the persistent one


class Programs:
    def __init__(self, step: Step) -> None:
        self.step = step
        self._made: dict[bool, Program | Refusal] = {}
        self._chosen = functools.lru_cache(1024)(self._choose)

    def choose(self, sizes: Sequence[int], backend: str) -> Chosen:
        """Raises Refusal."""
        chosen = self._chosen(tuple(sizes), backend, chip.is_shared(self.step.device), allows_tf32("matmul"))
        if isinstance(chosen, Refusal):
            raise chosen.alone()
        return chosen

    def _choose(self, sizes: tuple[int, ...], backend: str, is_shared: bool, _: bool) -> Chosen | Refusal:
        with internals.compiling():
            why_not = "as asked" if backend == "stepped" else chip.SHARED * is_shared
            found = Refusal(why_not) if why_not else self._program(True)
            if isinstance(found, Program):
                found = internals.in_new_thread(functools.partial(_obstacle, found, sizes, backend == "auto")) or found
            if isinstance(found, Program):
                return Chosen(found, None)
            stepped = found if backend == "persistent" else self._program(False)
            return stepped if isinstance(stepped, Refusal) else Chosen(stepped, found)

    def _program(self, is_persistent: bool) -> Program | Refusal:
        if is_persistent not in self._made:
            try:
                self._made[is_persistent] = self._persistent() if is_persistent else Program(self.step)
            except Refusal as refusal:
                self._made[is_persistent] = refusal.alone()
        return self._made[is_persistent]

    def _persistent(self) -> Program:
        if isinstance(found := internals.in_new_thread(lambda: chip.describe(self.step.device)), str):
            raise Refusal(found)
        return PersistentProgram(self.step, found)


def _obstacle(program: Program, sizes: Sequence[int], must_gain: bool) -> Refusal | None:
    found = [scan.kernel(sizes) for scan in program.usual.values() if isinstance(scan, Persistent)]
    kernels = [kernel for kernel in found if isinstance(kernel, CoreKernel)]
    if refusal := next((kernel for kernel in found if isinstance(kernel, Refusal)), None):
        return refusal
    if must_gain and sum(kernel.gain_ns for kernel in kernels) < 0:
        return Refusal(f"it suits a batch of {kernels[0].batch} better at this size")
    return None
