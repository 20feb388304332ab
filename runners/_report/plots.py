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
from .caveats import full_status
from .drawing import draw_bars, draw_sweep, scale_to
from .formats import one_line
from .tables import why_missing
from .view import MEASURES, View, distinct_texts, listed, sizes_equal_to, texts

_MOST_PANELS, _MOST_REMARKS = 12, 6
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
    rows: pd.DataFrame
    x: str | None  # None for bars
    title: str = ""
    x_label: str = ""


def as_file(draw: Callable[[], Figure], kind: str, **settings: Any) -> bytes:
    with matplotlib.style.context(["default", _STYLE]):
        content = io.BytesIO()
        draw().savefig(content, format=kind, metadata=_METADATA[kind], **settings)
    return content.getvalue()


def make_figure(view: View, x: str | None, measure: str) -> Figure:
    panels = [panel for _, rows in view.rows.groupby("family", sort=False) for panel in _panels(view, rows, x)]
    if len(panels) > _MOST_PANELS:
        narrowing = ", ".join(name for name in ["family", *view.varying] if view.rows[name].nunique() > 1)
        raise ValueError(f"the plot would have {len(panels)} panels; keep {_MOST_PANELS} with --where on {narrowing}")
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
        controls = ", ".join(map(view.label, distinct_texts(panel.rows["control"]))) or "the control"
        quantity = "time (ms)" if measure == "time" else one_line(f"speedup over {controls}")
        if panel.x:
            x_label = textwrap.wrap(one_line(panel.x_label), _TITLE_WIDTH)
            draw_sweep(axes, view, panel.rows, panel.x, measure, len(x_label))
            # One scale for a family's panels, so that equal heights mean equal values.
            scale_to(axes, view.rows[view.rows["family"] == panel.rows["family"].iloc[0]], measure)
            axes.set(xlabel="\n".join(x_label), ylabel=textwrap.fill(quantity, 30))
        else:
            draw_bars(axes, view, panel.rows, measure)
            axes.set_xlabel(textwrap.fill(quantity, 36))
    return figure


def _panels(view: View, rows: pd.DataFrame, x: str | None) -> list[_Panel]:
    """Of one family. By default `x` is the size or option with the most values."""
    varying = [name for name in view.varying if rows[name].nunique(dropna=False) > 1]
    numeric = [name for name in varying if name in [*SIZES, *view.run.options] and rows[name].dtype.kind in "if"]
    x = x or max(reversed(numeric), key=lambda name: rows[name].nunique(), default=None)
    if x not in varying:
        x = None
    # Sizes that follow x, such as an input as wide as the state, are part of the sweep.
    tied = [name for name in numeric if x in numeric and name != x]
    tied = [name for name in tied if len(rows[[x, name]].drop_duplicates()) == len(rows[[x]].drop_duplicates())]
    others = [name for name in varying if name != x and name not in tied]
    rows = rows.assign(_lacks_x=rows[x].isna() if x else True)

    panels = []
    for _, part in rows.groupby(group_numbers(rows, [*others, "_lacks_x"])):
        is_sweep = x is not None and part[x].nunique() > 1
        moving = [name for name in tied if part[name].nunique(dropna=False) > 1]
        named = [name for name in view.varying if not (is_sweep and name in [x, *moving])]
        named = [name for name in named if name != "control" or name in varying]
        values = {name: view.shown(part[name].iloc[:1])[0] for name in named}
        title = [view.label(part["family"].iloc[0])] if view.rows["family"].nunique() > 1 else []
        title += [
            value if name in ("hardware", "dtype", "options") else f"{view.label(name)}={value}"
            for name, value in values.items()
            if value
        ]
        panels.append(_Panel(part, x if is_sweep else None, ", ".join(title)))
        if x and is_sweep:
            equal = sizes_equal_to(x, part, moving)
            panels[-1].x_label = " = ".join(map(view.label, [x, *equal]))
            if along := [view.label(name) for name in moving if name not in equal]:
                panels[-1].x_label += f" (with {', '.join(along)} varying)"
    return panels


def _height(panel: _Panel, measure: str) -> float:
    title = 0.15 * sum(len(textwrap.wrap(text, _TITLE_WIDTH)) for text in (panel.title, panel.x_label))
    if not panel.x:
        return title + 0.5 + 0.2 * len(panel.rows)
    entries = len({(row["name"], full_status(row, measure)) for row in panel.rows.to_dict("records")})
    return title + _SWEEP_HEIGHT + 0.07 * entries


def _remarks(view: View, panels: list[_Panel], measure: str) -> list[str]:
    """What the marks mean, the points that a sweep lacks, and the rows' notes."""
    has_intervals = view.rows[MEASURES[measure][1]].notna().any()
    missing: dict[str, list[str]] = {}
    for panel in panels:
        if panel.x:
            rows = panel.rows[panel.rows[MEASURES[measure][0]].isna()]
            for row, value in zip(rows.to_dict("records"), texts(rows[panel.x]), strict=True):
                what = f"{view.label(row['name'])} ({why_missing(row, measure)}) at {view.label(panel.x)}"
                missing.setdefault(what, []).append(value)
    remarks = [f"Medians{' with 95% intervals' * bool(has_intervals)}; {view.timing}."]
    if missing:
        remarks.append(f"Not drawn: {'; '.join(f'{what} {listed(values)}' for what, values in missing.items())}.")
    notes = []
    for note, rows in view.rows[(view.rows["note"] != "") & view.rows["median_ms"].notna()].groupby("note", sort=False):
        places = [
            f"{view.label(name)} {listed(view.shown(rows[name]))}"
            for name in view.varying
            if rows[name].notna().all() and rows[name].nunique() < view.rows[name].nunique()
        ]
        subject = " at ".join(filter(None, [listed(view.shown(rows["name"])), ", ".join(places)]))
        notes.append(textwrap.shorten(f"{subject}: {note}", 200, placeholder="…"))
    if len(notes) > _MOST_REMARKS:
        notes[_MOST_REMARKS - 1 :] = [f"The table has {len(notes) - _MOST_REMARKS + 1} more notes."]
    return remarks + notes
