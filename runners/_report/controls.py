"""Speedups over another control, taken again from the saved rounds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..._values import unknown_name
from .._core.columns import SPEEDUP, Caveat
from .._data.results import Results
from .._timing.statistics import speedup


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
    if not controls:
        return results
    frame = results.frame
    wrong = set(frame.loc[frame["status"] == "wrong", ["_record", "name"]].itertuples(index=False, name=None))
    rows = frame.to_dict("records")
    for row in rows:
        if (control := controls.get(row["family"], row["control"])) == row["control"]:
            continue
        if row["_record"] < 0:
            raise ValueError(
                f"--control {control} needs the rounds that bench --save keeps; a CSV has only their medians"
            )
        notes = [
            note for note in row["note"].split("; ") if note and note != f"the control, {row['control']}, is wrong"
        ]
        caveats = [code for code in row["caveats"].split() if code != Caveat.WRONG_CONTROL]
        ours, theirs = results.rounds(row, row["name"]), results.rounds(row, control)
        row |= dict.fromkeys(SPEEDUP)
        if ours and row["status"] != "wrong" and len(ours) != len(theirs):
            notes.append(f"the control, {control}, has no time here")
        elif ours and row["status"] != "wrong":
            row |= zip(SPEEDUP, speedup(theirs, ours), strict=True)
            if (row["_record"], control) in wrong:
                notes.append(f"the control, {control}, is wrong")
                caveats.append(Caveat.WRONG_CONTROL)
        row |= {"control": control, "note": "; ".join(notes), "caveats": " ".join(caveats)}
    frame = pd.DataFrame(rows, dtype=object).astype(frame.dtypes)
    # The control leads its case, since in an exported CSV nothing else marks where a repeat begins.
    cases = frame["_record"].ne(frame["_record"].shift()).cumsum()
    follows = (frame["_record"] >= 0) & (frame["name"] != frame["control"])
    return Results(frame.iloc[np.lexsort([follows, cases])].reset_index(drop=True), results.samples)
