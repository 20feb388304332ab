"""What a table holds, whatever its format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from .columns import MEASURES
from .digits import figures, percentages
from .doubts import WORDING, Doubt, doubts_about, standings, wordings
from .frames import distinct_texts, group_numbers, texts
from .view import View, ranks, sizes_equal_to

_MOST_COLUMNS = 40
_BEST = "the fastest verified runner of each case, with any whose interval overlaps its own"


@dataclass
class Column:
    header: str
    cells: list[str]
    is_figure: bool = False  # The report wrote the cells itself, so they need no escaping.
    to_right: bool = False
    is_signed: bool = False
    best: Sequence[bool] = ()
    marks: Sequence[str] = ()  # each cell's keys into the table's notes, joined by commas


@dataclass
class Table:
    caption: str
    columns: list[Column]
    groups: list[int]  # for each line; lines that belong together have one number
    notes: dict[str, str] = field(default_factory=dict)  # by mark
    remarks: list[str] = field(default_factory=list)

    def caption_with(self, emphasis: str) -> str:
        has_best = any(any(column.best) for column in self.columns)
        return f"{self.caption} {emphasis}: {_BEST}." if has_best else self.caption


def long_table(view: View, compact: bool) -> Table:
    """A line for each case and runner. A compact one has no backends, and statuses only if they say something."""
    rows = view.rows
    columns = [*_case_columns(view, rows, view.varying), _runner_column(view, rows, compact)]
    for measure, header in ("time", "time (ms)"), ("speedup", "speedup"):
        values, intervals = _figures(rows, measure)
        columns.append(Column(header, values, True, True, best=_best(rows, measure)))
        columns.append(Column("95% interval", intervals, True))
    peaks = ["" if np.isnan(peak) else f"{peak:.{int(peak < 100)}f}" for peak in rows["peak_mib"].tolist()]
    columns.append(Column("peak MiB", peaks, True, True))
    if not compact:
        columns.append(Column("backend", texts(rows["backend"])))
    marks, notes = numbered(_row_notes(rows, with_backend=compact))
    statuses = standings(rows)
    if notes or not compact or set(statuses) != {"ok"}:
        columns.append(Column("status", statuses, marks=marks))
    caption = f"Median time ({view.timing}) and speedup over {view.controls}. {view.setting}."
    if (rows["_doubts"] > 0).any():
        caption += " Figures in parentheses are in doubt, for the reason under status."
    return Table(caption, [column for column in columns if any(column.cells)], rows["_contest"].tolist(), notes)


def wide_table(view: View, x: str, measure: str) -> Table:
    """A line for each runner, and a column for each value of `x`."""
    rows = view.rows
    equal = sizes_equal_to(x, rows, view.varying)
    others = [name for name in view.varying if name not in [x, *equal]]
    rows = rows.assign(_x=ranks(rows[x]), _runner=view.runner_names(rows))
    rows = rows.iloc[np.lexsort([ranks(rows[name]) for name in reversed(["family", *others])])]
    line_of = group_numbers(rows, ["family", *others, "name", "_runner"])
    firsts = rows.iloc[np.unique(line_of, return_index=True)[1]]
    heads = rows.drop_duplicates("_x").sort_values("_x")
    if len(heads) > _MOST_COLUMNS:
        raise ValueError(f"--x {x} would make a table of {len(heads)} columns; choose some with --where {x}=A,B")

    values, _ = _figures(rows, measure)
    doubts = [doubt if value else 0 for doubt, value in zip(doubts_about(rows, measure).tolist(), values, strict=True)]
    reasons = ["no ratio" if standing == "ok" else standing for standing in standings(rows, measure)]
    numbers, notes = numbered(_row_notes(rows, with_backend=True))
    lines = len(firsts)
    by_x = {
        rank: (head, [""] * lines, [False] * lines, [""] * lines)
        for rank, head in zip(heads["_x"].tolist(), view.shown(heads[x]), strict=True)
    }
    parts = rows["_x"].tolist(), line_of.tolist(), values, reasons, _best(rows, measure), doubts, numbers
    for rank, line, value, reason, is_best, doubt, number in zip(*parts, strict=True):
        _, cells, best, marks = by_x[rank]
        cells[line], best[line] = value or reason, is_best
        marks[line] = ",".join(filter(None, [*(wording.letter for wording in wordings(doubt)), number]))

    columns = [*_case_columns(view, firsts, others), _runner_column(view, firsts, compact=True)]
    for head, cells, best, marks in by_x.values():
        columns.append(Column(head or "not set", cells, True, True, best=best, marks=marks))
    letters = {wording.letter: wording.meaning for wording in WORDING.values() if wording in wordings(_union(doubts))}
    what = "Median time in ms" if measure == "time" else f"Speedup over {view.controls}"
    caption = f"{what} ({view.timing}) by {' = '.join(map(view.label, [x, *equal]))}. {view.setting}."
    return Table(caption, columns, group_numbers(firsts, ["family", *others]).tolist(), letters | notes)


def comparison_table(view: View, comparison: pd.DataFrame, remarks: list[str], compact: bool) -> Table:
    """A line for each case and runner, with its verdict against the baseline."""
    rows = view.rows
    columns = [*_case_columns(view, rows, view.varying), _runner_column(view, rows, compact=True)]
    columns.append(Column("judged on", [{"time": "time (ms)"}.get(basis, basis) for basis in comparison["judged_on"]]))
    for side in "before", "now":
        estimates = comparison[[side, f"_{side}_low", f"_{side}_high"]].to_numpy(float)
        is_exact = (rows["name"] == rows["control"]) & (comparison["judged_on"] == "speedup") & (comparison[side] == 1)
        columns.append(Column(side, _guarded(estimates, comparison[f"_{side}_doubts"], is_exact)[0], True, True))
    changes, intervals = percentages(comparison[["change", "change_low", "change_high"]].to_numpy(float))
    columns.append(Column("change in time", changes, True, True, is_signed=True))
    columns.append(Column("95% interval", intervals, True, is_signed=True))
    marks, notes = numbered(comparison["reason"].tolist(), _row_notes(rows, with_backend=True))
    columns.append(Column("verdict", comparison["verdict"].tolist(), marks=marks))
    statuses = standings(rows)
    if not compact or set(statuses) != {"ok"}:
        columns.append(Column("status", statuses))
    caption = f"Change against the baseline ({view.timing}). {view.setting}."
    return Table(
        caption, [column for column in columns if any(column.cells)], rows["_contest"].tolist(), notes, remarks
    )


def _case_columns(view: View, rows: pd.DataFrame, names: list[str]) -> list[Column]:
    family = ["family"] if len(distinct_texts(rows["family"])) > 1 else []
    return [
        Column(view.label(name), view.shown(rows[name]), to_right=pd.api.types.is_numeric_dtype(rows[name]))
        for name in [*family, *names]
    ]


def _runner_column(view: View, rows: pd.DataFrame, compact: bool) -> Column:
    return Column(view.labels.get("name", "runner"), view.runner_names(rows) if compact else view.shown(rows["name"]))


def _figures(rows: pd.DataFrame, measure: str) -> tuple[list[str], list[str]]:
    estimates = rows[MEASURES[measure]].to_numpy(float)
    is_exact = (rows["name"] == rows["control"]) & (rows["speedup"] == 1) & (measure == "speedup")
    return _guarded(estimates, doubts_about(rows, measure), is_exact)


def _guarded(estimates: np.ndarray, doubts: pd.Series, is_exact: pd.Series) -> tuple[list[str], list[str]]:
    """Values, in parentheses if they are in doubt, and their intervals."""
    values, intervals = figures(estimates)
    for place in np.flatnonzero(is_exact).tolist():  # a control's speedup
        values[place], intervals[place] = "1", ""
    for place in np.flatnonzero(doubts > 0).tolist():
        values[place] = values[place] and f"({values[place]})"
    return values, intervals


def _best(rows: pd.DataFrame, measure: str) -> list[bool]:
    return (rows["_best"] & (doubts_about(rows, measure) == 0) & rows[MEASURES[measure][0]].notna()).tolist()


def _row_notes(rows: pd.DataFrame, with_backend: bool) -> list[str]:
    fell_back = (rows["_doubts"] & int(Doubt.FELL_BACK) > 0) & with_backend
    parts = zip(rows["note"].tolist(), rows["backend"].tolist(), fell_back.tolist(), strict=True)
    return [f"ran as {backend}{'; ' * bool(note)}{note}" if fell else note for note, backend, fell in parts]


def numbered(*kinds: list[str]) -> tuple[list[str], dict[str, str]]:
    """Each row's marks, and the note behind each mark."""
    numbers: dict[str, str] = {}
    marks = [
        ",".join(numbers.setdefault(note, str(len(numbers) + 1)) for note in notes if note) if any(notes) else ""
        for notes in zip(*kinds, strict=True)
    ]
    return marks, {number: note for note, number in numbers.items()}


def _union(doubts: Iterable[int]) -> int:
    return int(np.bitwise_or.reduce(list(doubts)))
