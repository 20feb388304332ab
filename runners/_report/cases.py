"""Which rows were timed together, and which columns tell one such comparison from another."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from .._core.columns import CASE, SIZES
from .._data.results import Results, environment_columns
from .caveats import with_caveats

# These change within any sweep, or follow from the case.
INCIDENTAL = ["gpu_uuid", "sm_mhz", "memory_mhz", "command", "tf32"]
_MOST_OPTIONS = 100
_LONGEST_SETTING = 48  # characters that still fit a table's column; a commit has 40


@dataclass
class Run:
    """In `frame`, `control` is the runner that speedups are over, and `_own_control` that of the row's family.

    It also has a column for each option, `repeat`, `_caveats`, `_group` (the family, or all that share a `versus`),
    and `_comparison`, which numbers the comparisons. Its index is that of `results.frame`.
    """

    results: Results
    frame: pd.DataFrame
    environment: list[str]
    options: list[str]
    keys: list[str]  # with the group, these identify a comparison


def find_cases(results: Results) -> Run:
    environment = environment_columns(results.frame)
    options = _option_columns(results.frame)
    frame = results.frame.assign(**options, _own_control=results.frame["control"])
    # A user's own cell counts no tokens. Sequences of varying length have fewer than their sizes say.
    tokens = frame["seqLength"].astype(float) * frame["miniBatch"].astype(float)
    tokens = tokens.where((tokens > 0) & ~frame["family"].str.startswith("vl_"))
    frame["tokens_per_s"] = frame["tokens_per_s"].fillna(1e3 * tokens / frame["median_ms"])
    is_versus = frame["versus"] != ""
    frame["control"] = frame["control"].mask(is_versus, frame["versus"])
    frame["_group"] = frame["family"].mask(is_versus, "versus " + frame["versus"])
    # With the control first, rows that were timed together can be told by their order alone, as in a CSV.
    lines = frame["_record"].ne(frame["_record"].shift()).cumsum()
    frame = frame.iloc[np.lexsort([(frame["_record"] >= 0) & (frame["name"] != frame["control"]), lines])]
    machine = ["hardware", "threads"] if (frame["device"] == "cpu").any() else ["hardware"]
    keys = [*(name for name in machine if name in environment), "dtype", *SIZES, *options, "seed", "control", "versus"]
    if is_versus.any():
        names, shared = [*SIZES, *options], frame[frame["versus"] != ""]
        parts = shared.groupby(group_numbers(shared, [name for name in [*keys, "phase", "clock"] if name not in names]))
        frame.update(pd.concat(_completed(rows, names) for _, rows in parts))

    # A sweep over several GPUs or days differs in much that does not matter. So the rest of the environment is a key
    # only where it parts two results for the same case.
    frame["_row"] = group_numbers(frame, ["family", *keys, *CASE, "name", "phase", "clock"])
    for name in [*(name for name in environment if name not in INCIDENTAL), "device"]:
        if frame["_row"].is_unique:
            break
        finer = group_numbers(frame, ["_row", name])
        if finer.max() > frame["_row"].max() and max(map(len, frame[name].unique())) <= _LONGEST_SETTING:
            frame["_row"] = finer
            keys.append(name)

    # A saved line is one comparison, and in a CSV each starts with its control. If a spreadsheet has sorted the rows,
    # count the leftovers too.
    cases = group_numbers(frame, ["_group", *keys, "phase", "clock"])
    is_control = frame["name"] == frame["control"]
    is_first = ~frame.assign(_case=cases).duplicated(["_case", "_record"])
    is_line = (frame["_record"] >= 0) & (frame["versus"] == "")  # report --versus joins several
    starts = is_first.where(is_line, is_control & is_control.groupby(cases).transform("first"))
    started = starts.groupby(cases).cumsum().clip(lower=1) * (not frame["_row"].is_unique)
    leftover = frame.groupby([frame["_row"], started]).cumcount()
    frame["repeat"] = (leftover * len(frame) + started).groupby(cases).rank("dense").astype(int)
    frame["_comparison"] = group_numbers(frame.assign(_case=cases), ["_case", "repeat"])
    return Run(results, with_caveats(frame), environment, list(options), [*keys, "repeat"])


def group_numbers(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Rows that agree in `columns` get the same number. They count up in order of appearance."""
    return frame.groupby(list(dict.fromkeys(columns)), dropna=False, sort=False).ngroup().to_numpy()


def _completed(rows: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """The sizes and options of rows that share a `versus`. A family that ignores one gets that of its comparison."""
    cells = rows[names].mask(rows[names].isin([""]))
    together, runners, case = [0], set[tuple[str, str]](), dict[Any, Any]()
    for runner, row in zip(zip(rows["family"], rows["name"], strict=True), cells.to_dict("records"), strict=True):
        given = {name: cell for name, cell in row.items() if pd.notna(cell)}
        is_new = runner in runners or any(case.get(name, cell) != cell for name, cell in given.items())
        runners, case = ({runner}, given) if is_new else (runners | {runner}, case | given)
        together.append(together[-1] + is_new)
    groups = np.array(together[1:])
    if not (rows["name"] == rows["control"]).groupby(groups).any().all():  # sorted or filtered: order tells nothing
        groups = group_numbers(rows, ["control", *(name for name in names if cells[name].notna().all())])
    is_ignored = cells.groupby([groups, rows["family"]]).transform("count") == 0
    is_known = cells.groupby(groups).transform("nunique") == 1
    return rows[names].mask(is_ignored & is_known, cells.groupby(groups).transform("first"))


def _number(text: str) -> float:
    if re.search(r"^[+-]?0[0-9]|_|nan", text.lower()):
        raise ValueError(f"{text!r} is a text that float() happens to read")
    return float(text)


def _option_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """`options` split by key, so that an option can be swept like a size. Left whole if it does not split."""
    parsed = {text: [pair.partition("=") for pair in text.split()] for text in frame["options"].unique()}
    pairs = [pair for of_text in parsed.values() for pair in of_text]
    taken = {*frame.columns, "repeat"}
    splits = all(key[:1].isalpha() and value and key not in taken for key, _, value in pairs)
    if not splits or len({key for key, _, _ in pairs}) > _MOST_OPTIONS:
        return {"options": frame["options"]}
    columns = {}
    for wanted in dict.fromkeys(key for key, _, _ in pairs):
        values = {text: value for text, of_text in parsed.items() for key, _, value in of_text if key == wanted}
        try:
            columns[wanted] = frame["options"].map({text: _number(value) for text, value in values.items()})
        except ValueError:
            columns[wanted] = frame["options"].map(values).fillna("")
    return columns
