"""The scoreboard's ratios as one picture, in which no meaning rests on colour."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.style
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fastrnn.runners._report.plots import STYLE

from .scores import FLOOR, GOAL, SLOWER_ON_WALL, Score
from .table import card_of

_SOUND: Any = {"facecolor": "#9CC7E6", "edgecolor": "#1F5F8B", "linewidth": 0.5}
_SHORT: Any = {"facecolor": "white", "edgecolor": "0.4", "linewidth": 0.5, "hatch": "//////"}
_FLOOR: Any = {"marker": "|", "color": "black", "markersize": 11, "markeredgewidth": 1.6, "linestyle": "none"}
_WALL: Any = {"marker": "o", "color": "black", "markerfacecolor": "white", "markersize": 4, "linestyle": "none"}


def as_picture(scores: Sequence[Score]) -> bytes:
    with matplotlib.style.context(["default", STYLE]):
        content = io.BytesIO()
        make_figure(scores).savefig(content, format="png", dpi=150, bbox_inches="tight")
    return content.getvalue()


def make_figure(scores: Sequence[Score]) -> Figure:
    """Two panels side by side on one scale, which keeps it low enough for a first screen."""
    lines = -(-len(scores) // 2)
    figure = Figure((10, 1.3 + 0.22 * lines), layout="constrained")
    values = [value for score in scores for value in _points(score)]
    least, most = min(1, *values) / 1.15, 2 * max(1, *values)
    for axes, part in zip(figure.subplots(1, 2), (scores[:-lines], scores[-lines:]), strict=True):
        axes.set(xscale="log", xlim=(least, most), ylim=(lines - 0.4, -0.6))
        _draw_panel(axes, part)

    legend = {
        "device clock, unless the row says wall": Patch(**_SOUND),
        "the same, below its floor or in doubt": Patch(**_SHORT),
        "floor": Line2D([], [], **_FLOOR),
        "wall clock": Line2D([], [], **_WALL),
    }
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False, fontsize=8)
    figure.supxlabel(textwrap.fill(_caption(scores), 185), fontsize=7, color="0.25")
    return figure


def _draw_panel(axes: Axes, scores: Sequence[Score]) -> None:
    for place, score in enumerate(scores):
        ratio = score.judged.median
        is_sound = score.mark in (FLOOR, GOAL) and not score.doubts
        brief = {SLOWER_ON_WALL: f"wall {score.ratios['wall'].median:.2f}×"}
        words = [brief.get(verdict, verdict) for verdict in score.verdicts if verdict not in (FLOOR, GOAL)]
        if not math.isnan(ratio):
            axes.barh(place, ratio - 1, 0.62, left=1, **(_SOUND if is_sound else _SHORT))
            words.insert(0, f"{ratio:.2f}×")
        axes.plot(score.row.floor, place, **_FLOOR)
        axes.plot(score.ratios["wall"].median, place, **_WALL)
        label = textwrap.fill(", ".join(words), 32, max_lines=2, placeholder="…")
        text: Any = {"va": "center", "size": 6 if "\n" in label else 7.5, "style": "normal" if is_sound else "italic"}
        axes.annotate(label, (max(1, *_points(score)), place), (5, 0), textcoords="offset points", **text)
    titles = [f"{row.title}, {row.dtype}" + ", wall" * (row.match.clock == "wall") for row in (s.row for s in scores)]
    axes.set_yticks(range(len(scores)), titles, size=7.5)
    axes.tick_params("y", length=0)
    axes.spines["left"].set_visible(False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_locator(ticker.LogLocator(base=2))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.grid(True, axis="x")
    axes.set_xlabel("the peer's time over ours")


def _points(score: Score) -> list[float]:
    return [value for value in (score.judged.median, score.ratios["wall"].median, score.row.floor) if value > 0]


def _caption(scores: Sequence[Score]) -> str:
    def by_family(pairs: list[tuple[str, str]]) -> str:
        groups = {words: dict.fromkeys(family for family, other in pairs if other == words) for _, words in pairs}
        return "; ".join(words + f" ({', '.join(names)})" * (len(groups) > 1) for words, names in groups.items())

    peers = by_family([(score.row.match.family, score.row.match.peer_title) for score in scores])
    cards = by_family([(score.row.match.family, card_of(score)) for score in scores if card_of(score)])
    return f"Forward plus backward on {cards}. Peers: {peers}."
