"""Which rows were timed together, and which columns tell one such comparison from another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._core.columns import CASE, SIZES
from .._data.results import Results, environment_columns
from .caveats import with_caveats

# These change within any sweep, or follow from the case.
INCIDENTAL = ["gpu_uuid", "sm_mhz", "memory_mhz", "command", "tf32"]
_LONGEST_SETTING = 48  # characters that still fit a table's column; a commit has 40


@dataclass
class Run:
    results: Results
    frame: pd.DataFrame  # with a column for each option, `repeat`, `_caveats`, and `_comparison`, which numbers them
    environment: list[str]
    options: list[str]
    keys: list[str]  # with the family, these identify a comparison


def find_cases(results: Results) -> Run:
    environment = environment_columns(results.frame)
    options = _option_columns(results.frame)
    frame = results.frame.assign(**options)
    machine = ["hardware", "threads"] if (frame["device"] == "cpu").any() else ["hardware"]
    keys = [*(name for name in machine if name in environment), "dtype", *SIZES, *options, "seed", "control"]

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
    cases = group_numbers(frame, ["family", *keys, "phase", "clock"])
    is_first = ~frame.assign(_case=cases).duplicated(["_case", "_record"])
    starts = is_first.where(frame["_record"] >= 0, frame["name"] == frame["control"])
    started = starts.groupby(cases).cumsum().clip(lower=1) * (not frame["_row"].is_unique)
    leftover = frame.groupby([frame["_row"], started]).cumcount()
    frame["repeat"] = (leftover * len(frame) + started).groupby(cases).rank("dense").astype(int)
    frame["_comparison"] = group_numbers(frame.assign(_case=cases), ["_case", "repeat"])
    return Run(results, with_caveats(frame), environment, list(options), [*keys, "repeat"])


def group_numbers(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Rows that agree in `columns` get the same number. They count up in order of appearance."""
    return frame.groupby(list(dict.fromkeys(columns)), dropna=False, sort=False).ngroup().to_numpy()


def _option_columns(frame: pd.DataFrame) -> dict[str, pd.Series]:
    """`options` split by key, so that an option can be swept like a size. Left whole if it does not split."""
    parsed = {text: [pair.partition("=") for pair in text.split()] for text in frame["options"].unique()}
    pairs = [pair for of_text in parsed.values() for pair in of_text]
    if not all(key and value and key not in [*frame.columns, "repeat"] for key, _, value in pairs):
        return {"options": frame["options"]}
    columns = {}
    for wanted in dict.fromkeys(key for key, _, _ in pairs):
        values = {text: value for text, of_text in parsed.items() for key, _, value in of_text if key == wanted}
        try:
            columns[wanted] = frame["options"].map({text: float(value) for text, value in values.items()})
        except ValueError:
            columns[wanted] = frame["options"].map(values).fillna("")
    return columns
