"""A figure with a panel for each family and case, or for each sweep over one column."""

import io
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from .._core.columns import SIZES
from .cases import group_numbers
from .caveats import full_status, paper_notes
from .drawing import draw_bars, draw_sweep
from .formats import one_line
from .tables import why_missing
from .view import MEASURES, View, listed, share_a_name, sizes_equal_to, texts

_MOST_PANELS, _MOST_BARS = 12, 100
_PANEL_WIDTH, _SWEEP_HEIGHT = 3.4, 2.15  # inches; one panel fills a column of a two-column paper
_CHARACTERS_AN_INCH = 20
_TITLE_WIDTH = 38  # characters that fit over the axes, beside the names of bars
_STYLE = {
    **{"font.size": 8, "axes.titlesize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7},
    **{"legend.fontsize": 7, "legend.handlelength": 2.8, "legend.columnspacing": 1.2, "legend.labelspacing": 0.3},
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.linewidth": 0.6, "axes.axisbelow": True},
    **{"grid.color": "0.9", "grid.linewidth": 0.5, "hatch.linewidth": 0.4},
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "svg.fonttype": "none",
    "svg.hashsalt": "fastrnn",
}
# Without dates, the same results give the same file.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


@dataclass
class _Panel:
    rows: pd.DataFrame  # with `_series`, which numbers the lines, and `_case`, which follows a runner's name
    members: pd.DataFrame  # of its whole group
    x: str | None  # None for bars
    title: str = ""
    x_label: str = ""


def as_file(draw: Callable[[], Figure], kind: str, **settings: Any) -> bytes:
    with matplotlib.style.context(["default", _STYLE]):
        content = io.BytesIO()
        draw().savefig(content, format=kind, metadata=_METADATA[kind], **settings)
    return content.getvalue()


def make_figure(view: View, x: str | None, measure: str, one_panel: bool) -> Figure:
    groups = [view.rows] if one_panel else [rows for _, rows in view.rows.groupby("_group", sort=False)]
    panels = [panel for rows in groups for panel in _panels(view, rows, x, one_panel)]
    if len(panels) > _MOST_PANELS:
        narrowing = ", ".join(name for name in ["family", *view.varying] if view.rows[name].nunique() > 1)
        raise ValueError(f"the plot would have {len(panels)} panels; keep {_MOST_PANELS} with --where on {narrowing}")
    if any(not panel.x and len(panel.rows) > _MOST_BARS for panel in panels):
        raise ValueError(f"a panel would have more than {_MOST_BARS} bars; keep some with --where")
    across = min(len(panels), 2)
    bands = [panels[start : start + across] for start in range(0, len(panels), across)]
    heights = [max(_height(panel, measure) for panel in band) for band in bands]
    width = _PANEL_WIDTH * across
    remarks = map(one_line, [f"{view.setting}.", *_remarks(view, panels, measure)])
    footer = [line for remark in remarks for line in textwrap.wrap(remark, int(width * _CHARACTERS_AN_INCH))]
    footer_height = 0.11 * len(footer) + 0.06
    height = sum(heights) + footer_height

    figure = Figure((width, height))
    figure.set_layout_engine("constrained", rect=(0, footer_height / height, 1, 1 - footer_height / height))
    figure.text(0.06 / width, 0.04 / height, "\n".join(footer), fontsize=6, color="0.25", va="bottom")
    grid = figure.add_gridspec(len(bands), across, height_ratios=heights)
    for place, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(place, across)])
        axes.set_title(textwrap.fill(one_line(panel.title), _TITLE_WIDTH), loc="left")
        quantity = one_line(view.title(measure, panel.rows))
        if panel.x:
            x_label = textwrap.wrap(one_line(panel.x_label), _TITLE_WIDTH)
            draw_sweep(
                axes, view, panel.rows[panel.rows[panel.x].notna()], panel.members, panel.x, measure, len(x_label)
            )
            axes.set(xlabel="\n".join(x_label), ylabel=textwrap.fill(quantity, 30))
        else:
            draw_bars(axes, view, panel.rows, measure)
            axes.set_xlabel(textwrap.fill(quantity, 36))
    return figure


def _panels(view: View, rows: pd.DataFrame, x: str | None, one_panel: bool) -> list[_Panel]:
    """By default `x` is the size or option with the most values. Other settings part the panels, or else the lines."""
    # A size that one of several families ignores is no difference.
    varying = [name for name in view.varying if rows[name].nunique(dropna=one_panel and name in SIZES) > 1]
    numeric = [name for name in varying if name in [*SIZES, *view.run.options] and rows[name].dtype.kind in "if"]
    x = x or max(reversed(numeric), key=lambda name: rows[name].nunique(), default=None)
    if x not in varying:
        x = None
    # Sizes that follow x, such as an input as wide as the state, are part of the sweep.
    tied = [name for name in numeric if x in numeric and name != x]
    tied = [name for name in tied if rows.groupby(x, dropna=False)[name].nunique(name in SIZES).max() <= 1]
    others = [name for name in varying if name != x and name not in tied]
    of_lines = ["family"] * share_a_name(rows) + others * one_panel
    # Only a runner that has a case twice needs its repeats told apart.
    again = rows.duplicated(["family", "name", *(name for name in view.varying if name != "repeat")])
    lines = rows.assign(repeat=rows["repeat"].where(again.groupby([rows["family"], rows["name"]]).transform("any")))
    cases = [f", {text}" if text else "" for text in _described(view, lines, of_lines)]
    rows = rows.assign(_series=group_numbers(lines, ["name", *of_lines]), _case=cases)

    panels = []
    parts = group_numbers(rows.assign(_lacks_x=rows[x].isna() if x else True), [*others, "_lacks_x"])
    for _, part in rows.groupby(parts * (not one_panel)):
        is_sweep = x is not None and part[x].nunique() > 1
        moving = [name for name in tied if part[name].nunique() > 1]
        named = [name for name in view.varying if name not in of_lines and not (is_sweep and name in [x, *moving])]
        named = [name for name in named if name != "control" or name in varying]
        named = ["family"] * (view.names_families and part["family"].nunique() == 1) + named
        panels.append(_Panel(part, rows, x if is_sweep else None, _described(view, part[named].bfill()[:1], named)[0]))
        if x and is_sweep:
            equal = sizes_equal_to(x, part, moving)
            panels[-1].x_label = " = ".join(map(view.label, [x, *equal]))
            if along := [view.label(name) for name in moving if name not in equal]:
                panels[-1].x_label += f" (with {', '.join(along)} varying)"
    return panels


def _described(view: View, rows: pd.DataFrame, names: list[str]) -> list[str]:
    """Each row's values in the columns `names`."""
    parts: list[list[str]] = [[] for _ in range(len(rows))]
    for name in names:
        prefix = "" if name in ("family", "hardware", "dtype", "options") else f"{view.label(name)}="
        for part, value in zip(parts, view.shown(rows[name]), strict=True):
            part += [prefix + value] * bool(value)
    return list(map(", ".join, parts))


def _height(panel: _Panel, measure: str) -> float:
    title = 0.15 * sum(len(textwrap.wrap(text, _TITLE_WIDTH)) for text in (panel.title, panel.x_label))
    if not panel.x:
        return title + 0.5 + 0.2 * len(panel.rows)
    entries = len({(row["_series"], full_status(row, measure)) for row in panel.rows.to_dict("records")})
    return title + _SWEEP_HEIGHT + 0.07 * entries


def _remarks(view: View, panels: list[_Panel], measure: str) -> list[str]:
    """What the marks mean, the points that a sweep lacks, and what else a paper's reader needs."""
    value, low, _ = MEASURES[measure].columns
    missing: dict[str, list[str]] = {}
    notes: dict[str, list[str]] = {}
    for panel in panels:
        for row in panel.rows.to_dict("records"):
            name = view.label(row["name"]) + row["_case"]
            if panel.x and pd.isna(row[panel.x]):
                missing.setdefault(f"{name}, which has no", []).append(view.label(panel.x))
            elif panel.x and pd.isna(row[value]):
                what = f"{name} ({why_missing(row, measure)}) at {view.label(panel.x)}"
                missing.setdefault(what, []).extend(texts([row[panel.x]]))
            for note in paper_notes(row, measure) if pd.notna(row[value]) else []:
                notes.setdefault(note, []).append(view.label(row["name"]))
    kind = (
        "Medians with 95% intervals; "
        if view.rows[low].notna().any()
        else "Medians; " * (measure in ("time", "speedup"))
    )
    remarks = [f"{kind}{view.timing}."]
    if missing:
        remarks.append(f"Not drawn: {'; '.join(f'{what} {listed(values)}' for what, values in missing.items())}.")
    return remarks + [f"{listed(names)}: {note}." for note, names in notes.items()]
