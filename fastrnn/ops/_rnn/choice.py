"""Which kernels take each pass of a plain LSTM or GRU layer, or whether cuDNN's do."""

import functools
import sys
from collections.abc import Hashable
from typing import Literal

import torch

from .._runtime.backend import Backend, can_launch_triton, fallback
from .._runtime.private import assume_constant_result
from . import chip, costs, plan, precision, wide
from .generated import plan as generated_plan
from .passes import Sizes
from .stepwise import tiling as stepwise_tiling
from .tiling import Problem

Kind = Literal["persistent", "wide", "stepwise"]
_EXCHANGES = {"Local": "one block", "Cluster": "cluster", "Mailbox": "cooperative"}
_NEVER = sys.maxsize
# In 16 bits cuDNN's larger products are faster. In tf32 a program of backward has all the units in registers.
_MOST_STEPWISE_UNITS = {"fp16": 1024, "bf16": 1024, "tf32": 4096, "fp32": 0}


def backend(cell: str, device: torch.device, dtype: torch.dtype, hidden: int, directions: int, *shape: int) -> Backend:
    """`shape` is the steps, the sequences, the inputs, and whether they are packed."""
    steps, batch, inputs, is_packed = shape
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
    if steps > 1 and batch < plan.LEAST_WIDE:
        return _label(found, problem, batch, directions, "persistent", "persistent")
    x = (steps * batch, inputs) if is_packed else (steps, batch, inputs)
    sizes = Sizes(cell, x, (problem.gates * hidden, hidden), directions, steps, batch, torch.is_grad_enabled())
    if steps == 1 and can_launch_triton(device):
        is_scaled = problem.precision == "tf32" and stepwise_tiling.operands(found, problem, sizes) == "staged"
        return Backend(True, f"cuda (one step, in Triton{precision.remark(problem.precision) * is_scaled})")
    kinds = [kind(device, problem, sizes, is_backward) for is_backward in (False, True)[: 1 + sizes.save]]
    return _label(found, problem, batch, directions, *kinds)


def circumstances(device: torch.device, dtype: torch.dtype) -> Hashable:
    """What `backend` goes by besides its arguments, outside the compiler."""
    return chip.describe(device), precision.current(dtype), torch.is_grad_enabled()


def kind(device: torch.device, problem: Problem, sizes: Sizes, is_backward: bool) -> Kind:
    """They all save the same, so each pass has its own choice."""
    found = chip.describe(device)
    if isinstance(found, str) or (sizes.steps > 1 and sizes.sequences < plan.LEAST_WIDE):
        return "persistent"
    if not can_launch_triton(device) or (sizes.steps > 1 and problem.hidden > _MOST_STEPWISE_UNITS[problem.precision]):
        return "persistent"
    return "stepwise" if sizes.steps == 1 else _quickest(found, problem, sizes, is_backward)


@functools.lru_cache(maxsize=4096)
def _quickest(found: chip.Chip, problem: Problem, sizes: Sizes, is_backward: bool) -> Kind:
    batch, directions = sizes.sequences, sizes.directions
    estimate = costs.WideBatch(problem, batch * directions, sizes.x[-1], is_backward, found.multiprocessors)
    estimates: dict[Kind, float] = {"stepwise": estimate.stepwise(sizes.save)}
    is_in_range = batch <= plan.largest_batch(found, problem, directions)
    if is_in_range and (chosen := plan.best(found, problem, is_backward, batch, directions)):
        estimates["persistent"] = estimate.persistent(chosen.step_ns)
    if len(sizes.x) == 3 and (layout := wide.layout(found, problem, sizes, is_backward)):
        estimates["wide"] = estimate.wide(generated_plan.step_ns(found, layout, batch), directions, sizes.steps)
    return min(estimates, key=estimates.__getitem__)


@functools.lru_cache(maxsize=4096)
def _label(found: chip.Chip, problem: Problem, batch: int, directions: int, *kinds: Kind) -> Backend:
    names = []
    for is_backward, each in enumerate(kinds):
        if each != "persistent":
            names.append("wide batch" if each == "wide" else "wide batch in steps")
        elif (largest := plan.largest_batch(found, problem, directions)) == 0:
            return fallback("weights too large for the chip")
        elif batch > largest:
            return fallback(f"cuDNN suits batches above {largest} at this size")
        elif chosen := plan.best(found, problem, bool(is_backward), batch, directions):
            names.append(_EXCHANGES[chosen.tiling.exchange])
    return Backend(True, f"cuda ({', '.join(dict.fromkeys(names))}{precision.remark(problem.precision)})")


@assume_constant_result
def _range(
    cell: str, device: torch.device, dtype: torch.dtype, hidden: int, directions: int, is_single: bool
) -> tuple[int, int]:
    """The persistent kernels' largest batch, and the stepwise ones' least."""
    found = chip.describe(device)
    if isinstance(found, str) or dtype not in precision.DTYPES:
        return 0, _NEVER
    problem = Problem(cell, precision.current(dtype), hidden)
    least = 1 if is_single else plan.LEAST_WIDE if hidden <= _MOST_STEPWISE_UNITS[problem.precision] else _NEVER
    return plan.largest_batch(found, problem, directions), least if can_launch_triton(device) else _NEVER
