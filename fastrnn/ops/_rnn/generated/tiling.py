"""How a core is spread over blocks and threads, and what that takes. The sizes mirror those of cuda/generated."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ..tiling import VECTOR, divide_up, round_up
from .core import Access, Array, Product
from .schedule import Exchange, Schedule

MOST_POLLS = 8
_OWN_REGISTERS = 44  # For addresses, counters and passing values


class Form(NamedTuple):
    """Of a product."""

    scatters: bool
    splits: int  # Warps that share a sum
    held: int = 0  # Fragments of the weights that a warp has in registers


class Tiling(NamedTuple):
    blocks: int  # For each head
    is_clustered: bool
    warps: int
    lanes: int  # Threads of a block that share a sequence
    rows: int  # The most sequences that a block has at once
    forms: tuple[Form, ...] = ()


class Layout:
    def __init__(self, schedule: Schedule, precision: str, tiling: Tiling) -> None:
        self.schedule, self.precision, self.tiling = schedule, precision, tiling
        self.threads, self.segment = 32 * tiling.warps, min(tiling.lanes, 32)
        self.segments = tiling.lanes // self.segment
        self.all_blocks = schedule.core.heads * tiling.blocks  # That share a sequence
        self.team = self.span(schedule.is_wide) if schedule.rounds else 1
        self.is_cooperative = self.team > 1 and not tiling.is_clustered
        self.is_scaled, self.parts = precision in ("tf32", "fp32"), 2 if precision == "fp32" else 1
        self.most_registers = min(255, 2048 // tiling.warps // 8 * 8)

    def units(self, count: int) -> int:
        """That a block has of a space."""
        whole = max(16, self.tiling.lanes * (self.segments > 1)) if self.schedule.products else 1
        return round_up(divide_up(count, self.tiling.blocks), whole)

    def each(self, count: int) -> int:
        return divide_up(self.units(count), self.tiling.lanes) if count else 1

    def run(self, count: int) -> int:
        """The neighbouring units that a thread has."""
        return 1

    def moved_run(self, access: Access) -> int:
        """The elements that move as one, given an aligned array; or 0 if they go one by one."""
        return 0

    def alignment(self, array: Array) -> int:
        return max([1, *(self.moved_run(x) for x in self.schedule.accesses if x.array is array)]) * array.dtype.itemsize

    def product(self, product: Product, form: Form) -> "ProductLayout":
        return ProductLayout(self, product, form)

    def forms(self, product: Product) -> Iterator[Form]:
        if self.span(product.is_wide) > 1:
            yield Form(True, 1)
        yield from (Form(False, splits) for splits in (1, 2, 4, 8) if splits <= self.tiling.warps)

    def span(self, is_wide: bool) -> int:
        return self.all_blocks if is_wide else self.tiling.blocks

    def route(self, span: int) -> str:
        return "local" if span == 1 else "cluster" if self.tiling.is_clustered else "mailbox"

    def owners(self, count: int, is_wide: bool) -> int:
        """The blocks that take part on one side of a product. Those with no units may stay out."""
        if not self._may_stay_out or self.span(is_wide) > self.tiling.blocks:
            return self.span(is_wide)
        return divide_up(count, self.units(count))

    @cached_property
    def _may_stay_out(self) -> bool:
        """A sender must hear from each of its receivers in every step, or it could overwrite an unread message."""
        sides = [[divide_up(n, self.units(n)) for n in (p.units, p.result_units)] for p in self.schedule.products]
        return bool(self.schedule.exchanges) or all(any(a >= d and b >= c for a, b in sides) for c, d in sides)

    @cached_property
    def products(self) -> list["ProductLayout"]:
        return [self.product(*pair) for pair in zip(self.schedule.products, self.tiling.forms, strict=True)]

    @cached_property
    def exchanges(self) -> list["ExchangeLayout"]:
        return [ExchangeLayout(self, exchange) for exchange in self.schedule.exchanges]

    @property
    def stages(self) -> list["ProductLayout | ExchangeLayout"]:
        return [*self.products, *self.exchanges]

    def shared_bytes(self) -> int:
        return VECTOR * sum(stage.shared_vectors for stage in self.stages)

    def registers(self) -> int:
        """An estimate, without the weights."""
        own = sum(count * self.each(units) for units, count in self.schedule.held.items())
        return _OWN_REGISTERS + own + max((stage.registers for stage in self.stages), default=0)

    def holding(self, fragments: int) -> "Layout":
        """With so many of each warp's fragments in registers, at most."""
        forms = []
        for product in self.products:
            forms.append(product.form._replace(held=max(0, min(fragments, product.fragments))))
            fragments -= forms[-1].held
        return self.changed(forms=tuple(forms))

    def changed(self, **fields: Any) -> "Layout":
        return type(self)(self.schedule, self.precision, self.tiling._replace(**fields))

    def describe(self, in_full: bool = False) -> str:
        schedule, tiling = self.schedule, self.tiling
        if not schedule.rounds:
            return "a thread for each unit"
        kind = "one block" if self.team == 1 else "cluster" if tiling.is_clustered else "cooperative"
        if not in_full:
            return kind
        reductions = sum(len(exchange.places) for exchange in schedule.exchanges)
        return (
            f"{kind}; heads {schedule.core.heads}, blocks for each {tiling.blocks}, sequences at once {tiling.rows}; "
            f"products {len(schedule.products)}, reductions {reductions}, rounds of messages {len(schedule.rounds)}"
        )

    def inbox_vectors(self, span: int, stride: int) -> int:
        return {"local": 2, "cluster": 2, "mailbox": 1}[self.route(span)] * self.tiling.rows * stride + 1


class ProductLayout:
    def __init__(self, layout: Layout, product: Product, form: Form) -> None:
        self.product, self.form, tiling = product, form, layout.tiling
        self.span = layout.span(product.is_wide)
        self.route = layout.route(self.span)
        self.senders, self.receivers = (
            layout.owners(n, product.is_wide) for n in (product.units, product.result_units)
        )

        group = len(product.operands) * layout.units(product.units) // layout.segments
        self.slices, self.group_vectors = group // 16, group * layout.parts // 8 + layout.is_scaled
        groups = (1 if form.scatters else self.senders) * layout.segments
        self.slots = len(product.columns) * layout.units(product.result_units)
        all_slots = (self.receivers if form.scatters else 1) * self.slots
        self.jobs = divide_up(all_slots, 32 * (tiling.warps // form.splits))
        self.own_groups, self.row_tiles = divide_up(groups, form.splits), divide_up(tiling.rows, 8)
        self.together = 2 if self.row_tiles == 1 and layout.parts == 1 and self.jobs % 2 == 0 else 1
        self.fragments = self.jobs * 2 * self.own_groups * self.slices * layout.parts

        self.terms = self.senders if form.scatters else form.splits
        # For each sequence: what a block receives from the others, and the loads with which a thread polls for it
        self.received = self.senders * self.slots // 4 if form.scatters else groups * self.group_vectors
        self.polls = self.trips = self.mailbox_vectors = 0
        if self.route == "mailbox":
            self.mailbox_vectors = 2 * tiling.rows * self.received * (self.span if form.scatters else 1)
            self.polls, turns = divide_up(tiling.rows * self.received, layout.threads), 1
            if form.scatters:
                self.terms = min(self.senders, max(layout.threads * 4 // (tiling.rows * self.slots), 1))
                self.polls = divide_up(self.senders, self.terms)
                turns = divide_up(tiling.rows * self.terms * self.slots // 4, layout.threads)
            self.trips = turns * divide_up(self.polls, MOST_POLLS)

        operand_stride = _padded(groups * self.group_vectors, 4 if layout.parts == 2 or self.slices % 2 == 0 else 2)
        term_stride = _padded(self.terms * self.slots // 4, 4 if form.scatters else 1)
        self.shared_vectors = (
            max(1, (self.fragments - form.held) * layout.threads)
            + layout.inbox_vectors(1 if form.scatters else self.span, operand_stride)
            + layout.inbox_vectors(self.span if form.scatters else 1, term_stride)
            + (1 if form.scatters or self.span == 1 else tiling.rows * layout.segments * self.group_vectors)
        )
        sums = 8 * self.together * self.row_tiles * (layout.parts + layout.is_scaled)
        self.registers = max(sums + 6 * self.row_tiles + 8, 5 * min(self.polls, MOST_POLLS))


class ExchangeLayout:
    def __init__(self, layout: Layout, exchange: Exchange) -> None:
        self.exchange, self.span = exchange, layout.span(exchange.is_wide)
        self.route, self.shares = layout.route(self.span), self.span * layout.segments
        self.received = self.shares * divide_up(exchange.floats, 4)
        self.shared_vectors = layout.inbox_vectors(self.span, self.received)
        self.mailbox_vectors = 2 * layout.tiling.rows * self.received * (self.route == "mailbox")
        self.polls = divide_up(self.mailbox_vectors // 2, layout.threads)
        self.trips = divide_up(self.polls, MOST_POLLS)
        self.registers = 16 + 5 * min(self.polls, MOST_POLLS)


def _padded(count: int, rest: int) -> int:
    return count + (rest - count) % 8
