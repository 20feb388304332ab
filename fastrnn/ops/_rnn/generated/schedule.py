"""Orders a core's work. Stages that need not wait for one another exchange their messages in the same round."""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from .core import Array, Core, Product, Reduction, Store, Value, depths, in_order
from .operations import OPERATIONS

CONSTANT, EARLY, LATE = range(3)  # A late value needs the state, or other units.


class Exchange(NamedTuple):
    """Reductions that share a message."""

    places: dict[Reduction, int]
    floats: int
    is_wide: bool


class Round(NamedTuple):
    products: list[Product]
    exchanges: list[Exchange]

    def operands(self) -> list[Value]:
        stages = [*self.products, *(reduction for exchange in self.exchanges for reduction in exchange.places)]
        return [value for stage in stages for value in stage.operands]  # type: ignore[attr-defined]


class Schedule:
    def __init__(self, core: Core) -> None:
        self.core = core
        firsts, following = ([carry[i] for carry in core.carries] for i in (1, 2))
        self.stored = list(dict.fromkeys(store.value for store in core.stores if store.when != "last"))
        self.values = in_order([*(carry.value for carry in core.carries), *firsts, *following, *self.stored])
        self.phase: dict[Value, int] = {}
        self.depth = depths(self.values)
        for value in self.values:
            own = LATE if value.op in ("carry", "result") else EARLY * (value.op == "load" and value.detail[0].by_step)
            self.phase[value] = max([own, *(self.phase[x] for x in value.inputs())])

        stages = {value.detail[0]: self.depth[value] for value in self.values if value.op == "result"}
        self.rounds = [
            _round([stage for stage in stages if stages[stage] == depth]) for depth in sorted(set(stages.values()))
        ]
        self.products = [product for each in self.rounds for product in each.products]
        self.exchanges = [exchange for each in self.rounds for exchange in each.exchanges]
        self.is_wide = core.heads > 1 and any(stage.is_wide for stage in stages)

        self.fetched = [value for value in self.in_phase(EARLY) if value.op == "load"]
        self.prepared = self._used(EARLY, self.in_phase(LATE), [*following, *self.stored])
        self.inputs: list[Array] = list(dict.fromkeys(value.detail[0] for value in self.values if value.op == "load"))
        self.accesses = [*map(Value.access, self.fetched), *map(Store.access, core.stores)]
        self.outputs = list(dict.fromkeys(store.array for store in core.stores))
        sized: list[Value | Store | Product | Reduction] = [*self.values, *core.stores, *stages]
        self.spaces = sorted({x.units for x in sized} - {0})

        # For each space: the instructions for one unit in each phase, and the registers that it holds between steps
        self.work: collections.Counter[tuple[int, int]] = collections.Counter()
        for value in self.values:
            if value.args:
                is_rounded = value.dtype.is_floating_point and value.dtype.itemsize == 2
                self.work[self.phase[value], value.units] += OPERATIONS[value.op].cost + 2 * is_rounded
        self.constants = self._used(CONSTANT, [*self.in_phase(EARLY), *self.in_phase(LATE)], self.stored)
        totals = [store.value for store in core.stores if store.when == "total"]
        held = [*self.constants, *self.fetched, *self.prepared, *self.stored, *totals, *following]
        self.held = collections.Counter(value.units for value in held)

    def in_phase(self, phase: int) -> list[Value]:
        return [value for value in self.values if self.phase[value] == phase and value.op != "literal"]

    def _used(self, phase: int, users: Iterable[Value], others: Iterable[Value]) -> list[Value]:
        used = {*others, *(source for user in users for source in user.inputs())}
        return [value for value in self.in_phase(phase) if value in used]


def _round(stages: list[Product | Reduction]) -> Round:
    exchanges = []
    for is_wide in False, True:
        places, floats = {}, 0
        for stage in stages:
            if isinstance(stage, Reduction) and stage.is_wide == is_wide:
                # A mailbox takes the last bit of each fourth float, and a maximum must equal one of its terms.
                floats += stage.kind == "max" and floats % 4 == 3
                places[stage] = floats
                floats += 3 if stage.kind == "moments" else 1
        if places:
            exchanges.append(Exchange(places, floats, is_wide))
    return Round([stage for stage in stages if isinstance(stage, Product)], exchanges)
