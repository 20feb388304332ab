"""Speedups over another control, taken again from the saved rounds."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..._values import unknown_name
from .._core.columns import SPEEDUP
from .._timing.statistics import speedup
from .reading import Results

_ABOUT_THE_CONTROL = re.compile(r"(^|; )the control, .*?, (is wrong|has no time here)")


def control_of_each_family(frame: pd.DataFrame, names: Sequence[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for name in names:
        families = frame.loc[frame["name"] == name, "family"].unique()
        if not len(families):
            raise ValueError(f"--control: {unknown_name('runner', name, frame['name'].unique())}")
        for family in families:
            if chosen.setdefault(family, name) != name:
                raise ValueError(f"--control names both {chosen[family]} and {name} for the {family} family")
    return chosen


def with_controls(results: Results, controls: dict[str, str]) -> Results:
    """A case in which the new control was not timed gets no speedups, since only paired rounds make a fair ratio."""
    frame = results.frame.copy()
    wanted = frame["family"].map(controls)
    changing = wanted.notna() & (wanted != frame["control"])
    if (exported := changing & (frame["_record"] < 0)).any():
        name = wanted[exported].iloc[0]
        raise ValueError(f"--control {name} needs the rounds that bench --save keeps; a CSV has only their medians")
    if not changing.any():
        return results

    frame.loc[changing, "control"] = wanted[changing]
    wrong = set(frame.loc[frame["status"] == "wrong", ["_record", "name"]].itertuples(index=False, name=None))
    needed = frame.loc[changing, ["_record", "name", "control", "clock", "phase", "note"]]
    ratios, notes = [], []
    for record, name, control, clock, phase, note in needed.to_numpy().tolist():
        ours, theirs = (results.rounds(record, runner, clock, phase) for runner in (name, control))
        has_ratio = bool(ours) and (record, name) not in wrong
        is_paired = has_ratio and len(ours) == len(theirs)
        ratios.append(speedup(theirs, ours) if is_paired else (None, None, None))
        remarks = [_ABOUT_THE_CONTROL.sub("", note).removeprefix("; ")]
        if has_ratio and not is_paired:
            remarks.append(f"the control, {control}, has no time here")
        elif has_ratio and (record, control) in wrong:
            remarks.append(f"the control, {control}, is wrong")
        notes.append("; ".join(filter(None, remarks)))
    frame.loc[changing, SPEEDUP] = np.array(ratios, float)
    frame.loc[changing, "note"] = notes
    # The control leads its case, since in an exported CSV nothing else marks where a repeat begins.
    cases = frame["_record"].ne(frame["_record"].shift()).cumsum()
    follows = (frame["_record"] >= 0) & (frame["name"] != frame["control"])
    return Results(frame.iloc[np.lexsort([follows, cases])].reset_index(drop=True), results.samples)
