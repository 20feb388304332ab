"""The scoreboard's ratios as one picture, in which no meaning rests on colour."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .scores import CLOCKS, NOT_MEASURED, Score

_SOUND: Any = {"facecolor": "#9CC7E6", "edgecolor": "#1F5F8B", "linewidth": 0.5}
_HATCHED: Any = {"facecolor": "white", "edgecolor": "0.4", "linewidth": 0.5, "hatch": "//////"}
_WALL: Any = {"marker": "o", "color": "black", "markerfacecolor": "white", "markersize": 4, "linestyle": "none"}


def make_figure(scores: Sequence[Score]) -> Figure:
    """Two panels side by side on one scale, which keeps it low enough for a first screen."""
    scores = [score for score in scores if score.caveats != [NOT_MEASURED]] or scores
    lines = -(-len(scores) // 2)
    figure = Figure((10, 1.3 + 0.22 * lines), layout="constrained")
    values = [value for score in scores for clock in CLOCKS if (value := score.cell("speedup", clock)) > 0]
    least, most = min([1, *values]) / 1.15, 2 * max([1, *values])
    for axes, part in zip(figure.subplots(1, 2), (scores[:-lines], scores[-lines:]), strict=True):
        axes.set(xscale="log", xlim=(least, most), ylim=(lines - 0.4, -0.6))
        _draw_panel(axes, part)

    legend = {
        "device clock, unless the row says wall": Patch(**_SOUND),
        "the same, slower or with a caveat": Patch(**_HATCHED),
        "wall clock": Line2D([], [], **_WALL),
    }
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False, fontsize=8)
    peers = {score.row.runners.group: score.row.runners.peer_title for score in scores}
    cards = " and ".join(filter(None, dict.fromkeys(score.card for score in scores)))
    caption = f"Forward plus backward on {cards}, unless a row says inference. "
    caption += f"Peers: {'; '.join(f'{peer} ({of})' for of, peer in peers.items())}."
    figure.supxlabel(textwrap.fill(caption, 185), fontsize=7, color="0.25")
    return figure


def _draw_panel(axes: Axes, scores: Sequence[Score]) -> None:
    for place, score in enumerate(scores):
        ratio, wall = score.cell("speedup"), score.cell("speedup", "wall")
        is_sound = not score.remarks
        words = [f"{ratio:.2f}×"] * (ratio > 0) + [f"wall {wall:.2f}×"] * (wall < 1) + score.caveats
        if ratio > 0:
            axes.barh(place, ratio - 1, 0.62, left=1, **(_SOUND if is_sound else _HATCHED))
        axes.plot(wall, place, **_WALL)
        label = textwrap.fill(", ".join(words), 32, max_lines=2, placeholder="…")
        text: Any = {"va": "center", "size": 6 if "\n" in label else 7.5, "style": "normal" if is_sound else "italic"}
        axes.annotate(label, (np.nanmax([1, ratio, wall]), place), (5, 0), textcoords="offset points", **text)
    axes.set_yticks(range(len(scores)), [score.row.label for score in scores], size=7.5)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(ticker.LogLocator(base=2))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(True, axis="x")
    axes.set_xlabel("the peer's time over ours")
