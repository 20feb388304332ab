"""Spells a core's kernels in CUDA C++: `gather`, which lays out the weights, and `recur` but for its steps."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from .core import Access, Array, Place, Product, Reduction, Store, Value
from .operations import OPERATIONS, TYPES
from .schedule import CONSTANT, Exchange, Round
from .tiling import Layout, ProductLayout


class Writer:
    PRODUCT: ClassVar[str]  # The header
    WAVES: ClassVar[str]  # The statement that gives a block its sequences

    def __init__(self, layout: Layout) -> None:
        self.layout, self.schedule, self.core = layout, layout.schedule, layout.schedule.core
        self._lines: list[str] = []
        self._indent = ""
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self._scope: dict[Value, str] = {}  # The values that are defined, and the structure that holds each
        self._stages: dict[object, str] = {p: f"product{i}" for i, p in enumerate(self.schedule.products)}
        self._exchanges: dict[Reduction, Exchange] = {}
        for i, exchange in enumerate(self.schedule.exchanges):
            self._stages |= dict.fromkeys(exchange.places, f"reduction{i}")
            self._exchanges |= dict.fromkeys(exchange.places, exchange)
        self._totals = list(dict.fromkeys(store.value for store in self.core.stores if store.when == "total"))

    def text(self) -> str:
        for value in self.schedule.values:  # Values pick their names before arrays, which are written `a.name`.
            self._name(value)
        self._declarations()
        self._gather()
        self._recur()
        return "\n".join([*self._lines, ""])

    def _declarations(self) -> None:
        layout, schedule, tiling = self.layout, self.schedule, self.layout.tiling
        self._add(
            f"#define PRECISION {layout.precision}",
            f"constexpr int HEADS = {self.core.heads}, BLOCKS = {tiling.blocks}, TEAM = {layout.team};",
            f"constexpr int WARPS = {tiling.warps}, LANES = {tiling.lanes}, ROWS = {tiling.rows};",
            f"constexpr bool CLUSTERED = {_bool(tiling.is_clustered)};",
            *[f'#include "{self.PRODUCT}"'] * bool(schedule.rounds),
            *['#include "reduction.cuh"'] * bool(schedule.exchanges),
            '#include "steps.cuh"',
            "",
            *(f"using {space(n)} = Space<{n}, {layout.units(n)}, {layout.run(n)}>;" for n in schedule.spaces),
        )
        for product in layout.products:
            self._product(product)
        with self._block("\nstruct Arguments", ";"):
            self._add("Batch batch;", "uint4* mailboxes;", "i64 mailbox_vectors;")
            self._add(*(f"uint4* {name}_mail;" for name in self._stage_types()))
            self._add(*(f"Matrix {self._name(product)};" for product in schedule.products))
            for array in (*schedule.inputs, *schedule.outputs):
                element = "const " * (array in schedule.inputs) + TYPES[array.dtype].stored
                self._add(f"Array<{element}, {array.width}> {self._name(array)};")
        if schedule.rounds:
            with self._block("struct Shared", ";"):
                self._add(*(f"{kind}::Shared {name};" for name, kind in self._stage_types().items()))
            self._add(f'static_assert(sizeof(Shared) <= {layout.shared_bytes()}, "tiling.py disagrees");')
        self._add("")
        self._structure("State", [carry.value for carry in self.core.carries])
        self._structure("Totals", self._totals, "float")
        self._structure("Fetched", schedule.fetched, "bits")
        self._structure("Early", schedule.prepared)
        self._structure("Late", schedule.stored)

    def _stage_types(self) -> dict[str, str]:
        products = {self._stages[p]: f"Product<{self._stages[p].title()}>" for p in self.schedule.products}
        return products | {
            f"reduction{i}": f"Reduction<{stage.span}, {stage.exchange.floats}>"
            for i, stage in enumerate(self.layout.exchanges)
        }

    def _product(self, stage: ProductLayout) -> None:
        product, form = stage.product, stage.form
        with self._block(f"\nstruct {self._stages[product].title()}", ";"):
            self._add(
                f"using In = {space(product.units)};",
                f"using Out = {space(product.result_units)};",
                f"static constexpr int OPERANDS = {len(product.operands)}, RESULTS = {len(product.columns)};",
                f"static constexpr int SPAN = {stage.span}, SENDERS = {stage.senders}, RECEIVERS = {stage.receivers};",
                f"static constexpr int SPLITS = {form.splits}, FRAGMENTS = {stage.fragments}, HELD = {form.held};",
                f"static constexpr bool SCATTERS = {_bool(form.scatters)};",
                f"DEVICE static int matrix(int head) {{ return {_offset(product.matrix, 'head')}; }}",
                f"DEVICE static int row(int i, int unit) {{ return {_one_of(product.rows)}; }}",
                f"DEVICE static int column(int i, int unit) {{ return {_one_of(product.columns)}; }}",
            )

    def _structure(self, name: str, values: Sequence[Value], kind: str = "") -> None:
        with self._block(f"struct {name}", ";"):
            for value in values:
                own = f"u{max(32, 8 * value.dtype.itemsize)}" if kind == "bits" else kind or TYPES[value.dtype].held
                count = f"{space(value.units)}::EACH"
                if kind == "bits" and (run := self.layout.moved_run(value.access())):
                    own, count = f"Loaded<{TYPES[value.dtype].stored}, {run}>", f"{count} / {run}"
                self._add(f"{own} {self._name(value)}{f'[{count}]' * bool(value.units)};")

    def _gather(self) -> None:
        if not self.schedule.rounds:
            return
        with self._block("\nKERNEL(GATHER_THREADS) gather(const __grid_constant__ Arguments a)"):
            self._add(
                "constexpr u32 OWNERS = HEADS * BLOCKS * WARPS;", "empty_mailboxes(a.mailboxes, a.mailbox_vectors);"
            )
            for i, product in enumerate(self.schedule.products):
                call = f"Product<Product{i}>::gather(a.{self._name(product)}, blockIdx.x % OWNERS)"
                self._add(f"if (blockIdx.x / OWNERS == {i}) {call};")

    def _recur(self) -> None:
        schedule, clusters = self.schedule, " IN_CLUSTERS(TEAM)" * self.layout.tiling.is_clustered
        with self._block(f"\nKERNEL(THREADS){clusters} recur(const __grid_constant__ Arguments a)"):
            self._add("const Thread me(a.batch);")
            if schedule.rounds:
                self._add("Shared& shared = *(Shared*)shared_memory();")
                buffers = {self._stages[product]: f"a.{self._name(product)}.buffer, " for product in schedule.products}
                for name, kind in self._stage_types().items():
                    self._add(f"shared.{name}.prepare();")
                    self._add(f"{kind} {name}(me, shared.{name}, {buffers.get(name, '')}a.{name}_mail);")
                self._add("start_team();")
            with self._block(f"\n{self.WAVES}"):
                self._sequence()
            self._add("finish_team();")

    def _sequence(self) -> None:
        schedule = self.schedule
        self._add("const Sequence sequence(me, first);")
        self._define(schedule.in_phase(CONSTANT))
        self._add("State state;", "Totals totals = {};")
        for carry in self.core.carries:
            self._assign("state", carry.value, self._use(carry.first))
        self._steps()
        self._scope = {carry.value: "state." for carry in self.core.carries}
        self._store("last")
        self._scope = dict.fromkeys(self._totals, "totals.")
        self._store("total")

    def _steps(self) -> None:
        raise NotImplementedError

    def _fetch(self, values: Iterable[Value], step: str) -> None:
        for value in values:
            if run := self.layout.moved_run(value.access()):
                load = "load_run_if<{}>({}, {})".format(run, *self._access(value.access(), step))
                self._add(f"FOR_RUNS({space(value.units)}) fetched.{self._name(value)}[u / {run}] = {load};")
            else:
                self._assign("fetched", value, self._load(value, step))

    def _store_part(self) -> None:
        with self._part("store", "int step, const Late& late"):
            self._scope = dict.fromkeys(self.schedule.stored, "late.")
            self._store("step")
            for value in self._totals:
                self._for_units(value.units, f"{self._field('totals.', value)} += {self._use(value)};")

    def _receive(self, stages: Round) -> None:
        for stage in *stages.products, *(next(iter(each.places)) for each in stages.exchanges):
            self._add(f"{self._stages[stage]}.receive();")
        for reduction in (r for exchange in stages.exchanges for r in exchange.places if r.kind == "moments"):
            count = len(reduction.operands) * reduction.units * (self.core.heads if reduction.is_wide else 1)
            found = f"{self._stages[reduction]}.moments({self._at(reduction)}, {count})"
            self._add(f"const Moments {self._name(reduction)} = {found};")

    def _send(self, stages: Round) -> None:
        for exchange in stages.exchanges:
            for reduction, at in exchange.places.items():
                name, arguments, terms = self._stages[reduction], space(reduction.units), self._floats(reduction)
                if reduction.kind == "moments":
                    arguments += f", {len(reduction.operands)}"
                else:
                    terms, *others = map(self._use, reduction.operands)
                    for other in others:
                        terms = OPERATIONS["add" if reduction.kind == "sum" else "maximum"].source.format(terms, other)
                self._add(f"{name}.give_{reduction.kind}<{arguments}>({at}, [&](int u) {{ return {terms}; }});")
            self._add(f"{name}.send();")
        for product in stages.products:
            self._add(f"{self._stages[product]}.send([&](int u) {{ return {self._floats(product)}; }});")

    def _floats(self, stage: Product | Reduction) -> str:
        return f"Floats<{len(stage.operands)}>{{{', '.join(map(self._use, stage.operands))}}}"

    def _at(self, reduction: Reduction) -> int:
        return self._exchanges[reduction].places[reduction]

    def _define(self, values: Iterable[Value]) -> None:
        for value in values:
            if value not in self._scope:
                kind, name, expression = TYPES[value.dtype].held, self._name(value), self._expression(value)
                if value.units:
                    self._add(f"PER_UNIT({space(value.units)}, {kind}, {name}, {expression});")
                else:
                    self._add(f"const {kind} {name} = {expression};")
                self._scope[value] = ""

    def _expression(self, value: Value) -> str:
        kind = TYPES[value.dtype]
        if value.op == "load" and value.detail[0].by_step and (run := self.layout.moved_run(value.access())):
            return kind.read.format(f"element<{kind.stored}>(fetched.{self._name(value)}[u / {run}], u % {run})")
        if value.op == "load":
            return kind.read.format(self._field("fetched.", value) if value.detail[0].by_step else self._load(value))
        if value.op == "carry":
            return self._field("state.", value)
        if value.op == "result":
            stage, index = value.detail
            if isinstance(stage, Product):
                return f"{self._stages[stage]}.results[u][{index}]"
            if stage.kind == "moments":
                return f"{self._name(stage)}.{('mean', 'spread')[index]}"
            return f"{self._stages[stage]}.{stage.kind}({self._at(stage)})"
        operation = OPERATIONS[value.op]
        text = operation.source.format(*map(self._use, value.args))
        return kind.rounded.format(text) if operation.rounds else text

    def _access(self, access: Access, step: str) -> tuple[str, str]:
        """Whether this thread has the element, and its address."""
        array, place, units = access
        wanted = f"sequence.has({step})" if array.by_step else "sequence.is_real"
        wanted += f" && a.{self._name(array)}.first" * array.is_optional
        row = "sequence.index" if array.by_sequence else "0"
        if array.by_step:
            row = f"sequence.{'token' if array.by_sequence else 'time'}({step})"
        # What is known when compiling stands apart, so that a thread's accesses to an array share one address.
        unit, known = f"{space(units)}::unit(me, u)" if units else "me.head", Place(place.start, 0)
        if units and not place.period and place.stride > 0:
            unit, known = f"{space(units)}::unit(me, 0)", place
        if min(place.stride, place.jump) < 0:
            known = Place(0, 0)
        at, rest = (
            _offset(place._replace(start=place.start - known.start), unit),
            _offset(known, f"{space(units)}::offset(u)"),
        )
        address = f"a.{self._name(array)}({row}, {at})" + f" + {rest}" * (rest != "0")
        return wanted + f" && {space(units)}::has(me, u)" * bool(units), address

    def _load(self, value: Value, step: str = "") -> str:
        return "load_if({}, {})".format(*self._access(value.access(), step))

    def _store(self, when: str) -> None:
        for store in self.core.stores:
            if store.when == when:
                wanted, address = self._access(store.access(), "step")
                kind, text = TYPES[store.array.dtype], self._use(store.value)
                where = f"{' && '.join([wanted, *_sole_writer(store)])}, {address}"
                if run := self.layout.moved_run(store.access()):
                    each = f"[&](int u) {{ return {kind.write_in_run.format(text)}; }}"
                    self._add(f"FOR_RUNS({space(store.units)}) store_run_if<{run}>({where}, u, {each});")
                else:
                    self._for_units(store.units, f"store_if({where}, {kind.write.format(text)});")

    def _assign(self, structure: str, value: Value, expression: str) -> None:
        self._for_units(value.units, f"{self._field(f'{structure}.', value)} = {expression};")

    def _for_units(self, units: int, statement: str) -> None:
        self._add(f"FOR_UNITS({space(units)}) {statement}" if units else statement)

    def _use(self, value: Value) -> str:
        if value.op == "literal" and value not in self._scope:
            return _literal(value)
        return self._field(self._scope[value], value)

    def _field(self, prefix: str, value: Value) -> str:
        return f"{prefix}{self._name(value)}{'[u]' * bool(value.units)}"

    def _name(self, thing: Value | Array | Product | Reduction) -> str:
        """The last underscore keeps a cell's names apart from C++'s and the headers'."""
        if thing not in self._names:
            hint = thing.kind if isinstance(thing, Reduction) else thing.name or getattr(thing, "op", "")
            stem = re.sub(r"[^A-Za-z0-9]+", "_", hint).lstrip("_0123456789").rstrip("_")[:40] or "value"
            group = "a." if isinstance(thing, Array | Product) else ""
            names = (f"{stem}_{n}_" if n else f"{stem}_" for n in range(len(self._taken) + 1))
            self._names[thing] = next(name for name in names if group + name not in self._taken)
            self._taken.add(group + self._names[thing])
        return self._names[thing]

    def _add(self, *lines: str) -> None:
        self._lines += [self._indent + line if line else "" for text in lines for line in text.split("\n")]

    @contextlib.contextmanager
    def _block(self, opening: str, end: str = "") -> Iterator[None]:
        self._add(f"{opening} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[2:]
        self._add(f"}}{end}")

    @contextlib.contextmanager
    def _part(self, name: str, parameters: str) -> Iterator[None]:
        outside = dict(self._scope)
        with self._block(f"\nconst auto {name} = [&]({parameters}) INLINE", ";"):
            yield
        self._scope = outside


def _sole_writer(store: Store) -> list[str]:
    conditions = [] if store.units else ["me.leads()"] + ["me.head == 0"] * (store.place[1:] == (0, 0, 0))
    return conditions + ["sequence.index == 0"] * (not store.array.by_sequence)


def space(count: int) -> str:
    return f"Units{count}"


def _bool(flag: object) -> str:
    return "true" if flag else "false"


def _offset(place: Place, unit: str) -> str:
    start, stride, period, jump = place
    terms = [(f"{unit} % {period}", stride), (f"{unit} / {period}", jump)] if period else [(unit, stride)]
    parts = [term if factor == 1 else f"{term} * {factor}" for term, factor in terms if factor]
    return " + ".join(parts + [str(start)] * (start != 0 or not parts))


def _one_of(places: Sequence[Place]) -> str:
    choices = [f"i == {i} ? {_offset(place, 'unit')} : " for i, place in enumerate(places[:-1])]
    return "".join(choices) + _offset(places[-1], "unit")


def _literal(value: Value) -> str:
    held = TYPES[value.dtype].held
    if held != "float":
        return _bool(value.detail) if held == "bool" else f"({held}){int(value.detail)}"
    with np.errstate(over="ignore"):
        number = np.float32(value.detail)
    text = "not_a_number()" if math.isnan(number) else "infinity()" if math.isinf(number) else f"{abs(number)!s}f"
    return f"(-{text})" if np.signbit(number) else text
