"""Layouts for wide batches, whose products run on Hopper's wgmma. The sizes mirror warpgroup_product.cuh's."""

from collections.abc import Iterator

from ..tiling import divide_up, round_up
from .core import Access, Product
from .tiling import Form, Layout, ProductLayout

ROWS = range(16, 65, 8)
_OWN_REGISTERS = 36


class WarpgroupLayout(Layout):
    def units(self, count: int) -> int:
        return round_up(divide_up(count, self.tiling.blocks), 2 * self.tiling.lanes)

    def run(self, count: int) -> int:
        return 2 if self.units(count) % (4 * self.tiling.lanes) else 4

    def moved_run(self, access: Access) -> int:
        (array, place, units), run = access, self.run(access.units)
        is_aligned = not any(n % run for n in (units, array.width, place.start, place.period, place.jump))
        return run * (units > 0 and place.stride == 1 and array.dtype.itemsize <= 4 and is_aligned)

    def owners(self, count: int, is_wide: bool) -> int:
        return self.tiling.blocks

    def product(self, product: Product, form: Form) -> ProductLayout:
        return _ProductLayout(self, product, form)

    def forms(self, product: Product) -> Iterator[Form]:
        yield from (Form(scatters, 1) for scatters in {False, self.tiling.blocks > 1})

    def shared_bytes(self) -> int:
        return round_up(super().shared_bytes(), 128)

    def describe(self, in_full: bool = False) -> str:
        return f"wide batch, {super().describe(in_full)}"

    def registers(self) -> int:
        schedule, core = self.schedule, self.schedule.core
        totals = {store.value for store in core.stores if store.when == "total"}
        held = [*schedule.constants, *totals, *(carry.value for carry in core.carries)]
        held += [*schedule.stored, *schedule.fetched] * (len(schedule.rounds) > 1)  # They last through the rounds.
        own = sum(self.each(value.units) for value in held)
        for value in schedule.fetched:
            is_packed = self.moved_run(value.access())
            own += divide_up(self.each(value.units) * (value.dtype.itemsize if is_packed else 4), 4)
        return _OWN_REGISTERS + own + max(stage.registers for stage in self.stages)


class _ProductLayout(ProductLayout):
    def __init__(self, layout: Layout, product: Product, form: Form) -> None:
        self.product, self.form, (blocks, _, warps, _, rows, _) = product, form, layout.tiling
        self.span = self.senders = self.receivers = blocks
        self.route, self.mailbox_vectors, self.trips = layout.route(blocks), 0, 0
        gathers, depth = blocks > 1 and not form.scatters, len(product.operands) * layout.units(product.units) // 8
        self.slices = depth // 2 * (blocks if gathers else 1)
        self.slots = len(product.columns) * layout.units(product.result_units)
        self.terms = blocks if form.scatters else 1
        self.jobs = divide_up(self.terms * self.slots, 16 * warps)
        self.fragments = self.jobs * self.slices
        self.received = blocks * (self.slots // 4 if form.scatters else depth)

        piece, term = depth * rows + 16 * layout.is_scaled, self.slots * rows // 4
        message = blocks * term if form.scatters else piece * gathers
        inboxes = (blocks - (not layout.is_scaled) if gathers else 1) * (2 * message + 8)
        buffers = (1 + gathers) * piece + (8 if form.scatters else term) + inboxes
        self.shared_vectors = max(1, self.fragments - form.held) * layout.threads + buffers
        operands = len(product.operands) * layout.each(product.units)
        results = len(product.columns) * layout.each(product.result_units)
        self.registers = max(min(self.jobs, 1 if rows > 40 else 2) * rows // 2, operands, results) + 8
