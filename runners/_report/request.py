"""Makes every output of one report, before any is written."""

from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field

import pandas as pd

from ..._defaults import PLOT_FORMATS
from ..._values import unknown_name
from .._core.columns import CHANGE, FAILURES, RESULT
from .._data.csv import as_csv
from .._data.files import check_not_saved_run, check_writable, is_stream
from .._data.results import Results, Row, load
from .baseline import Gate, differences, find_changes, left_out
from .cases import INCIDENTAL, Run, find_cases
from .caveats import to_export
from .controls import control_of_each_family, with_controls, with_versus
from .formats import as_latex, as_markdown, as_text, one_line
from .tables import Table, change_table, long_table, wide_table
from .view import VERSIONS, column_named, listed, make_view, measure_named, one_timing, read_labels, texts, where

_MOST_NAMED = 10
_GLOSSES = {"user_code": "user_code (a hash of the files that define your own runners)"}


@dataclass
class Report:
    text: str = ""
    files: dict[str, bytes] = field(default_factory=dict)  # by flag
    notices: list[str] = field(default_factory=list)
    has_regressed: bool = False


def make_report(request: Namespace) -> Report:
    """`request` has the flags, and as `outputs` the paths by flag. Raises ValueError with one line for the user."""
    _check_outputs(request)
    results = load(request.files)
    controls = control_of_each_family(results.frame, request.control)
    if request.versus is not None and request.versus not in set(results.frame["name"]):
        raise ValueError(f"--versus: {unknown_name('runner', request.versus, results.frame['name'].unique())}")

    def prepared(results: Results) -> Run:
        return find_cases(with_versus(with_controls(results, controls), request.versus))

    run = prepared(results)
    chosen = where(run.frame, request.where)
    x = request.x and column_named(request.x, chosen, "--x")
    rows = one_timing(chosen, request.phase, request.clock)
    view = make_view(run, rows, read_labels(run.frame, request.label), x)
    y = measure_named(request.y, rows)
    gate = Gate(request.fail_slower, request.judge, request.strict)
    report = Report()

    baseline = request.baseline and prepared(load([request.baseline]))
    if baseline:
        changes = find_changes(view.rows, run, baseline, gate)
        if not any(row["_old"] for row in changes):
            raise ValueError(f"{request.baseline} has none of these runners and cases for {view.timing}")
        counts = Counter(row["verdict"] for row in changes)
        words = ["faster", "slower", "same", "unclear", *["drift"] * ("drift" in counts)]
        summary = ", ".join(f"{counts[word]} {word}" for word in words) + "."
        lacking = left_out(changes[0], run, baseline)
        if request.fail_slower is not None:
            report.notices += _regressions(changes, view.varying, request.fail_slower)
            report.notices += [one_line(f"not compared, and so not failed. {line}") for line in lacking]
            report.has_regressed = any(row["regressed"] for row in changes)

    def table(for_paper: bool) -> Table:
        if baseline:
            changed = differences(changes, run, baseline, ["hardware", "threads", *VERSIONS] if for_paper else [])
            return change_table(view, changes, [summary, *changed, *lacking], for_paper)
        return wide_table(view, x, y, for_paper) if x else long_table(view, y, for_paper)

    if not request.outputs:
        report.text = as_text(table(for_paper=False))
    if "markdown" in request.outputs:
        report.files["markdown"] = as_markdown(table(for_paper=False)).encode()
    if "latex" in request.outputs:
        report.files["latex"] = as_latex(table(for_paper=True)).encode()
    if "plot" in request.outputs:
        from .plots import as_file, make_figure

        kind = request.outputs["plot"].suffix.lower()[1:]
        report.files["plot"] = as_file(lambda: make_figure(view, x, y, request.one_panel), kind, dpi=300)
    if "csv" in request.outputs:
        exported = run.results.frame.loc[chosen.index, [*RESULT, *run.environment]]
        exported["caveats"] = list(map(to_export, chosen.to_dict("records")))
        if baseline:
            exported = exported.join(pd.DataFrame(find_changes(chosen, run, baseline, gate), chosen.index, CHANGE))
        report.files["csv"] = as_csv(exported).encode(errors="replace")

    if set(request.outputs) != {"csv"}:
        if not request.phase and {"train", "inference"} <= set(chosen["phase"].unique()):
            report.notices.append("this shows train; the results also have --phase inference")
        if {"latex", "plot"} & set(request.outputs) and (noted := (rows["note"] != "").sum()):
            report.notices.append(f"LaTeX and plots leave out the notes of {noted} rows; the printed table has them")
        others = [name for name in run.environment if name not in [*view.varying, *INCIDENTAL]]
        # An empty cell was not recorded, or does not apply.
        if unshown := [_GLOSSES.get(name, name) for name in others if len(set(rows[name]) - {""}) > 1]:
            report.notices.append(f"the rows also differ in {one_line(', '.join(unshown))}")
    return report


def _check_outputs(request: Namespace) -> None:
    """That each can be written, and would replace neither results nor another output."""
    taken = [(path, "is an input") for path in [*request.files, request.baseline] if path]
    for flag, path in request.outputs.items():
        if flag == "plot" and path.suffix.lower() not in PLOT_FORMATS:
            raise ValueError(f"--plot {path}: expected a name that ends in .pdf, .png or .svg")
        check_writable(path)
        if is_stream(path):
            continue
        for other, use in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"--{flag} {path}: that file {use}; choose another name")
        check_not_saved_run(f"--{flag}", path)
        taken.append((path, f"is also written by --{flag}"))


def _regressions(changes: list[Row], varying: list[str], limit: float) -> list[str]:
    lines = []
    drifts = []
    for row in changes:
        what = row["name"] + "".join(f" {name}={value}" for name in varying for value in texts([row[name]]) if value)
        if row["verdict"] == "drift":
            drifts.append(f"{what} by {row['change']:+.1f}%")
        elif row["regressed"] and row["verdict"] == "slower":
            lines.append(f"regression: {what} is {row['change']:.1f}% slower (limit {limit:g}%)")
        elif row["regressed"]:
            cause = f"has status {row['status']}" if row["status"] in FAILURES else "is unclear, which --strict fails"
            lines.append(f"regression: {what} {cause}")
    if len(lines) > _MOST_NAMED:
        lines[_MOST_NAMED:] = [f"and {len(lines) - _MOST_NAMED} more regressions"]
    if drifts:
        lines.append(f"drift of a control, and so not failed: {listed(drifts)}")
    if unclear := sum(row["verdict"] == "unclear" and not row["regressed"] for row in changes):
        lines.append(f"unclear, and so not failed: {unclear} of {len(changes)} rows")
    return list(map(one_line, lines))
