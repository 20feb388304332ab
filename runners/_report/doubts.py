"""Why a row's figures cannot be taken at face value, and which of the others are best."""

import enum
import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._core.columns import SPEEDUP, TIME
from .columns import TIMED


class Doubt(enum.IntFlag):
    WRONG = enum.auto()
    INCONCLUSIVE = enum.auto()
    UNVERIFIED = enum.auto()
    FELL_BACK = enum.auto()
    TOO_FAST = enum.auto()
    CONTROL = enum.auto()


class Wording(NamedTuple):
    letter: str
    words: str
    meaning: str


WORDING = {
    Doubt.WRONG: Wording("w", "wrong", "wrong result"),
    Doubt.INCONCLUSIVE: Wording("i", "inconclusive", "verification was inconclusive"),
    Doubt.UNVERIFIED: Wording("u", "unverified", "not verified"),
    Doubt.FELL_BACK: Wording("f", "fell back", "fell back from the kernels that its name stands for"),
    Doubt.TOO_FAST: Wording("r", "too fast", "beats the roofline"),
    Doubt.CONTROL: Wording("c", "doubtful control", "the control is wrong, fell back or beats the roofline"),
}
SPOILS_A_RATIO = int(Doubt.WRONG | Doubt.FELL_BACK | Doubt.TOO_FAST)


def with_doubts(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds `_doubts`, and empties figures that a row's status rules out. Needs whole contests, so filter afterwards."""
    status, backend, note = frame["status"], frame["backend"], frame["note"]
    cudnn_refused = _matches(frame["name"], "cudnn") & (backend == "ATen") & (frame["device"] != "cpu")
    # On a CPU, PyTorch is the path that our operations are meant to take.
    off_the_kernels = _matches(backend, r"(?:^|\+ )pytorch\b(?! \(cpu\))|triton interpreter")
    signs = {
        Doubt.WRONG: status == "wrong",
        Doubt.INCONCLUSIVE: status == "inconclusive",
        Doubt.UNVERIFIED: status == "unverified",
        Doubt.FELL_BACK: off_the_kernels | cudnn_refused,
        Doubt.TOO_FAST: _matches(note, "beats the roofline"),
    }
    doubts = np.sum([int(doubt) * sign.to_numpy() for doubt, sign in signs.items()], axis=0)

    is_control = frame["name"] == frame["control"]
    spoiled = frame["_contest"].isin(frame.loc[is_control & (doubts & SPOILS_A_RATIO > 0), "_contest"])
    # The note outlives the control's row in a filtered CSV.
    spoiled |= _matches(note, "the control, .*, is wrong")
    frame = frame.assign(_doubts=doubts + int(Doubt.CONTROL) * (spoiled & ~is_control & frame["speedup"].notna()))
    frame.loc[~status.isin(TIMED), [*TIME, "peak_mib"]] = np.nan
    frame.loc[frame["median_ms"].isna() | (status == "wrong"), SPEEDUP] = np.nan
    return frame


def doubts_about(rows: pd.DataFrame, measure: str) -> pd.Series:
    """A runner's time stands whatever its control did."""
    return rows["_doubts"] if measure == "speedup" else rows["_doubts"] & ~int(Doubt.CONTROL)


@functools.cache
def wordings(doubts: int) -> tuple[Wording, ...]:
    return tuple(wording for doubt, wording in WORDING.items() if doubts & int(doubt))


@functools.cache
def standing(status: str, doubts: int, has_time: bool) -> str:
    """A row's status with every doubt spelled out. Only a row beyond doubt is "ok"."""
    if status not in TIMED:
        return status
    return ", ".join([wording.words for wording in wordings(doubts)] + ["not timed"] * (not has_time)) or "ok"


def standings(rows: pd.DataFrame, measure: str = "speedup") -> list[str]:
    parts = rows["status"], doubts_about(rows, measure), rows["median_ms"].notna()
    return list(map(standing, *(part.tolist() for part in parts)))


def find_best(rows: pd.DataFrame) -> pd.Series:
    """The fastest sound row of each contest, and those whose interval reaches into its. It takes two to compare."""
    sound = rows[(doubts_about(rows, "time") == 0) & rows["median_ms"].notna()]
    contest = sound["_contest"]
    # Ratios are paired, so they can order runners whose times drifted too much to.
    has_ratios = sound["speedup"].notna().groupby(contest).transform("all")
    speed = sound["speedup"].where(has_ratios, 1 / sound["median_ms"])
    low = sound["speedup_low"].where(has_ratios, 1 / sound["high_ms"]).fillna(speed)
    high = sound["speedup_high"].where(has_ratios, 1 / sound["low_ms"]).fillna(speed)
    bar = low.where(speed == speed.groupby(contest).transform("max")).groupby(contest).transform("min")
    best = (high >= bar) & (speed.groupby(contest).transform("size") > 1)
    return best.reindex(rows.index, fill_value=False).astype(bool)


def _matches(cells: pd.Series, pattern: str) -> pd.Series:
    distinct = cells.drop_duplicates()
    return cells.isin(distinct[distinct.str.contains(pattern)])
