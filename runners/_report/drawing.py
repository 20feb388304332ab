"""The marks in one panel. Filled marks and bands are kept for rows beyond doubt."""

import textwrap
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from .columns import MEASURES
from .digits import figures
from .doubts import Doubt, doubts_about, standings
from .text import one_line
from .view import View

# From Okabe and Ito's and Paul Tol's palettes for colour blindness, ordered so that neighbours differ in lightness.
_COLOURS = ["#0072B2", "#E69F00", "#882255", "#56B4E9", "#117733", "#CC79A7", "#332288", "#D55E00", "#44AA99"]
_MARKERS = "s^Dv<>ph"
_DASHES = ["-", (0, (5, 1.5)), (0, (6, 1.5, 1.5, 1.5))]  # Dots are for doubt.
_MOST_TICKS, _MOST_MARKERS = 8, 30
_DIGITS_AN_AXIS = 40


class Style(NamedTuple):
    colour: str
    marker: str
    dashes: Any


def runner_styles(rows: pd.DataFrame) -> dict[tuple[str, str], Style]:
    """By family and name, so that a runner looks the same in every panel. The first, the control, is black."""
    styles = {}
    for family, members in rows.groupby("family", sort=False):
        control = members["control"].iloc[0]
        styles[str(family), control] = Style("black", "o", "-")
        looks = map(Style, cycle(_COLOURS), cycle(_MARKERS), cycle(_DASHES))
        styles |= {(str(family), name): next(looks) for name in members["name"].unique() if name != control}
    return styles


def draw_sweep(
    axes: Axes,
    view: View,
    rows: pd.DataFrame,
    x: str,
    measure: str,
    styles: dict[tuple[str, str], Style],
    label_lines: int,
) -> None:
    """Lines with bands over numbers, and points side by side over anything else. `label_lines` is of the x label."""
    is_numeric = rows[x].dtype.kind in "if"
    stops = rows[x].drop_duplicates()
    stops = stops.sort_values() if is_numeric else stops
    places = stops.to_numpy(float) if is_numeric else np.arange(len(stops), dtype=float)
    rows = rows.assign(
        _runner=view.runner_names(rows), _standing=standings(rows, measure), _own=doubts_about(rows, measure)
    )
    drawn = rows[rows[MEASURES[measure][0]].notna()]
    names = list(drawn["name"].unique())

    entries = []
    for name in names:
        style = styles[rows["family"].iloc[0], name]
        shift = 0 if is_numeric else 0.6 * ((names.index(name) + 0.5) / len(names) - 0.5)
        for (runner, standing), points in drawn[drawn["name"] == name].groupby(["_runner", "_standing"], sort=False):
            # Stops without a point stay NaN, which breaks the line there.
            middle, low, high = points.set_index(x)[MEASURES[measure]].reindex(stops).to_numpy(float).T
            line = _draw_series(axes, places + shift, middle, low, high, style, int(points["_own"].iloc[0]), is_numeric)
            entries.append((line, one_line(str(runner) if standing == "ok" else f"{runner}: {standing}")))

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
    if entries:
        _legend(axes, entries, label_lines)


def scale_to(axes: Axes, rows: pd.DataFrame, measure: str) -> None:
    """Logarithmic if the values are far apart, and else from zero."""
    estimates = rows[MEASURES[measure]]
    least, most = float(estimates.min().min()), float(estimates.max().max())
    if most > 5 * least:
        margin = (most / least) ** 0.05
        axes.set(yscale="log", ylim=(least / margin, most * margin))
        _plain_ticks(axes.yaxis, most / least)
    elif most > 0:
        axes.set_ylim(0, 1.08 * most)


def draw_bars(axes: Axes, view: View, rows: pd.DataFrame, measure: str) -> None:
    """One case. Each bar starts at zero and is labelled with its figure, or with the reason that it has none."""
    middle, low, high = rows[MEASURES[measure]].to_numpy(float).T
    values, _ = figures(rows[MEASURES[measure]].to_numpy(float))
    is_control = (rows["name"] == rows["control"]).tolist()
    ends = np.nan_to_num(np.fmax(middle, high))
    parts = zip(standings(rows, measure), doubts_about(rows, measure).tolist(), rows["_best"].tolist(), strict=True)
    for place, (standing, doubts, is_best) in enumerate(parts):
        value = values[place]
        if value and measure == "speedup":
            value = "1×" if is_control[place] else f"{value}×"
        if not value:
            label = "no ratio" if standing == "ok" else standing
        elif doubts:
            axes.barh(place, middle[place], 0.7, facecolor="white", edgecolor="0.45", hatch="//////", linewidth=0.5)
            label = f"({value}) {standing}"
        else:
            axes.barh(place, middle[place], 0.7, color="0.7" if is_control[place] else "#3B8BC2")
            label = value
        if high[place] > low[place]:
            _draw_intervals(axes, [middle[place]], [place], xerr=_errors(middle, low, high)[:, [place]], ecolor="black")
        is_good = bool(value) and not doubts
        font: Any = {"style": "normal" if is_good else "italic", "weight": "bold" if is_best and is_good else "normal"}
        axes.annotate(label, (ends[place], place), (3, 0), textcoords="offset points", va="center", size=7, **font)
    if measure == "speedup":
        axes.axvline(1, color="0.6", linewidth=0.5, zorder=0.5)
    axes.set_yticks(range(len(rows)), [textwrap.fill(one_line(name), 28) for name in view.runner_names(rows)])
    axes.tick_params("y", length=0)
    axes.set(xlim=(0, 1.15 * ends.max() or 1), ylim=(len(rows) - 0.5, -0.5))


def _draw_series(
    axes: Axes,
    places: np.ndarray,
    middle: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    style: Style,
    doubts: int,
    is_joined: bool,
) -> Any:
    look: dict[str, Any] = {"color": style.colour, "marker": style.marker, "markersize": 3.5, "linewidth": 1.1}
    look["linestyle"] = style.dashes
    if doubts:
        look |= {"markerfacecolor": "none", "markersize": 5.5, "markeredgewidth": 0.7, "linestyle": (0, (1, 2))}
    if doubts & int(Doubt.WRONG):
        look |= {"marker": "x", "markersize": 4.5, "markeredgewidth": 1.1}
    if not is_joined or doubts & int(Doubt.WRONG):
        look["linestyle"] = "none"

    padded = np.pad(~np.isnan(middle), 1)
    is_alone = padded[1:-1] & ~padded[:-2] & ~padded[2:]
    if is_joined and not doubts:
        axes.fill_between(places, low, high, color=style.colour, alpha=0.2, linewidth=0)
        look["markevery"] = (is_alone | (np.arange(len(places)) % -(-len(places) // _MOST_MARKERS) == 0)).tolist()
    # A band needs two neighbours, and is a sign of trust.
    whiskers = (high > low) & (is_alone | bool(doubts) | (not is_joined))
    if whiskers.any():
        errors = _errors(middle, low, high)[:, whiskers]
        _draw_intervals(axes, places[whiskers], middle[whiskers], yerr=errors, ecolor=style.colour)
    return axes.plot(places, middle, zorder=3, **look)[0]


def _apart(ticks: list[int], positions: np.ndarray, labels: list[str]) -> list[int]:
    """Without those whose label would run into the one before, as 16 and 20 would read 1620."""
    digit = np.ptp(positions) / _DIGITS_AN_AXIS
    kept = ticks[:1]
    for tick in ticks[1:]:
        if positions[tick] - positions[kept[-1]] >= digit * ((len(labels[tick]) + len(labels[kept[-1]])) / 2 + 0.5):
            kept.append(tick)
    return kept


def _errors(middle: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    return np.array([middle - low, high - middle])


def _draw_intervals(axes: Axes, x: Any, y: Any, **look: Any) -> None:
    axes.errorbar(x, y, fmt="none", elinewidth=0.6, capsize=1.5, capthick=0.6, **look)


def _plain_ticks(axis: Axis, span: float) -> None:
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 300 else (1,)))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _legend(axes: Axes, entries: list[tuple[Any, str]], label_lines: int) -> None:
    """Below the axes, where it hides no point."""
    longest = max(len(text) for _, text in entries)
    legend = axes.legend(
        [line for line, _ in entries],
        [" "] * len(entries),
        ncols=min(max(46 // (longest + 5), 1), 3),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.3 + 1.4 * label_lines,
        borderpad=0,
        frameon=False,
        handlelength=2.8,
        columnspacing=1.2,
        labelspacing=0.3,
    )
    # Set afterwards, since a legend leaves out a label that starts with an underscore.
    for label, (_, text) in zip(legend.get_texts(), entries, strict=True):
        label.set_text(textwrap.fill(text, 44))
