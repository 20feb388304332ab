"""Which rows were timed together, and which columns tell one such contest from another."""

from dataclasses import dataclass

import pandas as pd

from .._core.columns import CASE, SIZES
from .columns import INCIDENTAL
from .frames import environment_columns, group_numbers

_LONGEST_SETTING = 48  # characters that still fit a table's column; a commit has 40


@dataclass
class Cases:
    """`frame` has gained a column for each option, `repeat`, and `_contest`, which numbers the contests."""

    frame: pd.DataFrame
    environment: list[str]
    options: list[str]
    keys: list[str]  # with the family, these identify a contest

    def varying(self, rows: pd.DataFrame) -> list[str]:
        """The keys that differ among `rows`. A size that some families ignore does not differ for that reason."""

        def differs(name: str) -> bool:
            if name == "control":
                return bool((rows.groupby("family")["control"].nunique() > 1).any())
            return rows[name].nunique(dropna=name in SIZES) > 1

        return [name for name in self.keys if differs(name)]


def find_cases(results: pd.DataFrame) -> Cases:
    environment = environment_columns(results)
    options = _option_columns(results)
    frame = results.assign(**options)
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

    frame["_contest"] = group_numbers(frame, ["family", *keys, "phase", "clock"])
    frame["repeat"] = 1
    if not frame["_row"].is_unique:
        # A saved line is one contest, and in a CSV each starts with its control. If a spreadsheet has sorted the rows,
        # count the leftovers too.
        is_first = ~frame.duplicated(["_contest", "_record"])
        starts = is_first.where(frame["_record"] >= 0, frame["name"] == frame["control"])
        started = starts.groupby(frame["_contest"]).cumsum().clip(lower=1)
        leftover = frame.groupby([frame["_row"], started]).cumcount()
        frame["repeat"] = (leftover * len(frame) + started).groupby(frame["_contest"]).rank("dense").astype(int)
        frame["_contest"] = group_numbers(frame, ["_contest", "repeat"])
    return Cases(frame.drop(columns="_row"), environment, list(options), [*keys, "repeat"])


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
