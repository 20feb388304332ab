"""Choosing a tiling, and dealing a batch to its teams."""

import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple

from . import costs
from .chip import LARGEST_CLUSTER, Chip
from .tiling import Problem, Tiling, divide_up, tilings

_LARGEST_BATCH = 1 << 16
LEAST_WIDE = 128  # Sequences
# Nine in ten estimates are about this close. In doubt, cuDNN runs.
_MARGIN = 1.17


class Plan(NamedTuple):
    tiling: Tiling
    rows: int  # sequences in a tile
    tiles: int  # in a team
    teams: int  # in each direction
    step_ns: float  # estimated


@functools.lru_cache(maxsize=4096)
def best(chip: Chip, problem: Problem, backward: bool, batch: int, directions: int) -> Plan | None:
    return min(plans(chip, problem, backward, batch, directions), key=lambda plan: plan.step_ns, default=None)


def plans(chip: Chip, problem: Problem, backward: bool, batch: int, directions: int) -> Iterator[Plan]:
    """The quickest deal for each tiling that the chip can run."""
    for tiling in _fitting(chip, problem, backward):
        if deals := list(_deals(chip, tiling, batch, directions)):
            yield min(deals, key=lambda plan: plan.step_ns)


@functools.cache
def largest_batch(chip: Chip, problem: Problem, directions: int) -> int:
    """Past this, cuDNN's wide products win. 0 if the chip cannot hold W_hh."""

    def loses(batch: int) -> bool:
        forward, backward = (best(chip, problem, way, batch, directions) for way in (False, True))
        if forward is None or backward is None:
            return True
        peer = costs.cudnn_step(problem, batch, directions, chip.multiprocessors) / _MARGIN
        return forward.step_ns > peer or forward.step_ns + backward.step_ns > 2 * peer

    bound = 1
    while bound <= _LARGEST_BATCH and not loses(bound):
        bound *= 2
    won = bound // 2
    return won + bisect.bisect_left(range(won + 1, min(bound, _LARGEST_BATCH)), True, key=loses)


@functools.cache
def _fitting(chip: Chip, problem: Problem, backward: bool) -> list[Tiling]:
    return [
        tiling
        for tiling in tilings(problem, backward, may_lend=chip.architecture == 90)
        if tiling.shared_bytes + tiling.tile_bytes <= chip.shared_bytes and _resident_teams(chip, tiling)
    ]


def _resident_teams(chip: Chip, tiling: Tiling) -> int:
    if tiling.exchange == "Cluster":
        return chip.clusters[tiling.blocks] if tiling.blocks <= LARGEST_CLUSTER else 0
    return chip.multiprocessors // tiling.blocks


def _deals(chip: Chip, tiling: Tiling, batch: int, directions: int) -> Iterator[Plan]:
    """Teams beyond the resident ones wait for a later wave, which a cooperative launch does not allow."""
    resident = _resident_teams(chip, tiling)
    most_tiles = (chip.shared_bytes - tiling.shared_bytes) // tiling.tile_bytes
    fewest, one_tile_each = (
        divide_up(divide_up(batch, tiles * tiling.most_rows) * directions, resident) for tiles in (most_tiles, 1)
    )
    for waves in sorted({fewest, min(fewest + 1, one_tile_each), one_tile_each}):
        if waves > 1 and tiling.exchange == "Mailbox":
            return
        each = divide_up(batch, waves * resident // directions)
        tiles = divide_up(each, tiling.most_rows)
        rows = divide_up(each, tiles)
        teams = divide_up(batch, rows * tiles)
        step_ns = waves_of(chip, tiling, teams * directions) * costs.step(tiling, rows, tiles, teams * directions)
        yield Plan(tiling, rows, tiles, teams, step_ns)


def waves_of(chip: Chip, tiling: Tiling, teams: int) -> int:
    return divide_up(teams, _resident_teams(chip, tiling))
