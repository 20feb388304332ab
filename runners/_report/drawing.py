"""The marks in one panel. Filled marks and bands are kept for rows without a caveat."""

import textwrap
from itertools import chain, cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from .caveats import caveats_of, full_status, is_control
from .formats import one_line
from .tables import figure_cell, why_missing
from .view import MEASURES, View

# From Okabe and Ito's and Paul Tol's palettes for colour blindness, ordered so that neighbours differ in lightness.
_COLOURS = ["#0072B2", "#E69F00", "#882255", "#56B4E9", "#117733", "#CC79A7", "#332288", "#D55E00", "#44AA99"]
_MARKERS = "s^Dv<>ph"
_DASHES = ["-", (0, (5, 1.5)), (0, (6, 1.5, 1.5, 1.5))]  # Dots are for caveats.
_MOST_TICKS, _MOST_MARKERS = 8, 30
_DIGITS_AN_AXIS = 40
_BELOW: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderpad": 0, "frameon": False}
_WHISKERS: Any = {"fmt": "none", "elinewidth": 0.6, "capsize": 1.5, "capthick": 0.6}


def draw_sweep(
    axes: Axes, view: View, rows: pd.DataFrame, members: pd.DataFrame, x: str, measure: str, label_lines: int
) -> None:
    """Lines with bands over numbers, and points side by side over anything else. `label_lines` is of the x label.

    `members` are the rows of all panels that share this one's scale, and the look of each runner.
    """
    is_numeric = rows[x].dtype.kind in "if"
    stops = rows[x].drop_duplicates()
    stops = stops.sort_values() if is_numeric else stops
    places = stops.to_numpy(float) if is_numeric else np.arange(len(stops), dtype=float)
    statuses = [full_status(row, measure) for row in rows.to_dict("records")]
    rows = rows.assign(_runner=view.runner_names(rows) + rows["_case"], _status=statuses)
    drawn = rows[rows[MEASURES[measure].columns[0]].notna()]
    names = list(drawn["_series"].unique())

    looks = chain([("black", "o", "-")], zip(cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES)))
    control = members.loc[members["name"] == members["control"], "_series"].tolist()[:1] or [None]  # It is black.
    styles = dict(zip(dict.fromkeys([*control, *members["_series"]]), looks, strict=False))
    entries = []
    for name in names:
        shift = 0 if is_numeric else 0.6 * ((names.index(name) + 0.5) / len(names) - 0.5)
        for (runner, status), points in drawn[drawn["_series"] == name].groupby(["_runner", "_status"], sort=False):
            # Stops without a point stay NaN, which breaks the line there.
            estimates = points.set_index(x)[MEASURES[measure].columns].reindex(stops).to_numpy(float).T
            caveats = caveats_of(points.iloc[0].to_dict(), measure)
            line = _draw_series(axes, places + shift, estimates, styles[name], caveats, is_numeric)
            entries.append((line, one_line(str(runner) if status == "ok" else f"{runner}: {status}")))

    if is_numeric and places[0] > 0 and places[-1] >= 4 * places[0] and np.ptp(np.diff(places)) > 0:
        axes.set_xscale("log")
    labels = view.shown(stops)
    ticks = list(range(0, len(stops), -(-len(stops) // _MOST_TICKS)))
    if is_numeric:
        ticks = _apart(ticks, np.log(places) if axes.get_xscale() == "log" else places, labels)
    axes.set_xticks(places[ticks], [textwrap.fill(one_line(labels[tick]), 14) for tick in ticks])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    if not is_numeric:
        axes.set_xlim(-0.5, len(stops) - 0.5)
    axes.grid(True)
    _scale_to(axes, members, measure)
    if entries:
        _legend(axes, entries, label_lines)


def _scale_to(axes: Axes, rows: pd.DataFrame, measure: str) -> None:
    """Logarithmic if the values are far apart, and else from zero."""
    estimates = rows[MEASURES[measure].columns].replace(np.inf, np.nan)
    least, most = float(estimates.min().min()), float(estimates.max().max())
    if measure == "speedup":
        least, most = min(1, least), max(1, most)
        axes.axhline(1, color="0.6", linewidth=0.5, zorder=1)
    if most > 5 * least > 0:
        margin = (most / least) ** 0.05
        axes.set(yscale="log", ylim=(least / margin, most * margin))
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if most < 300 * least else (1,)))
        axes.yaxis.set_minor_formatter(ticker.NullFormatter())
    elif most > 0:
        axes.set_ylim(0, 1.08 * most)
    axes.yaxis.set_major_formatter(ticker.EngFormatter(sep="") if most >= 1e5 else "{x:g}")


def draw_bars(axes: Axes, view: View, rows: pd.DataFrame, measure: str) -> None:
    """One case. Each bar starts at zero and is labelled with its figure, or with the reason that it has none."""
    middle, low, high = rows[MEASURES[measure].columns].replace(np.inf, np.nan).to_numpy(float).T
    errors = np.array([middle - low, high - middle])
    ends = np.nan_to_num(np.fmax(middle, high))
    for place, row in enumerate(rows.to_dict("records")):
        cell = figure_cell(row, measure)
        value = cell.text.strip("()") + "×" * (measure == "speedup")
        is_sound = bool(cell.text) and not caveats_of(row, measure)
        if is_sound:
            axes.barh(place, middle[place], 0.7, color="0.7" if is_control(row) else "#3B8BC2")
            label = value
        elif cell.text:
            axes.barh(place, middle[place], 0.7, facecolor="white", edgecolor="0.45", hatch="//////", linewidth=0.5)
            label = f"({value}) {full_status(row, measure)}"
        else:
            label = why_missing(row, measure)
        if high[place] > low[place]:
            axes.errorbar(middle[place], place, xerr=errors[:, [place]], ecolor="black", **_WHISKERS)
        font: Any = {"style": "normal" if is_sound else "italic", "weight": "bold" if cell.is_best else "normal"}
        axes.annotate(
            one_line(label), (ends[place], place), (3, 0), textcoords="offset points", va="center", size=7, **font
        )
    if measure == "speedup":
        axes.axvline(1, color="0.6", linewidth=0.5, zorder=0.5)
    names = view.runner_names(rows) + rows["_case"]
    axes.set_yticks(range(len(rows)), [textwrap.fill(one_line(name), 28) for name in names])
    axes.tick_params("y", length=0)
    axes.set(xlim=(0, 1.15 * ends.max() or 1), ylim=(len(rows) - 0.5, -0.5))


def _draw_series(
    axes: Axes, places: np.ndarray, estimates: np.ndarray, style: tuple, caveats: list[str], is_joined: bool
) -> Any:
    middle, low, high = estimates
    colour, marker, dashes = style
    look: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 3.5, "linewidth": 1.1, "linestyle": dashes}
    if caveats:
        look |= {"markerfacecolor": "none", "markersize": 5.5, "markeredgewidth": 0.7, "linestyle": (0, (1, 2))}
    if "wrong" in caveats:
        look |= {"marker": "x", "markersize": 4.5, "markeredgewidth": 1.1}
    if not is_joined or "wrong" in caveats:
        look["linestyle"] = "none"

    padded = np.pad(~np.isnan(middle), 1)
    is_alone = padded[1:-1] & ~padded[:-2] & ~padded[2:]
    if is_joined and not caveats:
        axes.fill_between(places, low, high, color=colour, alpha=0.2, linewidth=0)
        look["markevery"] = (is_alone | (np.arange(len(places)) % -(-len(places) // _MOST_MARKERS) == 0)).tolist()
    # A band needs two neighbours, and is a sign of trust.
    whiskers = (high > low) & (is_alone | bool(caveats) | (not is_joined))
    if whiskers.any():
        errors = np.array([middle - low, high - middle])[:, whiskers]
        axes.errorbar(places[whiskers], middle[whiskers], errors, ecolor=colour, **_WHISKERS)
    return axes.plot(places, middle, zorder=3, **look)[0]


def _apart(ticks: list[int], positions: np.ndarray, labels: list[str]) -> list[int]:
    """Without those whose label would run into the one before, as 16 and 20 would read 1620."""
    digit = np.ptp(positions) / _DIGITS_AN_AXIS
    kept = ticks[:1]
    for tick in ticks[1:]:
        if positions[tick] - positions[kept[-1]] >= digit * ((len(labels[tick]) + len(labels[kept[-1]])) / 2 + 0.5):
            kept.append(tick)
    return kept


def _legend(axes: Axes, entries: list[tuple[Any, str]], label_lines: int) -> None:
    """Below the axes, where it hides no point."""
    lines, texts = zip(*entries, strict=True)
    longest = max(map(len, texts))
    columns = min(max(46 // (longest + 5), 1), 3)
    legend = axes.legend(lines, [" "] * len(lines), ncols=columns, borderaxespad=3.3 + 1.4 * label_lines, **_BELOW)
    # Set afterwards, since a legend leaves out a label that starts with an underscore.
    for label, text in zip(legend.get_texts(), texts, strict=True):
        label.set_text(textwrap.fill(text, 44))
