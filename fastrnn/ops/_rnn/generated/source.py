"""A core's kernels as CUDA C++, and the order of the work in a step."""

from collections.abc import Iterable, Sequence

from .core import Value, in_order
from .schedule import CONSTANT, EARLY, LATE
from .tiling import Layout
from .warpgroups import WarpgroupLayout
from .writer import Writer, space

_FETCHED_AT_ONCE = 32  # Registers, in a kernel with no stages


def write(layout: Layout) -> str:
    return (_WideWriter if isinstance(layout, WarpgroupLayout) else _NarrowWriter)(layout).text()


class _NarrowWriter(Writer):
    """A step has the four parts of steps.cuh."""

    PRODUCT = "product.cuh"
    WAVES = "for (int first = me.first_sequence(); first < a.batch.sequences; first += me.sequences_at_once())"

    def _steps(self) -> None:
        schedule = self.schedule
        with self._part("fetch", "int step"):
            self._add("Fetched fetched;")
            self._fetch(schedule.fetched, "step")
            for value in schedule.fetched * bool(schedule.rounds):
                wanted, address = self._access(value.access(), "step + AHEAD")
                self._for_units(value.units, f"prefetch_if({wanted}, {address});")
            self._add("return fetched;")
        with self._part("prepare", "const Fetched& fetched"):
            self._define(schedule.in_phase(EARLY))
            self._return("Early", schedule.prepared, at_once=bool(schedule.rounds))
        waits = ", auto store_last_step, auto prepare_next_step" * bool(schedule.rounds)
        with self._part("advance", f"const Early& early{waits}"):
            self._advance()
        self._store_part()

        if schedule.rounds:
            self._add("between_messages<Late>(a.batch.steps, fetch, prepare, advance, store);")
        else:
            run = min(max(_FETCHED_AT_ONCE // max(1, len(schedule.fetched) + len(schedule.prepared)), 1), 8)
            self._add(f"in_runs<{run}>(a.batch.steps, fetch, prepare, advance, store);")

    def _advance(self) -> None:
        schedule, late = self.schedule, self.schedule.in_phase(LATE)
        self._scope |= dict.fromkeys(schedule.prepared, "early.")
        for depth, stages in enumerate(schedule.rounds):
            self._define(value for value in in_order(stages.operands()) if schedule.phase[value] == LATE)
            self._send(stages)
            self._define(value for value in late if schedule.depth[value] <= depth)
            self._add(*["store_last_step();"] * (depth == 0))
            self._add(*["prepare_next_step();"] * (depth == len(schedule.rounds) - 1))
            self._receive(stages)
        self._define(late)
        for carry in self.core.carries:
            self._assign("state", carry.value, self._use(carry.following))
        self._return("Late", schedule.stored)

    def _return(self, structure: str, values: Sequence[Value], at_once: bool = False) -> None:
        self._add(f"{structure} result;")
        for value in values:
            self._assign("result", value, self._use(value))
            if at_once and value.dtype.is_floating_point:
                self._for_units(value.units, f"compute_now({self._field('result.', value)});")
        self._add("return result;")


class _WideWriter(Writer):
    """A thread has many units, so it lacks the registers to work ahead. It loads and stores after a first send."""

    PRODUCT = "warpgroup_product.cuh"
    WAVES = "if (const int first = me.first_sequence(); true)"  # Addresses would be kept for a next one, and spill.

    def _steps(self) -> None:
        schedule, stored = self.schedule, self.schedule.stored
        first = [*(x for x in schedule.in_phase(LATE) if not schedule.depth[x]), *schedule.rounds[0].operands()]
        stores_first = not any(schedule.depth[value] for value in stored)
        first = in_order([*first, *stored * stores_first])
        ahead = [value for value in schedule.fetched if value in first]
        others = [value for value in schedule.fetched if value not in ahead]
        self._add("Fetched fetched;", "Late late = {};")
        self._fetch(ahead, "0")
        self._store_part()
        with self._block("\n#pragma unroll 1\nfor (int step = 0; step < a.batch.steps; ++step)"):
            self._need(first)
            self._send(schedule.rounds[0])
            self._fetch(ahead, "step + 1")
            self._fetch(others, "step")
            if stores_first:
                self._keep()
            self._add("store(step, late);" if stores_first else "if (step) store(step - 1, late);")
            for value in schedule.fetched:
                wanted, address = self._access(value.access(), "step + 2")
                runs = f"FOR_RUNS({space(value.units)}) " * bool(value.units)
                self._add(f"{runs}prefetch_if({wanted}, {address});")
            self._receive(schedule.rounds[0])
            for stages in schedule.rounds[1:]:
                self._need(stages.operands())
                self._send(stages)
                self._receive(stages)
            self._need([*stored, *(carry.following for carry in self.core.carries)])
            for carry in self.core.carries:
                self._assign("state", carry.value, self._use(carry.following))
            if not stores_first:
                self._keep()
        self._add(*["store(a.batch.steps - 1, late);"] * (not stores_first))

    def _need(self, values: Iterable[Value]) -> None:
        self._define(value for value in in_order(values) if self.schedule.phase[value] != CONSTANT)

    def _keep(self) -> None:
        for value in self.schedule.stored:
            self._assign("late", value, self._use(value))
