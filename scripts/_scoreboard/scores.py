"""Each row's ratios, and how they stand against its floor and goal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from fastrnn.runners._core.columns import SPEEDUP
from fastrnn.runners._report.controls import with_controls
from fastrnn.runners._report.digits import figures
from fastrnn.runners._report.doubts import standings, with_doubts
from fastrnn.runners._report.frames import group_numbers
from fastrnn.runners._report.reading import Results, load

from .records import measures
from .rows import Row

GOAL, FLOOR, BELOW_FLOOR, LOSES = "meets goal", "meets floor", "below floor", "loses"
SLOWER_ON_WALL = "loses on the wall clock"


@dataclass
class Ratio:
    """The faster peer's time over ours on one clock, with the result rows of both."""

    median: float = math.nan
    low: float = math.nan
    high: float = math.nan
    ours: dict = field(default_factory=dict)
    peer: dict = field(default_factory=dict)

    @property
    def text(self) -> str:
        (value,), (interval,) = figures(np.array([[self.median, self.low, self.high]]))
        return f"{value} {interval}".strip()


@dataclass
class Score:
    row: Row
    ratios: dict[str, Ratio]  # by clock
    doubts: list[str]
    notes: list[str]

    @property
    def judged(self) -> Ratio:
        return self.ratios[self.row.match.clock]

    @property
    def mark(self) -> str:
        """Empty where there is no ratio."""
        ratio = self.judged.median
        marks = {LOSES: ratio < 1, BELOW_FLOOR: ratio < self.row.floor, FLOOR: ratio < self.row.goal, GOAL: ratio > 0}
        return next((mark for mark, holds in marks.items() if holds), "")

    @property
    def loses_on_wall(self) -> bool:
        """Beyond noise, if there were rounds enough to tell."""
        wall = self.ratios["wall"]
        return bool(np.fmax(wall.median, wall.high) < 1)

    @property
    def verdicts(self) -> list[str]:
        wall = [SLOWER_ON_WALL] * (self.loses_on_wall and self.row.match.clock != "wall")
        return [*filter(None, [self.mark]), *wall, *self.doubts]


def read_scores(rows: Sequence[Row], path: Path) -> list[Score]:
    results = load([path])
    cases = [case[case["phase"] == "train"] for _, case in results.frame.groupby("_record")]
    found = {
        row.key: case for case in cases for cells in [case.to_dict("records")] for row in rows if measures(row, cells)
    }
    return [
        _score(row, Results(found[row.key], results.samples))
        if row.key in found
        else Score(row, {"device": Ratio(), "wall": Ratio()}, ["not measured"], [])
        for row in rows
    ]


def _score(row: Row, results: Results) -> Score:
    frame, match = results.frame, row.match
    frame = with_doubts(frame.assign(_contest=group_numbers(frame, ["clock"])))
    frame = frame.assign(standing=standings(frame, "time"))[frame["name"].isin([match.ours, *match.peers])]
    ratios = {clock: _ratio(row, frame[frame["clock"] == clock], results.samples) for clock in ("device", "wall")}
    judged = frame[frame["clock"] == match.clock].set_index("name")["standing"]
    if judged.empty:
        return Score(row, ratios, [f"no {match.clock} clock"], [])

    doubts = []
    for name in match.ours, *match.peers:
        if (standing := judged.get(name, "not run")) != "ok":
            doubts.append(standing if name == match.ours else f"{name} {standing}")
    notes = [
        f"{name}: {note}" for name, text in frame[["name", "note"]].to_numpy() for note in text.split("; ") if note
    ]
    if (on_wall := ratios["wall"].peer.get("name")) != ratios[match.clock].peer.get("name"):
        notes.append(f"on the wall clock the faster peer is {on_wall}")
    return Score(row, ratios, doubts, list(dict.fromkeys(notes)))


def _ratio(row: Row, frame: pd.DataFrame, samples: list) -> Ratio:
    """`frame` holds one clock."""
    if frame.empty:
        return Ratio()
    peer = frame[frame["name"].isin(row.match.peers)].sort_values("median_ms", kind="stable").iloc[0]
    frame = with_controls(Results(frame, samples), {row.match.family: peer["name"]}).frame
    ours = frame[frame["name"] == row.match.ours].iloc[0]
    median, low, high = ours[SPEEDUP]
    return Ratio(median, low, high, ours.to_dict(), peer.to_dict())
