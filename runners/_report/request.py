"""Makes every output of one report, before any is written."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from .._core.columns import RESULT
from .._data.csv import as_csv
from .baseline import Run, compare, differences, unmatched
from .cases import find_cases
from .columns import COMPARISON
from .controls import control_of_each_family, with_controls
from .doubts import with_doubts
from .frames import distinct_texts
from .latex import as_latex
from .outputs import plot_kind
from .reading import Results, load
from .tables import Table, comparison_table, long_table, wide_table
from .text import as_markdown, as_text, one_line
from .view import column_named, make_view, one_timing, read_labels, where

_MOST_NAMED = 10


@dataclass
class Request:
    """The flags of `fastrnn.report`."""

    files: Sequence[Path]
    outputs: dict[str, Path]  # by flag
    phase: str | None
    clock: str | None
    where: Sequence[str]
    x: str | None
    y: str
    label: Sequence[str]
    control: Sequence[str]
    baseline: Path | None
    fail_slower: float | None


@dataclass
class Report:
    text: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # by flag
    notices: list[str] = field(default_factory=list)
    has_regressed: bool = False


def make_report(request: Request) -> Report:
    """Raises ValueError with one line for the user."""
    results = load(request.files)
    controls = control_of_each_family(results.frame, request.control)
    run = _prepared(results, controls)
    chosen = where(run.cases.frame, request.where)
    x = request.x and column_named(request.x, chosen, "--x")
    rows = one_timing(chosen, request.phase, request.clock)
    view = make_view(run.cases, rows, read_labels(run.cases.frame, request.label), x)
    report = Report()

    baseline = _prepared(load([request.baseline]), controls) if request.baseline else None
    if baseline:
        comparison = compare(view.rows, run, baseline, request.fail_slower)
        if (comparison["_place"] < 0).all():
            raise ValueError(f"{request.baseline} has none of these runners and cases for {view.timing}")
        counts = Counter(comparison["verdict"])
        remarks = [", ".join(f"{counts[word]} {word}" for word in ("faster", "slower", "same", "unclear")) + "."]
        lacking = _lacking(rows, run, baseline)
        remarks += differences(view.rows, comparison, run, baseline) + lacking
        if request.fail_slower is not None:
            report.notices += _regressions(view.rows, view.varying, comparison, request.fail_slower)
            report.notices += [one_line(f"not compared, and so not failed. {line}") for line in lacking]
            report.has_regressed = bool(comparison["regressed"].any())

    def table(compact: bool) -> Table:
        if baseline:
            return comparison_table(view, comparison, remarks, compact)
        return wide_table(view, x, request.y) if x else long_table(view, compact)

    if not request.outputs:
        report.text = as_text(table(compact=False))
    if "markdown" in request.outputs:
        report.files["markdown"] = as_markdown(table(compact=False)).encode()
    if "latex" in request.outputs:
        report.files["latex"] = as_latex(table(compact=True)).encode()
    if "plot" in request.outputs:
        from .plots import as_plot

        report.files["plot"] = as_plot(view, x, request.y, plot_kind(request.outputs["plot"]))
    if "csv" in request.outputs:
        exported = run.results.frame.loc[chosen.index, [*RESULT, *run.cases.environment]]
        if baseline:
            exported = exported.join(compare(chosen, run, baseline, request.fail_slower)[COMPARISON])
        report.files["csv"] = as_csv(exported).encode(errors="replace")

    if set(request.outputs) != {"csv"}:
        if not request.phase and {"train", "inference"} <= set(chosen["phase"].unique()):
            report.notices.append("this shows train; the results also have --phase inference")
        if unshown := view.unshown_differences():
            report.notices.append(f"the rows also differ in {one_line(', '.join(unshown))}")
    return report


def _prepared(results: Results, controls: dict[str, str]) -> Run:
    results = with_controls(results, controls) if controls else results
    cases = find_cases(results.frame)
    cases.frame = with_doubts(cases.frame)
    return Run(results, cases)


def _lacking(rows: pd.DataFrame, run: Run, baseline: Run) -> list[str]:
    old, first = baseline.cases.frame, rows.iloc[0]
    lacking = unmatched(run.cases.frame, old[(old["phase"] == first["phase"]) & (old["clock"] == first["clock"])])
    names = ", ".join(distinct_texts(lacking["name"]))
    return [f"Only in the baseline: {len(lacking)} of its rows, of {names}."] if len(lacking) else []


def _regressions(rows: pd.DataFrame, varying: list[str], comparison: pd.DataFrame, limit: float) -> list[str]:
    lines = []
    failing = comparison.index[comparison["regressed"]]
    for place in failing[:_MOST_NAMED]:
        row, change = rows.loc[[place]], comparison["change"][place]
        case = "".join(f" {name}={value}" for name in varying for value in distinct_texts(row[name]))
        what = (
            f"has status {row['status'].item()}" if pd.isna(change) else f"is {change:.1f}% slower (limit {limit:g}%)"
        )
        lines.append(one_line(f"regression: {row['name'].item()}{case} {what}"))
    if len(failing) > _MOST_NAMED:
        lines.append(f"and {len(failing) - _MOST_NAMED} more regressions")
    if unclear := int(((comparison["verdict"] == "unclear") & ~comparison["regressed"]).sum()):
        lines.append(f"unclear, and so not failed: {unclear} of {len(comparison)} rows")
    return lines
