"""Estimates of a step's time, in nanoseconds. They only rank choices; no result depends on them."""

import collections

from ..costs import CUDNN_MULTIPLY, MEASURED_ON
from ..tiling import divide_up
from .schedule import EARLY, LATE, Schedule
from .tiling import ExchangeLayout, Layout, ProductLayout
from .warpgroups import WarpgroupLayout

Work = collections.Counter[str]

# For one of each thing that `work` counts. scripts/fit_generated_costs.py gives this table.
PRICES: dict[str, float] = {
    "step": 213,
    "local product": 123,
    "cluster product": 117,
    "mailbox product": 461,
    "local exchange": 120,
    "cluster exchange": 362,
    "mailbox exchange": 582,
    "cluster vectors": 0.385,
    "mailbox vectors": 0.34,
    "mailbox vectors sent": 0.0516,
    "cluster messages": 0.284,
    "mailbox blocks": 0.22,
    "trips": 261,
    "mma": 0,
    "mma of a warp": 2.98,
    "weight loads": 1.79,
    "operand loads": 2.24,
    "groups": 11,
    "jobs": 17,
    "term loads": 0,
    "staged": 32.3,
    "reduced": 4.62,
    "late work": 1.19,
    "late work of a warp": 1.66,
    "early work": 0,
    "accesses": 0.471,
    "spills": 5.6,
    "warpgroup local": 210,
    "warpgroup gathers": 380,
    "warpgroup scatters": 242,
    "warpgroup vectors gathered": 0.347,
    "warpgroup vectors scattered": 0.547,
    "warpgroup tensor cycles": 0.557,
    "warpgroup weight loads": 8.94,
    "warpgroup term loads": 0.017,
    "warpgroup work": 0.00199,
    "warpgroup work of a thread": 0.131,
    "warpgroup bytes": 0.0311,
    "warpgroup accesses": 0.0758,
    "warpgroup spills": 0.02,
}


def price(work: Work) -> float:
    return sum(count * PRICES[name] for name, count in work.items())


def work(layout: Layout, rows: int) -> Work:
    """What a block does in a step. Each quarter of a multiprocessor has its own scheduler and tensor core."""
    schedule, quarter, is_wide = layout.schedule, layout.tiling.warps // 4, isinstance(layout, WarpgroupLayout)
    total: Work = collections.Counter()
    for product in layout.products:
        total.update(of_product(layout, product, rows))
    for exchange in layout.exchanges:
        total.update(_of_message(layout, exchange, rows, "exchange"))
        reductions = exchange.exchange.places
        total["reduced"] += quarter * sum(1 + 2 * (reduction.kind == "moments") for reduction in reductions)
    if is_wide:
        return total + _of_wide_cells(layout, rows)
    total["step"] = 1
    for (phase, units), count in schedule.work.items():
        total["early work"] += count * layout.each(units) * quarter * (phase == EARLY)
        total["late work"] += count * layout.each(units) * quarter * (phase == LATE)
        total["late work of a warp"] += count * layout.each(units) * (phase == LATE)
    accesses = sum(layout.each(value.units) for value in (*schedule.fetched, *schedule.stored))
    total["accesses"] = accesses * divide_up(rows * layout.tiling.lanes, 32) * divide_up(32, layout.segment)
    total["spills"] = max(0, layout.registers() - layout.most_registers) * quarter
    return total


def of_product(layout: Layout, product: ProductLayout, rows: int) -> Work:
    if isinstance(layout, WarpgroupLayout):
        return _of_wide_product(layout, product)
    warps, (scatters, _, held) = layout.tiling.warps, product.form
    mma = product.fragments * product.row_tiles * (3 if layout.parts == 2 else 2) // 2
    passes = product.jobs // product.together * product.own_groups * product.row_tiles
    total = _of_message(layout, product, rows, "product")
    total["mma"], total["mma of a warp"] = mma * warps // 4, mma
    total["weight loads"] = warps * (product.fragments - held)
    total["operand loads"] = warps * passes * product.slices * layout.parts // 2
    total["groups"] = warps // 4 * passes * product.together * layout.is_scaled
    total["jobs"] = warps // 4 * product.jobs * product.row_tiles
    total["term loads"] = warps * product.terms * layout.each(product.product.result_units)
    total["staged"] = warps // 4 * layout.each(product.product.units) * len(product.product.operands) * layout.parts
    total["mailbox vectors sent"] = total["mailbox vectors"] * scatters
    return total


def _of_wide_cells(layout: Layout, rows: int) -> Work:
    schedule, lanes = layout.schedule, layout.tiling.lanes
    places = [access for access in schedule.accesses if access.array.by_step]
    accesses = sum(layout.each(x.units) // (layout.moved_run(x) or 1) for x in places)
    own = sum(count * layout.each(units) for (_, units), count in schedule.work.items())
    counts = {
        "work": layout.threads * own,
        "work of a thread": own,
        "bytes": rows * sum(array.dtype.itemsize * units for array, _, units in places) // layout.tiling.blocks,
        "accesses": accesses * divide_up(rows * lanes, 32) * 32 // lanes,
        "spills": max(0, layout.registers() - layout.most_registers) * layout.threads,
    }
    return collections.Counter({f"warpgroup {name}": count for name, count in counts.items()})


def _of_wide_product(layout: Layout, product: ProductLayout) -> Work:
    (scatters, _, held), rows, groups = product.form, layout.tiling.rows, layout.tiling.warps // 4
    counts = {
        "local" if product.span == 1 else "scatters" if scatters else "gathers": 1,
        f"vectors {'scattered' if scatters else 'gathered'}": rows * product.received * (product.span > 1),
        "tensor cycles": groups * product.fragments * rows // 2,
        "weight loads": groups * (product.fragments - held),
        "term loads": product.terms * product.slots * layout.threads // layout.tiling.lanes,
    }
    return collections.Counter({f"warpgroup {name}": count for name, count in counts.items()})


def _of_message(layout: Layout, stage: ProductLayout | ExchangeLayout, rows: int, kind: str) -> Work:
    total: Work = collections.Counter({f"{stage.route} {kind}": 1, "trips": max(0, stage.trips - 1)})
    if stage.route != "local":
        total[f"{stage.route} vectors"] = rows * stage.received
    total["cluster messages"] = rows * stage.span * layout.segments * (stage.route == "cluster")
    total["mailbox blocks"] = stage.span * (stage.route == "mailbox")
    return total


def stepped(schedule: Schedule, precision: str, batch: int, multiprocessors: int) -> float:
    """The same step as launches in a CUDA graph: for each product, one of cuBLAS's and an elementwise one."""
    heads, size = schedule.core.heads, 4 if precision in ("tf32", "fp32") else 2
    weights = sum(
        heads * (heads if p.is_wide else 1) * p.units * len(p.operands) * p.result_units * len(p.columns)
        for p in schedule.products
    )
    moved = heads * sum(value.units * value.dtype.itemsize for value in (*schedule.fetched, *schedule.stored))
    busy = weights * (1.9e-4 * size + batch * CUDNN_MULTIPLY[precision]) + 1.5e-3 * batch * moved
    return 5000 * max(1, len(schedule.products)) + 2000 * len(schedule.exchanges) + busy * MEASURED_ON / multiprocessors
