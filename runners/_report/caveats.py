"""Why a row's figures cannot be taken at face value, and which of the other rows are best."""

import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._core.columns import NUMBERS, SPEEDUP, TIMED, Caveat
from .._data.results import Row

FELL_BACK, _CONTROL = "fell_back", Caveat.WRONG_CONTROL
# On a CPU, PyTorch is the path that our operations are meant to take.
_OFF_THE_KERNELS = re.compile(r"(?:^|\+ )pytorch\b(?! \(cpu\))|triton interpreter")
# A control with only these still gives a fair ratio, or shares them with every runner of its rounds.
_UNCERTAIN = {"inconclusive", "unverified", Caveat.THROTTLED, Caveat.SHARED_GPU}


class Wording(NamedTuple):
    letter: str
    words: str
    meaning: str
    voids_time: bool = False  # The runner may not have done the work, so no baseline can be compared with it.


# By status, by what the backend shows, and by the codes of the column `caveats`.
_WORDING: dict[str, Wording] = {
    "wrong": Wording("w", "wrong", "wrong result", voids_time=True),
    "inconclusive": Wording("i", "inconclusive", "verification was inconclusive"),
    "unverified": Wording("u", "unverified", "not verified"),
    FELL_BACK: Wording("f", "fell back", "fell back from the kernels that its name stands for"),
    Caveat.TOO_FAST: Wording("r", "too fast", "beats the roofline", voids_time=True),
    Caveat.UNTIMED_WORK: Wording("o", "untimed work", "does work outside the timed region", voids_time=True),
    Caveat.UNEQUAL_BACKWARD: Wording("b", "unequal backward", "its backward starts from other outputs"),
    Caveat.SAME_VALUES: Wording("v", "same values", "timed on the same values in every round"),
    Caveat.THROTTLED: Wording("t", "throttled", "the GPU was throttled"),
    Caveat.SHARED_GPU: Wording("s", "shared GPU", "another process was on the GPU"),
    Caveat.WRONG_CONTROL: Wording("c", "doubtful control", "the runner that the speedup is over is itself in doubt"),
}
_WITHOUT_TIME = {
    "error": "raised an error",
    "oom": "ran out of memory",
    "timeout": "ran out of time",
    "skipped": "could not run",
}
OTHER_ROUNDS = "timed in other rounds than the runner that its speedup is over"


def wording(code: str) -> Wording:
    """A newer release may write codes that this one does not know."""
    return _WORDING.get(code) or Wording("x", code.replace("_", " "), "has a caveat that this release does not know")


def with_caveats(frame: pd.DataFrame) -> pd.DataFrame:
    """Adds `_caveats`, and empties figures that a status rules out. Needs whole comparisons, so filter afterwards."""
    frame = frame.copy()
    frame.loc[~frame["status"].isin(TIMED), NUMBERS] = np.nan
    frame.loc[frame["median_ms"].isna() | (frame["status"] == "wrong"), SPEEDUP] = np.nan
    rows: list[Row] = [row | {"_caveats": _own_caveats(row)} for row in frame.to_dict("records")]
    spoiled = {_rounds_of(row, row["name"]) for row in rows if spoils_ratios(row)}
    for row in rows:
        if _rounds_of(row, row["control"]) in spoiled and not is_control(row) and row["speedup"] > 0:
            row["_caveats"].append(_CONTROL)
    return frame.assign(_caveats=pd.Series([list(dict.fromkeys(row["_caveats"])) for row in rows], frame.index))


def is_control(row: Row) -> bool:
    return row["name"] == row["control"]


def written_caveats(row: Row) -> list[str]:
    return row["caveats"].lower().split() or _as_release_1_wrote_them(row)


def to_export(row: Row) -> str:
    """The cell for `caveats`. A control's caveat is written down, since its own row may be filtered out."""
    if _CONTROL not in row["_caveats"]:
        return row["caveats"]
    return " ".join(dict.fromkeys([*written_caveats(row), _CONTROL]))


def spoils_ratios(row: Row) -> bool:
    return bool(set(caveats_of(row, "time")) - _UNCERTAIN)


def caveats_of(row: Row, measure: str = "speedup") -> list[str]:
    """A runner's time stands whatever its control did."""
    return [code for code in row["_caveats"] if measure == "speedup" or code != _CONTROL]


def full_status(row: Row, measure: str = "speedup") -> str:
    """With every caveat spelled out. Only a row that has none is "ok"."""
    if row["status"] not in TIMED:
        return row["status"]
    words = [wording(code).words for code in caveats_of(row, measure)]
    return ", ".join(words + ["not timed"] * math.isnan(row["median_ms"])) or "ok"


def paper_notes(row: Row, measure: str = "speedup") -> list[str]:
    """What a paper's reader needs beside the caveats. A row's own note is for its author, with commands and paths."""
    notes = {
        f"ran as {row['backend']}": FELL_BACK in row["_caveats"],
        _WITHOUT_TIME.get(row["status"], ""): row["status"] not in TIMED,
        OTHER_ROUNDS: measure == "speedup" and Caveat.OTHER_ROUNDS in written_caveats(row),
    }
    return [note for note, holds in notes.items() if holds]


def find_best(rows: pd.DataFrame) -> pd.Series:
    """The fastest sound row of each comparison, and those whose interval reaches into its. It takes two to compare."""
    sound = rows[rows["_caveats"].map({_CONTROL}.issuperset) & rows["median_ms"].notna()]
    groups = sound["_comparison"]
    # Ratios are paired, so they can order runners whose times drifted too much to.
    has_ratios = sound["speedup"].notna().groupby(groups).transform("all")
    speed = sound["speedup"].where(has_ratios, 1 / sound["median_ms"])
    low = sound["speedup_low"].where(has_ratios, 1 / sound["high_ms"]).fillna(speed)
    high = sound["speedup_high"].where(has_ratios, 1 / sound["low_ms"]).fillna(speed)
    bar = low.where(speed == speed.groupby(groups).transform("max")).groupby(groups).transform("min")
    best = (high >= bar) & (speed.groupby(groups).transform("size") > 1)
    return best.reindex(rows.index, fill_value=False).astype(bool)


def _rounds_of(row: Row, name: str) -> tuple:
    return name, row["phase"], row["clock"], row["_record"], row["_comparison"] if row["_record"] < 0 else None


def _own_caveats(row: Row) -> list[str]:
    cudnn_refused = "cudnn" in row["name"] and row["backend"] == "ATen" and row["device"] != "cpu"
    fell_back = cudnn_refused or bool(_OFF_THE_KERNELS.search(row["backend"]))
    written = [code for code in written_caveats(row) if code != Caveat.OTHER_ROUNDS]  # That one only gets a note.
    return [row["status"]] * (row["status"] in _WORDING) + [FELL_BACK] * fell_back + written


def _as_release_1_wrote_them(row: Row) -> list[str]:
    """It had no column for caveats. Its fixed sentences outlive a CSV's other rows and columns."""
    notes = row["note"].split("; ")
    signs = {
        Caveat.TOO_FAST: row["roofline"] > 2 or "beats the roofline, so it may be skipping work" in notes,
        Caveat.WRONG_CONTROL: f"the control, {row['control']}, is wrong" in notes,
    }
    return [code for code, holds in signs.items() if holds]
