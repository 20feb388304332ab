"""Choosing a tiling, and dealing a batch to its teams."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..chip import LARGEST_CLUSTER, Chip
from ..plan import LEAST_WIDE
from ..tiling import divide_up
from . import costs, warpgroups
from .schedule import Schedule
from .tiling import Layout, Tiling
from .warpgroups import WarpgroupLayout

_MOST_SPILLS = 100  # Registers
_MOST_FRAGMENTS = 160  # Of a warp. Their products are unrolled.
_MARGIN = 1.15  # By this much the other layouts' estimates run high at wide batches.


class Deal(NamedTuple):
    rows: int  # Sequences that a block has at once
    blocks: int  # Of the launch
    waves: int


def deal(chip: Chip, layout: Layout, batch: int) -> Deal:
    """A cooperative launch must be resident, so its blocks take one wave after another."""
    most = layout.tiling.rows
    if not layout.schedule.rounds:
        return Deal(most, divide_up(batch, most) * layout.all_blocks, 1)
    teams, each = _resident_teams(chip, layout), layout.all_blocks // layout.team
    waves = divide_up(divide_up(batch, most) * each, teams)
    if layout.is_cooperative:
        waves = divide_up(batch, teams // each * most)
    rows = divide_up(batch, waves * teams // each)
    groups = min(divide_up(batch, rows), teams // each if layout.is_cooperative else batch)
    return Deal(rows, groups * layout.all_blocks, waves)


def step_ns(chip: Chip, layout: Layout, batch: int) -> float:
    rows, _, waves = deal(chip, layout, batch)
    return waves * costs.price(costs.work(layout, rows))


def best(chip: Chip, schedule: Schedule, precision: str, batch: int) -> Layout | None:
    """None if the chip cannot hold it."""
    batch = rounded(batch)
    if not schedule.rounds:
        largest = max(schedule.spaces, default=1)
        lanes = min(128, power_of_two(largest))
        return Layout(schedule, precision, Tiling(divide_up(largest, lanes), False, 4, lanes, 128 // lanes))

    def estimate(layout: Layout) -> float:
        return step_ns(chip, layout, batch) * (_MARGIN if isinstance(layout, WarpgroupLayout) else 1)

    return min(layouts(chip, schedule, precision, batch), key=estimate, default=None)


def layouts(chip: Chip, schedule: Schedule, precision: str, batch: int) -> Iterator[Layout]:
    """Those that the chip can run, each with the forms that suit its products."""
    yield from _with_forms(chip, _without_forms(chip, schedule, precision, batch), batch)
    yield from wide_layouts(chip, schedule, precision, batch)


def wide_layouts(chip: Chip, schedule: Schedule, precision: str, batch: int) -> Iterator[Layout]:
    return _with_forms(chip, _by_warpgroups(chip, schedule, precision, batch), batch)


def _with_forms(chip: Chip, bare_layouts: Iterator[Layout], batch: int) -> Iterator[Layout]:
    for bare in bare_layouts:
        rows = deal(chip, bare, batch).rows
        choices = []
        for product in bare.schedule.products:
            tried = [bare.product(product, form) for form in bare.forms(product)]
            tried.sort(key=lambda x: costs.price(costs.of_product(bare, x, rows)))
            # The better of each kind, since one may need less memory
            choices.append(list({x.form.scatters: x.form for x in tried[::-1]}.values())[::-1])
        for chosen in itertools.islice(itertools.product(*choices), 4):
            layout = bare.changed(forms=chosen)
            free = layout.most_registers - layout.registers()
            if free >= -_MOST_SPILLS and sum(product.fragments for product in layout.products) <= _MOST_FRAGMENTS:
                layout = layout.holding(free // 4)
                if layout.shared_bytes() <= chip.shared_bytes:
                    yield layout


def _without_forms(chip: Chip, schedule: Schedule, precision: str, batch: int) -> Iterator[Layout]:
    largest = max(schedule.spaces)
    counts = {divide_up(largest, size << shift) for size in (16, 48, 80) for shift in range(10)}
    for blocks, is_clustered, warps in itertools.product(sorted(counts), (False, True), (4, 8)):
        for lanes in (lanes for lanes in (8, 16, 32, 64, 128, 256) if lanes <= 32 * warps):
            layout = Layout(
                schedule, precision, Tiling(blocks, is_clustered, warps, lanes, min(32 * warps // lanes, 32))
            )
            needed = layout.all_blocks // layout.team if layout.is_cooperative else 1
            if (is_clustered and layout.team == 1) or _resident_teams(chip, layout) < needed:
                continue
            if lanes >= 2 * divide_up(largest, blocks) + 32 or divide_up(largest, layout.units(largest)) < blocks:
                continue
            most = power_of_two(deal(chip, layout, batch).rows)
            for rows in (most, most // 2) if most > 8 else (most,):
                yield layout.changed(rows=rows)


def _by_warpgroups(chip: Chip, schedule: Schedule, precision: str, batch: int) -> Iterator[Layout]:
    if chip.architecture != 90 or precision == "fp32" or schedule.is_wide or not schedule.products:
        return
    largest = max(schedule.spaces) * (batch >= LEAST_WIDE)
    counts = {divide_up(largest, units) for units in range(16, 257, 16)} & set(range(1, LARGEST_CLUSTER + 1))
    for blocks, warps, lanes, rows in itertools.product(sorted(counts), (8, 12, 16), (8, 16, 32), warpgroups.ROWS):
        layout = WarpgroupLayout(schedule, precision, Tiling(blocks, blocks > 1, warps, lanes, rows))
        is_full = layout.threads // 2 <= rows * lanes <= layout.threads
        if is_full and divide_up(largest, layout.units(largest)) == blocks and _resident_teams(chip, layout):
            yield from [layout] * (rows == warpgroups.ROWS[0] or deal(chip, layout, batch).rows > rows - 8)


def _resident_teams(chip: Chip, layout: Layout) -> int:
    if layout.tiling.is_clustered:
        return chip.clusters[layout.team] if layout.team <= LARGEST_CLUSTER else 0
    return chip.multiprocessors // layout.team


def rounded(batch: int) -> int:
    """The largest batch that shares its kernel. Wide ones lose more by a poor fit."""
    grain = power_of_two(batch) // (16 if batch > LEAST_WIDE else 1)
    return divide_up(batch, grain) * grain


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
