"""Results as text for a terminal."""

import math
from typing import Any

import pandas as pd
from tabulate import tabulate

from ...factory._case import SIZES
from .._select.registry import nn_runners


def result_table(frame: pd.DataFrame) -> str:
    """A heading, one line a runner and case, then the notes. What a sweep varies gets columns."""
    whole, *parts = ("inference",) if "inference" in set(frame["phase"]) else ("train", "forward", "backward")
    has_device = "device" in set(frame["clock"])
    swept = _swept(frame)
    headers = ["name", *swept, *(f"{phase} ms" for phase in parts or [whole]), "speedup [95%]"]
    headers += ["device ms", "device speedup [95%]", "peak MiB"] if has_device else []
    lines = []
    for (name, *case), rows in _by_runner_and_case(frame, swept).items():
        at = {(row["phase"], row["clock"]): row for row in rows}
        wall = at[whole, "wall"]
        line = [name, *case, *(_milliseconds(at[phase, "wall"]) for phase in parts or [whole]), _speedup(wall)]
        if has_device:
            line += [
                _milliseconds(at[whole, "device"]),
                _speedup(at[whole, "device"]),
                _number(wall["peak_mib"], ".1f"),
            ]
        lines.append([*line, wall["backend"], wall["status"]])
    alignment = ["left", *["right"] * (len(headers) - 1), "left", "left"]
    table = tabulate(lines, [*headers, "backend", "status"], disable_numparse=True, colalign=alignment)
    over = _versus(frame) or f"the family's control ({', '.join(frame['control'].unique())})"
    legend = f"Medians. Speedup is over {over}" + (", forward plus backward." if parts else ".")
    return "\n".join([_heading(frame, swept), "", table, "", legend, *notes(frame)])


def notes(frame: pd.DataFrame) -> list[str]:
    """A line for each runner that has any: one for all its cases if they agree, else one for each case."""
    swept = _swept(frame)
    by_runner: dict[str, dict[str, tuple[str, str]]] = {}
    for (name, *case), rows in _by_runner_and_case(frame, swept).items():
        remarks = dict.fromkeys(remark for row in rows for remark in _text(row["note"]).split("; ") if remark)
        where = " ".join(
            cell if column == "options" else f"{column}={cell}"
            for column, cell in zip(swept, case, strict=True)
            if cell
        )
        by_runner.setdefault(name, {})[where] = rows[0]["status"], "; ".join(remarks)
    lines = []
    for name, cases in by_runner.items():
        said = {"": next(iter(cases.values()))} if len(set(cases.values())) == 1 else cases
        for where, (status, text) in said.items():
            if text:
                lines.append(f"{name}{where and f' at {where}'} ({status}): {text}")
    return lines


def runner_table() -> str:
    rows = [
        [name, runner.family.name, runner.family.control, " ".join(runner.family.options)]
        for name, runner in nn_runners.items()
    ]
    return tabulate(rows, ["runner", "family", "control", "options"], disable_numparse=True)


def _swept(frame: pd.DataFrame) -> list[str]:
    """The columns that tell cases apart. Options differ between families even in a single case."""
    columns = [column for column in ("hardware", "dtype", *SIZES, "seed") if frame[column].nunique() > 1]
    return columns + (["options"] if (frame.groupby("family")["options"].nunique(dropna=False) > 1).any() else [])


def _versus(frame: pd.DataFrame) -> str:
    return _text(frame["versus"].iloc[0]) if "versus" in frame else ""


def _by_runner_and_case(frame: pd.DataFrame, swept: list[str]) -> dict[tuple[str, ...], list[dict[Any, Any]]]:
    """With each family's cases together. With --versus each case is together, and all its lines show what is swept."""
    groups: dict[tuple[str, ...], list[dict[Any, Any]]] = {}
    together = frame["family"]
    if _versus(frame):
        start = ["name", "phase", "clock"]
        together = (frame[start] == frame[start].iloc[0]).all(axis=1).cumsum()
        cases = frame.groupby(together)
        options = cases["options"].transform(lambda texts: " ".join(dict.fromkeys(" ".join(map(_text, texts)).split())))
        frame = frame.assign(**cases[list(SIZES)].transform("first"), options=options)
    for _, rows in frame.groupby(together, sort=False):
        for row in rows.to_dict("records"):
            groups.setdefault(tuple(_text(row[column]) for column in ("name", *swept)), []).append(row)
    return groups


def _heading(frame: pd.DataFrame, swept: list[str]) -> str:
    """What all the lines share."""
    shared = [column for column in ("hardware", "dtype", *SIZES) if column not in swept and frame[column].notna().any()]
    sizes = [f"{size}={frame[size].dropna().iloc[0]}" for size in shared if size in SIZES]
    options = [
        str(text) + ("" if len(rows) == len(frame) else f" ({', '.join(rows['family'].unique())})")
        for text, rows in frame.groupby("options", sort=False)
        if text and "options" not in swept
    ]
    words = [frame[column].iloc[0] for column in shared if column not in SIZES]
    return ", ".join(filter(None, [*words, " ".join([*sizes, *options])]))


def _text(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell)


def _number(value: Any, form: str) -> str:
    return "" if pd.isna(value) else format(value, form)


def _milliseconds(row: dict[Any, Any]) -> str:
    return _number(row["median_ms"], ".3f")


def _speedup(row: dict[Any, Any]) -> str:
    # Two significant digits at least, or a runner that is 300 times slower would show as 0.00.
    is_small = pd.notna(row["speedup"]) and 0 < row["speedup"] < 0.1
    form = f".{1 - math.floor(math.log10(row['speedup']))}f" if is_small else ".2f"
    ratio = _number(row["speedup"], form)
    if pd.isna(row["speedup_low"]) or row["name"] == (_text(row.get("versus")) or row["control"]):
        return ratio
    return f"{ratio} [{row['speedup_low']:{form}}, {row['speedup_high']:{form}}]"
