"""Results as text for a terminal."""

from typing import Any

import pandas as pd
from tabulate import tabulate

from ..factory._case import SIZES
from ._registry import nn_runners


def result_table(frame: pd.DataFrame) -> str:
    """A heading, one line a runner, then the notes."""
    whole, *parts = ("inference",) if "inference" in set(frame["phase"]) else ("train", "forward", "backward")
    has_device = "device" in set(frame["clock"])
    headers = ["name", *(f"{phase} ms" for phase in parts or [whole]), "speedup [95%]"]
    headers += ["device ms", "device speedup [95%]", "peak MiB"] if has_device else []
    lines = []
    for name, rows in frame.groupby("name", sort=False):
        at = {(row["phase"], row["clock"]): row for row in rows.to_dict("records")}
        wall = at[whole, "wall"]
        line = [name, *(_milliseconds(at[phase, "wall"]) for phase in parts or [whole]), _speedup(wall)]
        if has_device:
            line += [
                _milliseconds(at[whole, "device"]),
                _speedup(at[whole, "device"]),
                _number(wall["peak_mib"], ".1f"),
            ]
        lines.append([*line, wall["backend"], wall["status"]])
    alignment = ["left", *["right"] * (len(headers) - 1), "left", "left"]
    table = tabulate(lines, [*headers, "backend", "status"], disable_numparse=True, colalign=alignment)
    controls = ", ".join(frame["control"].unique())
    legend = f"Medians. Speedup is over the family's control ({controls})" + (
        ", forward plus backward." if parts else "."
    )
    return "\n".join([_heading(frame), "", table, "", legend, *notes(frame)])


def notes(frame: pd.DataFrame) -> list[str]:
    """A line for each runner that has any."""
    lines = []
    for (name, status), rows in frame.groupby(["name", "status"], sort=False):
        if remarks := dict.fromkeys(remark for note in rows["note"] for remark in note.split("; ") if remark):
            lines.append(f"{name} ({status}): {'; '.join(remarks)}")
    return lines


def runner_table() -> str:
    rows = [
        [name, runner.family.name, runner.family.control, " ".join(runner.family.options)]
        for name, runner in nn_runners.items()
    ]
    return tabulate(rows, ["runner", "family", "control", "options"], disable_numparse=True)


def _heading(frame: pd.DataFrame) -> str:
    first = frame.iloc[0]
    sizes = [f"{size}={frame[size].dropna().iloc[0]}" for size in SIZES if frame[size].notna().any()]
    options = [
        str(text) + ("" if len(rows) == len(frame) else f" ({', '.join(rows['family'].unique())})")
        for text, rows in frame.groupby("options", sort=False)
        if text
    ]
    return f"{first['hardware']}, {first['dtype']}, " + " ".join([*sizes, *options])


def _number(value: Any, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def _milliseconds(row: dict[Any, Any]) -> str:
    return _number(row["median_ms"], ".3f")


def _speedup(row: dict[Any, Any]) -> str:
    ratio = _number(row["speedup"], ".2f")
    if pd.isna(row["speedup_low"]) or row["name"] == row["control"]:
        return ratio
    return f"{ratio} [{row['speedup_low']:.2f}, {row['speedup_high']:.2f}]"
