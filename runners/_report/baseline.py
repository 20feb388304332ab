"""Compares a run with an earlier one, row by row."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from .._core.columns import CASE, FAILURES, SPEEDUP, TIME
from .cases import Cases
from .columns import TIMED
from .doubts import Doubt, standings
from .frames import distinct_texts, group_numbers
from .reading import Results

NOISE = 2.0  # percent. Two runs of the same code drift apart by more than their intervals admit.
SAME = 5.0  # percent
_IDENTITY = ["family", "name", *CASE, "phase", "clock"]
_MACHINE = ["hardware", "threads", "host"]
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 300


@dataclass
class Run:
    results: Results
    cases: Cases


def compare(rows: pd.DataFrame, run: Run, baseline: Run, limit: float | None) -> pd.DataFrame:
    """The comparison's columns for `rows` of `run`. Changes are in percent of the earlier time, as is `limit`."""
    places = _counterparts(rows, baseline.cases)
    found = pd.Series(places >= 0, rows.index)
    old = baseline.cases.frame.iloc[places].set_axis(rows.index)
    on_time = _same_machine(rows, old)

    result = pd.DataFrame({"_place": places, "judged_on": np.where(on_time, "time", "speedup")}, rows.index)
    for side, source in ("before", old), ("now", rows):
        for name, time, ratio in zip([side, f"_{side}_low", f"_{side}_high"], TIME, SPEEDUP, strict=True):
            result[name] = source[time].where(on_time, source[ratio])
        result[f"_{side}_doubts"] = source["_doubts"].where(~on_time, source["_doubts"] & ~int(Doubt.CONTROL))
    result.loc[~found, ["before", "now"]] = np.nan
    result.loc[~found, "judged_on"] = ""

    reason = _obstacles(rows, old, found, on_time, result)
    ratios = _from_intervals(result, on_time)
    # Equal in every digit that a spreadsheet keeps, they are one measurement, whose distance from itself is known.
    is_identical = on_time & np.asarray(np.isclose(rows[TIME], old[TIME], rtol=1e-12, atol=0).all(axis=1))
    has_rounds = (rows["_record"] >= 0) & (old["_record"] >= 0) & (reason == "") & ~is_identical
    sides = [_costs(source[has_rounds], on_time[has_rounds], of) for source, of in ((old, baseline), (rows, run))]
    for place, before, now in zip(np.flatnonzero(has_rounds), *sides, strict=True):
        if min(len(before), len(now)) >= _FEWEST_ROUNDS:
            ratios[place] = _from_rounds(before, now)
    ratios[is_identical.to_numpy()] = 1
    ratios[(reason != "").to_numpy()] = np.nan
    change, low, high = (100 * (ratios - 1)).T

    noise = NOISE if limit is None else min(NOISE, limit)
    verdicts = {"slower": low > noise, "faster": high < -noise, "same": (low >= -SAME) & (high <= SAME)}
    verdict = np.select(list(verdicts.values()), list(verdicts), "unclear")
    reason = reason.mask((reason == "") & np.isnan(low), "fewer than six samples give no interval")
    reason = reason.mask(
        _moved_with_control(rows, verdict) & on_time,
        "its control changed the same way, so the machine may be the cause",
    )
    # By status, since a runner may have no time in the phase or on the clock that is shown.
    broke = found & rows["status"].isin(FAILURES) & old["status"].isin(TIMED) & (old["status"] != "wrong")
    regressed = broke | ((verdict == "slower") & (change > (limit or 0)))
    figures = {"change": change, "change_low": low, "change_high": high}
    return result.assign(verdict=verdict, regressed=regressed, reason=reason, **figures)


def differences(rows: pd.DataFrame, comparison: pd.DataFrame, run: Run, baseline: Run) -> list[str]:
    """How the environments of the compared rows differ."""
    found = comparison["_place"].to_numpy() >= 0
    new, old = rows[found], baseline.cases.frame.iloc[comparison["_place"].to_numpy()[found]]
    lines, one_sided = [], []
    for name in dict.fromkeys([*run.cases.environment, *baseline.cases.environment]):
        before, now = (distinct_texts(side[name]) if name in side else [] for side in (old, new))
        if name not in old or name not in new:  # --save records more than --csv.
            one_sided += [name] * bool(before or now)
        elif set(map(_canonical, before)) != set(map(_canonical, now)):
            lines.append(f"Changed: {name} from {_some(before)} to {_some(now)}.")
    unknown = [f"Only one of the runs records {', '.join(one_sided)}."] * bool(one_sided)
    return [*lines, *unknown] or ["The environment is unchanged."]


def unmatched(rows: pd.DataFrame, baseline_rows: pd.DataFrame) -> pd.DataFrame:
    """Those of the baseline's rows that this run lacks."""
    return baseline_rows[_last_alike(baseline_rows, rows, _IDENTITY) < 0]


def _counterparts(rows: pd.DataFrame, baseline: Cases) -> np.ndarray:
    """Each row's place in the baseline, or -1. Of several, the last with the most alike environment."""
    shared = [name for name in dict.fromkeys([*_MACHINE, *baseline.keys]) if name in rows and name in baseline.frame]
    preferences = [name for name in shared if name not in [*_IDENTITY, *baseline.options, "repeat"]]
    places = _last_alike(rows, baseline.frame, _IDENTITY)
    if baseline.frame.duplicated(_IDENTITY).any():
        # A column counts for a row only if some candidate agrees in it, and in those that counted before.
        groups = [(_IDENTITY, np.arange(len(rows)))]
        for name in preferences:
            parted = []
            for columns, members in groups:
                closer = _last_alike(rows.iloc[members], baseline.frame, [*columns, name])
                agrees = closer >= 0
                places[members[agrees]] = closer[agrees]
                parted += [([*columns, name], members[agrees]), (columns, members[~agrees])]
            groups = [(columns, members) for columns, members in parted if len(members)]
    return places


def _last_alike(rows: pd.DataFrame, others: pd.DataFrame, columns: list[str]) -> np.ndarray:
    both = pd.concat([others[columns], rows[columns]], ignore_index=True)
    both["options"] = both["options"].map({text: " ".join(sorted(text.split())) for text in both["options"].unique()})
    numbers = group_numbers(both, columns)
    last = np.full(numbers.max() + 1, -1)
    np.maximum.at(last, numbers[: len(others)], np.arange(len(others)))
    return last[numbers[len(others) :]]


def _same_machine(new: pd.DataFrame, old: pd.DataFrame) -> pd.Series:
    if "hardware" not in new or "hardware" not in old:
        return pd.Series(False, new.index)
    same = (new["hardware"] != "") & (new["hardware"] == old["hardware"])
    for name in _MACHINE:
        if name in new and name in old:
            same &= (new[name] == old[name]) | (new[name] == "") | (old[name] == "")
    return same


def _obstacles(
    new: pd.DataFrame, old: pd.DataFrame, found: pd.Series, on_time: pd.Series, result: pd.DataFrame
) -> pd.Series:
    """Why a row cannot be judged, or ""."""
    is_unusable = [
        side["median_ms"].isna() | (side["_doubts"] & int(Doubt.WRONG | Doubt.TOO_FAST) > 0) for side in (new, old)
    ]
    is_spoiled = (new["_doubts"] | old["_doubts"]) & int(Doubt.CONTROL) > 0
    elsewhere = "the machines differ, and "
    causes: list[tuple[pd.Series, object]] = [
        (~found, "not in the baseline"),
        (is_unusable[0], [f"this run: {standing}" for standing in standings(new)]),
        (is_unusable[1], [f"the baseline: {standing}" for standing in standings(old)]),
        (~on_time & (new["control"] != old["control"]), elsewhere + "so do the controls"),
        (~on_time & (new["name"] == new["control"]), elsewhere + "the control's speedup is 1 on both"),
        (~on_time & is_spoiled, elsewhere + "the control is in doubt"),
        (result["before"].isna() | result["now"].isna(), elsewhere + "a speedup is missing"),
    ]
    reasons = np.select([holds for holds, _ in causes], [np.array(reason, object) for _, reason in causes], "")
    return pd.Series(reasons, new.index)


def _from_intervals(result: pd.DataFrame, on_time: pd.Series) -> np.ndarray:
    """Now over before, in time: the ratio, and the widest that the two intervals allow."""
    before, now = (result[[side, f"_{side}_low", f"_{side}_high"]].to_numpy(float) for side in ("before", "now"))
    reverse = [0, 2, 1]
    return np.where(on_time.to_numpy()[:, None], now / before[:, reverse], before / now[:, reverse])


def _costs(rows: pd.DataFrame, on_time: pd.Series, run: Run) -> list[np.ndarray]:
    """For each row, the time of each round, or else that time over the control's."""
    costs = []
    keys = rows[["_record", "name", "control", "clock", "phase"]].to_numpy().tolist()
    for (record, name, control, clock, phase), is_time in zip(keys, on_time, strict=True):
        ours = np.array(run.results.rounds(record, name, clock, phase))
        if not is_time:
            theirs = run.results.rounds(record, control, clock, phase)
            ours = ours / theirs if len(ours) == len(theirs) else ours[:0]
        costs.append(ours)
    return costs


def _from_rounds(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """The median of all ratios between the two runs' rounds (Hodges and Lehmann), with Mann and Whitney's interval."""
    before, now = (
        np.sort(side)[step // 2 :: step] for side in (before, now) for step in [-(-len(side) // _MOST_ROUNDS)]
    )
    ratios = np.sort(np.divide.outer(now, before), axis=None)
    count = len(ratios)
    rank = max(int(count / 2 - 1.96 * math.sqrt(count * (len(before) + len(now) + 1) / 12) + 0.5), 1)
    return np.array([(ratios[count // 2] + ratios[(count - 1) // 2]) / 2, ratios[rank - 1], ratios[-rank]])


def _moved_with_control(rows: pd.DataFrame, verdict: np.ndarray) -> pd.Series:
    is_control = (rows["name"] == rows["control"]).to_numpy()
    of_control = rows["_contest"].map(dict(zip(rows["_contest"][is_control], verdict[is_control], strict=True)))
    return (of_control == verdict) & np.isin(verdict, ["slower", "faster"]) & ~is_control


def _canonical(setting: str) -> str:
    """A spreadsheet turns CUDA 13.0 into 13."""
    return setting.removesuffix(".0")


def _some(values: list[str]) -> str:
    return (", ".join(values[:3]) or "nothing") + (f" and {len(values) - 3} more" if len(values) > 3 else "")
