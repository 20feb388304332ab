"""Which layout a layer's kernels take, and whether they are estimated to beat cuDNN."""

import bisect
import functools

from .. import costs
from ..chip import Chip
from ..generated import plan
from ..generated.schedule import Schedule
from ..generated.tiling import Layout
from ..tiling import Problem
from . import cores
from .cores import Kind, Spec

_TRAINING: tuple[Kind, ...] = "forward", "backward"
_BATCHES = [1 << power for power in range(15)]


def layout(chip: Chip, spec: Spec, kind: Kind, precision: str, batch: int) -> Layout | None:
    """With a head for each direction, or with one, and then a launch for each. None if the weights do not fit."""
    return _layout(chip, spec, kind, precision, plan.rounded(batch))


def for_training(chip: Chip, spec: Spec, precision: str, batch: int) -> list[Layout]:
    """Forward's and backward's, or nothing."""
    found = []
    for kind in _TRAINING:
        if (each := layout(chip, spec, kind, precision, batch)) is None:
            return []
        found.append(each)
    return found


def wins(chip: Chip, spec: Spec, precision: str, batch: int) -> bool:
    found = for_training(chip, spec, precision, batch)
    problem, weights = Problem("lstm", precision, spec.hidden), spec.gates * spec.width + spec.projection * spec.hidden
    launches = 3 if spec.projection else 2
    peer = costs.cudnn_step(problem, batch, spec.directions, chip.multiprocessors, weights, launches)
    return bool(found) and sum(_step_ns(chip, spec, each, batch) for each in found) <= len(found) * peer


def largest_batch(chip: Chip, spec: Spec, precision: str) -> int:
    """The last power of two that wins, or 0."""
    count = bisect.bisect_left(_BATCHES, True, key=lambda batch: not wins(chip, spec, precision, batch))
    return _BATCHES[count - 1] if count else 0


@functools.lru_cache(maxsize=4096)
def _layout(chip: Chip, spec: Spec, kind: Kind, precision: str, batch: int) -> Layout | None:
    found = []
    for heads in range(spec.directions, 0, -1):
        if best := plan.best(chip, Schedule(cores.write(spec, kind, heads)), precision, batch):
            found.append(best)
            if plan.deal(chip, best, batch).waves == 1:
                break
    if found:
        return min(found, key=lambda each: _step_ns(chip, spec, each, batch))
    # A layout for fewer sequences needs less memory, and takes any batch in more waves.
    if batch > 1 and _layout(chip, spec, kind, precision, 1):
        return _layout(chip, spec, kind, precision, batch // 2)
    return None


def _step_ns(chip: Chip, spec: Spec, layout: Layout, batch: int) -> float:
    return spec.directions // layout.schedule.core.heads * plan.step_ns(chip, layout, batch)
