"""Which kernels take a plain LSTM or GRU layer: the persistent ones, the stepwise ones, or cuDNN's."""

import functools
import sys

import torch

from .._runtime.backend import Backend, can_launch_triton, fallback
from .._runtime.private import assume_constant_result
from . import chip, plan, precision
from .passes import Sizes
from .stepwise import tiling as stepwise_tiling
from .tiling import Problem

_EXCHANGES = {"Local": "one block", "Cluster": "cluster", "Mailbox": "cooperative"}
_NEVER = sys.maxsize


def backend(
    cell: str, device: torch.device, dtype: torch.dtype, hidden: int, batch: int, directions: int, steps: int
) -> Backend:
    if torch.compiler.is_compiling():
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        # The batch size may be symbolic, so the compiler is left a comparison or two to guard.
        largest, least = _range(cell, device, dtype, hidden, directions, statically_known_true(steps == 1))
        if least <= largest + 1 or batch <= largest or batch >= least:
            return Backend(True, "cuda")
        return fallback("outside the kernels' range")
    found = chip.describe(device)
    if isinstance(found, str):
        return fallback(found)
    if dtype not in precision.DTYPES:
        return fallback(str(dtype).removeprefix("torch."))
    problem = Problem(cell, precision.current(dtype), hidden)
    if is_stepwise(device, problem, batch, directions, steps):
        is_scaled = problem.precision == "tf32" and stepwise_tiling.is_staged(problem, steps, batch)
        remark = precision.remark(problem.precision) * is_scaled
        return Backend(True, f"cuda ({'one step' if steps == 1 else 'wide batch'}, in Triton{remark})")
    return _persistent(found, problem, batch, directions)


def is_wide(device: torch.device, problem: Problem, sizes: Sizes, is_backward: bool) -> bool:
    return False


def is_stepwise(device: torch.device, problem: Problem, batch: int, directions: int, steps: int) -> bool:
    if steps > 1 and batch < plan.LEAST_WIDE:  # The estimates take a tenth of a second.
        return False
    return batch >= _least_batch(device, problem, directions, steps == 1) and can_launch_triton(device)


def _least_batch(device: torch.device, problem: Problem, directions: int, is_single: bool) -> int:
    found = chip.describe(device)
    return _NEVER if isinstance(found, str) else 1 if is_single else plan.least_wide_batch(found, problem, directions)


@functools.lru_cache(maxsize=4096)
def _persistent(found: chip.Chip, problem: Problem, batch: int, directions: int) -> Backend:
    largest = plan.largest_batch(found, problem, directions)
    if largest == 0:
        return fallback("weights too large for the chip")
    if batch > largest:
        return fallback(f"cuDNN suits batches above {largest} at this size")
    chosen = [plan.best(found, problem, backward, batch, directions) for backward in (False, True)]
    kinds = dict.fromkeys(_EXCHANGES[each.tiling.exchange] for each in chosen if each is not None)
    return Backend(True, f"cuda ({', '.join(kinds)}{precision.remark(problem.precision)})")


@assume_constant_result
def _range(
    cell: str, device: torch.device, dtype: torch.dtype, hidden: int, directions: int, is_single: bool
) -> tuple[int, int]:
    """The persistent kernels' largest batch, and the stepwise ones' least."""
    found = chip.describe(device)
    if isinstance(found, str) or dtype not in precision.DTYPES:
        return 0, _NEVER
    problem = Problem(cell, precision.current(dtype), hidden)
    least = _least_batch(device, problem, directions, is_single) if can_launch_triton(device) else _NEVER
    return plan.largest_batch(found, problem, directions), least
