"""What a table holds, whatever its format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._data.results import Row
from .cases import group_numbers
from .caveats import FELL_BACK, caveats_of, full_status, is_control, paper_notes, wording
from .view import MEASURES, View, ranks, sizes_equal_to

_MOST_COLUMNS = 40
_FEWEST_DIGITS, _MOST_DIGITS = 2, 4
_SPEEDS = ("time", "speedup", "tokens_per_s")  # Only for these is the fastest runner the best.
_NO_RATIO, _NO_TOKENS = "no ratio", "no token count"
_EXPLAINED = {
    _NO_RATIO: "the runner that the speedup is over has no time for this case",
    _NO_TOKENS: "throughput needs seqLength and miniBatch, and sequences of one length",
}


class Cell(NamedTuple):
    text: str = ""
    is_best: bool = False
    marks: Sequence[str] = ()  # keys into the table's notes


@dataclass
class Column:
    header: str
    cells: list[Cell]
    is_figure: bool = False  # The report wrote the cells itself, so they need no escaping.
    to_right: bool = False


@dataclass
class Table:
    caption: str
    columns: list[Column]
    groups: list[int]  # for each line; lines that belong together have one number
    notes: dict[str, str] = field(default_factory=dict)  # each with its mark
    remarks: list[str] = field(default_factory=list)
    across: tuple[str, int] | None = None  # what the last columns' headers are values of, and how many they are

    def __post_init__(self) -> None:
        self.columns = [column for column in self.columns if any(cell.text for cell in column.cells)]


def long_table(view: View, y: str, for_paper: bool) -> Table:
    """A line for each case and runner. One for a paper has no backends, and statuses only if they say something."""
    rows = view.rows.to_dict("records")
    notes: dict[str, str] = {}
    columns = _leading_columns(view, view.rows, view.varying, for_paper)
    for measure in dict.fromkeys(["time", "speedup", y, "peak_mib"]):
        columns.append(Column(MEASURES[measure].title, [figure_cell(row, measure) for row in rows], True, True))
        columns.append(Column("95% interval", [Cell(_digits_of(row, measure)[1]) for row in rows], True))
    if not for_paper:
        columns.append(Column("backend", [Cell(row["backend"]) for row in rows]))
    statuses = []
    for row in rows:
        meanings = [wording(code).meaning for code in caveats_of(row) if code != FELL_BACK]
        texts = [*meanings, *paper_notes(row)] if for_paper else [row["note"]]
        statuses.append(Cell(full_status(row), marks=_marks(notes, *texts)))
    if notes or not for_paper or any(cell.text != "ok" for cell in statuses):
        columns.append(Column("status", statuses))
    caption = f"Median time ({view.timing}) and {view.title('speedup', view.rows)}. {view.setting}."
    if any(view.rows["_caveats"]):
        caption += " Figures in parentheses are in doubt, for the reason under status."
    return Table(caption, columns, view.rows["_comparison"].tolist(), notes)


def wide_table(view: View, x: str, measure: str, for_paper: bool) -> Table:
    """A line for each runner, and a column for each value of `x`."""
    equal = sizes_equal_to(x, view.rows, view.varying)
    others = [name for name in view.varying if name not in [x, *equal]]
    rows = view.rows.assign(_x=ranks(view.rows[x]), _runner=view.runner_names(view.rows))
    rows = rows.iloc[np.lexsort([ranks(rows[name]) for name in reversed(["_group", *others])])]
    rows = rows.assign(_line=group_numbers(rows, ["family", *others, "name", "_runner"]))
    firsts, heads = rows.drop_duplicates("_line"), rows.drop_duplicates("_x").sort_values("_x")
    if len(heads) > _MOST_COLUMNS:
        raise ValueError(f"--x {x} would make a table of {len(heads)} columns; choose some with --where {x}=A,B")

    by_x = {
        rank: Column(head or "not set", [Cell()] * len(firsts), to_right=True)
        for rank, head in zip(heads["_x"], view.shown(heads[x]), strict=True)
    }
    letters: dict[str, str] = {}
    notes: dict[str, str] = {}
    for row in rows.to_dict("records"):
        cell = figure_cell(row, measure)
        own = {wording(code).meaning: wording(code).letter for code in caveats_of(row, measure) if cell.text}
        letters |= own
        text, said = cell.text or why_missing(row, measure), _notes(row, for_paper, measure)
        is_explained = text == _NO_RATIO and "has no time" in "".join(said)
        marks = [*own.values(), *_marks(notes, *said, "" if is_explained else _EXPLAINED.get(text, ""))]
        by_x[row["_x"]].cells[row["_line"]] = Cell(text, cell.is_best, marks)
    what = "median time in ms" if measure == "time" else view.title(measure, rows)
    across = " = ".join(map(view.label, [x, *equal]))
    caption = f"{what[:1].upper()}{what[1:]} ({view.timing}) by {across}. {view.setting}."
    groups = group_numbers(firsts, ["_group", *others]).tolist()
    columns = [*_leading_columns(view, firsts, others, compact=True), *by_x.values()]
    return Table(caption, columns, groups, letters | notes, across=(across, len(by_x)))


def change_table(view: View, changes: list[Row], remarks: list[str], for_paper: bool) -> Table:
    """A line for each case and runner, with its verdict against the baseline."""
    columns = _leading_columns(view, view.rows, view.varying, compact=True)
    notes: dict[str, str] = {}
    columns.append(Column("judged on", [Cell(row["judged_on"].replace("time", "time (ms)")) for row in changes]))
    before = [Cell(figure_cell(row["_old"], row["judged_on"]).text if row["_old"] else "") for row in changes]
    now = [Cell(figure_cell(row, row["judged_on"]).text if row["_old"] else "") for row in changes]
    columns += [Column("before", before, True, True), Column("now", now, True, True)]
    shown = [_percentages(row["change"], row["change_low"], row["change_high"]) for row in changes]
    columns.append(Column("change in time", [Cell(change) for change, _ in shown], True, True))
    columns.append(Column("95% interval", [Cell(interval) for _, interval in shown], True))
    verdicts = [Cell(row["verdict"], marks=_marks(notes, row["reason"], *_notes(row, for_paper))) for row in changes]
    columns.append(Column("verdict", verdicts))
    statuses = [Cell(full_status(row)) for row in changes]
    if not for_paper or any(cell.text != "ok" for cell in statuses):
        columns.append(Column("status", statuses))
    caption = f"Change against the baseline ({view.timing}). {view.setting}."
    return Table(caption, columns, view.rows["_comparison"].tolist(), notes, remarks)


def figure_cell(row: Row, measure: str) -> Cell:
    """In parentheses, and never best, if it has a caveat."""
    value, _ = _digits_of(row, measure)
    if caveats_of(row, measure):
        return Cell(value and f"({value})")
    return Cell(value, bool(value) and measure in _SPEEDS and row.get("_best", False))


def why_missing(row: Row, measure: str) -> str:
    if math.isnan(row["median_ms"]) or (measure == "speedup" and row["status"] == "wrong"):
        return full_status(row, measure)
    return {"speedup": _NO_RATIO, "tokens_per_s": _NO_TOKENS}.get(measure, "no value")


def digits(value: float, low: float, high: float) -> tuple[str, str]:
    """The value, up to the first digit of its interval's half width, and the interval, rounded outwards."""
    if math.isnan(value):
        return "", ""
    supported = -math.inf if math.isnan(low) else -_leading_place((high - low) / 2) if high > low else math.inf
    first = _leading_place(value)
    decimals = int(min(max(supported, _FEWEST_DIGITS - 1 - first), _MOST_DIGITS - 1 - first))
    text = f"{round(value, decimals):.{max(decimals, 0)}f}"
    # A lower end far below the value gets a digit of its own, rather than becoming 0.
    return text, "" if math.isnan(low) else _interval(low, high, max(decimals, -_leading_place(low)), decimals)


def _digits_of(row: Row, measure: str) -> tuple[str, str]:
    value = row[MEASURES[measure].columns[0]]
    if measure not in _SPEEDS or not value > 0:
        form = ".0f" if value >= 100 else ".1f" if measure == "peak_mib" and value >= 1 else ".3g"
        return "" if math.isnan(value) else format(value, form), ""
    is_exact = measure == "speedup" and is_control(row) and row["speedup"] == 1
    return ("1", "") if is_exact else digits(*(row[name] for name in MEASURES[measure].columns))


def _percentages(change: float, low: float, high: float) -> tuple[str, str]:
    decimals = int(high - low < 2)
    text = "" if math.isnan(change) else f"{change:+z.{decimals}f}%"
    return text, "" if math.isnan(low) else _interval(low, high, decimals, decimals, "+z")


def _interval(low: float, high: float, low_decimals: int, high_decimals: int, sign: str = "") -> str:
    start = math.floor(low * 10**low_decimals + 1e-9) / 10**low_decimals  # 0.29 · 100 is just below 29.
    end = math.ceil(high * 10**high_decimals - 1e-9) / 10**high_decimals
    return f"[{start:{sign}.{max(low_decimals, 0)}f}, {end:{sign}.{max(high_decimals, 0)}f}]"


def _leading_place(value: float) -> int:
    return math.floor(math.log10(value) + 1e-9)


def _leading_columns(view: View, rows: pd.DataFrame, names: list[str], compact: bool) -> list[Column]:
    """The case, and the runner."""
    columns = [
        Column(view.label(name), list(map(Cell, view.shown(rows[name]))), to_right=rows[name].dtype.kind in "if")
        for name in ["family"] * (view.names_families and rows["family"].nunique() > 1) + names
    ]
    runners = view.runner_names(rows) if compact else view.shown(rows["name"])
    return [*columns, Column(view.labels.get("name", "runner"), list(map(Cell, runners)))]


def _notes(row: Row, for_paper: bool, measure: str = "speedup") -> list[str]:
    if for_paper:
        return paper_notes(row, measure)
    backend = [f"ran as {row['backend']}"] * (FELL_BACK in row["_caveats"])
    return ["; ".join(filter(None, [*backend, row["note"]]))]


def _marks(notes: dict[str, str], *texts: str) -> list[str]:
    """Numbers notes as they come. Equal ones share a number."""
    return [notes.setdefault(text, str(len(notes) + 1)) for text in texts if text]
