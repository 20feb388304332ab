"""How each row has changed since an earlier run."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.columns import CASE, CHANGE, FAILURES, TIMED, Caveat
from .._data.results import Row
from .cases import Run
from .caveats import full_status, is_control, wording
from .view import MEASURES, listed

NOISE = 2.0  # percent. Two runs of the same code drift apart by more than their intervals admit.
SAME = 5.0  # percent
_TWICE = 100 - 1e-9  # percent. No noise excuses so much.
_MACHINE = ["hardware", "threads", "host"]
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 300


class Gate(NamedTuple):
    limit: float | None = None  # percent
    measure: str | None = None  # by default, time on the same machine and speedup on another
    is_strict: bool = False


def find_changes(rows: pd.DataFrame, run: Run, baseline: Run, gate: Gate) -> list[Row]:
    """Each row with the columns of CHANGE, and its counterpart as `_old`. Changes are in percent of the time."""
    timed = run.frame[run.frame["median_ms"].notna()]
    controls = {
        pair
        for column in ("control", "_own_control")
        for pair in timed.loc[timed["name"] != timed[column], ["_comparison", column]].itertuples(index=False)
    }
    changes = _rows(run, rows)
    for row, old in zip(changes, _counterparts(changes, baseline), strict=True):
        row |= {"_old": old, "_is_control": (row["_comparison"], row["name"]) in controls}
        row |= _change(row, old, run, baseline, gate)
        row["regressed"] |= gate.is_strict and row["verdict"] == "unclear" and not row["_is_control"]
    drift = {row["_comparison"]: row["change"] for row in changes if is_control(row) and row["verdict"] == "drift"}
    for row in changes:
        moved = row["verdict"] in ("slower", "faster") and row["judged_on"] == "time"
        if moved and drift.get(row["_comparison"], 0) * row["change"] > 0:
            row["reason"] = "its control changed the same way, so the machine may be the cause"
    return changes


def differences(changes: list[Row], run: Run, baseline: Run, names: Collection[str] = ()) -> list[str]:
    """How the environments of the compared rows differ, in `names` or else in all."""
    pairs = [(row["_old"], row) for row in changes if row["_old"]]
    lines, one_sided = [], []
    for name in names or dict.fromkeys([*run.environment, *baseline.environment]):
        before, now = (list(filter(None, dict.fromkeys(pair[side].get(name) for pair in pairs))) for side in (0, 1))
        if name not in run.environment or name not in baseline.environment:  # --save records more than --csv.
            one_sided += [name] * bool(before or now)
        # A spreadsheet turns CUDA 13.0 into 13.
        elif {text.removesuffix(".0") for text in before} != {text.removesuffix(".0") for text in now}:
            lines.append(f"Changed: {name} from {listed(before, 3) or 'nothing'} to {listed(now, 3) or 'nothing'}.")
    unknown = [f"Only one of the runs records {', '.join(one_sided)}."] * bool(one_sided)
    return [*lines, *unknown] or ["The environment is unchanged."] * (not names)


def left_out(shown: Row, run: Run, baseline: Run) -> list[str]:
    """A remark on the baseline's rows, of the phase and clock of `shown`, that this run lacks."""
    old, present = baseline.frame, {row["_identity"] for row in _rows(run, run.frame)}
    old = old[(old["phase"] == shown["phase"]) & (old["clock"] == shown["clock"])]
    names = [row["name"] for row in _rows(baseline, old) if row["_identity"] not in present]
    return [f"Only in the baseline: {len(names)} of its rows, of {', '.join(dict.fromkeys(names))}."] * bool(names)


def _rows(run: Run, rows: pd.DataFrame) -> list[Row]:
    """Each with its runner and case as they were written, without the sizes that other families have lent it."""
    written = run.results.frame.loc[rows.index, ["family", "name", *CASE, "phase", "clock"]].to_dict("records")
    identities = [tuple((row | {"options": frozenset(row["options"].split())}).values()) for row in written]
    return [row | {"_identity": identity} for row, identity in zip(rows.to_dict("records"), identities, strict=True)]


def _counterparts(rows: list[Row], baseline: Run) -> list[Row | None]:
    """Of several rows for one runner and case, the last with the most alike environment."""
    alike = defaultdict(list)
    for old in _rows(baseline, baseline.frame):
        alike[old["_identity"]].append(old)
    preferences = [name for name in [*_MACHINE, *baseline.keys] if name != "repeat"]

    @functools.cache
    def closest(identity: tuple[Any, ...], settings: tuple[Any, ...]) -> Row | None:
        candidates = alike[identity]
        for name, setting in zip(preferences, settings, strict=True):
            candidates = [old for old in candidates if old.get(name) == setting] or candidates
        return candidates[-1] if candidates else None

    return [closest(row["_identity"], tuple(map(row.get, preferences))) for row in rows]


def _change(new: Row, old: Row | None, run: Run, baseline: Run, gate: Gate) -> Row:
    if old is None:
        cells = {"judged_on": "", "verdict": "unclear", "regressed": False, "reason": "not in the baseline"}
        return dict.fromkeys(CHANGE, math.nan) | cells
    is_same_machine = _same_machine(new, old)
    # A control's drift shows only in its time.
    measure = "time" if is_same_machine and (new["_is_control"] or not gate.measure) else gate.measure or "speedup"
    reason = _obstacle(new, old, measure, is_same_machine)
    change, low, high = [math.nan] * 3 if reason else 100 * (_ratio(new, old, measure, run, baseline) - 1)
    noise = NOISE if gate.limit is None else min(NOISE, gate.limit)
    is_slower, is_faster = low > noise or change >= _TWICE, high < -noise
    verdicts = {"drift": new["_is_control"] and (is_slower or is_faster), "slower": is_slower, "faster": is_faster}
    verdicts["same"] = low >= -SAME and high <= SAME
    verdict = next((word for word, holds in verdicts.items() if holds), "unclear")
    # By status, since a runner may have no time in the phase or on the clock that is shown.
    broke = new["status"] in FAILURES and old["status"] in TIMED and old["status"] != "wrong"
    return {
        "verdict": verdict,
        "judged_on": measure,
        "before": old[MEASURES[measure].columns[0]],
        "now": new[MEASURES[measure].columns[0]],
        **{"change": change, "change_low": low, "change_high": high},
        "regressed": bool(broke or (verdict == "slower" and change > (gate.limit or 0))),
        "reason": reason or "fewer than six samples give no interval" * math.isnan(low),
    }


def _same_machine(new: Row, old: Row) -> bool:
    differ = [name for name in _MACHINE if new.get(name) and old.get(name) and new[name] != old[name]]
    return bool(new.get("hardware") and old.get("hardware")) and not differ


def _obstacle(new: Row, old: Row, measure: str, is_same_machine: bool) -> str:
    """Why a row cannot be judged, or ""."""
    for side, row in ("this run", new), ("the baseline", old):
        if math.isnan(row["median_ms"]) or any(wording(code).voids_time for code in row["_caveats"]):
            return f"{side}: {full_status(row)}"
    causes = {
        "the speedups are over different runners": new["control"] != old["control"],
        "the control's speedup is 1 on both": is_control(new),
        "the control is in doubt": Caveat.WRONG_CONTROL in new["_caveats"] + old["_caveats"],
        "a speedup is missing": math.isnan(new["speedup"] + old["speedup"]),
    }
    cause = next((cause for cause, holds in causes.items() if holds and measure == "speedup"), "")
    return f"the machines differ, and {cause}" if cause and not is_same_machine else cause


def _ratio(new: Row, old: Row, measure: str, run: Run, baseline: Run) -> np.ndarray:
    """Now over before, in time, with its interval. Without rounds, that is the widest that the rows' own allow."""
    before, now = (np.array([row[name] for name in MEASURES[measure].columns]) for row in (old, new))
    # Equal in every digit that a spreadsheet keeps, they are one measurement, whose distance from itself is known.
    if measure == "time" and np.allclose(before, now, rtol=1e-12, atol=0):
        return np.ones(3)
    costs = _costs(old, measure, baseline), _costs(new, measure, run)
    if min(map(len, costs)) >= _FEWEST_ROUNDS and np.isfinite(ratio := _from_rounds(*costs)).all():
        return ratio
    return now / before[[0, 2, 1]] if measure == "time" else before / now[[0, 2, 1]]


def _costs(row: Row, measure: str, run: Run) -> np.ndarray:
    """The time of each round, or else that time over the control's."""
    ours = np.array(run.results.rounds(row, row["name"]))
    if measure == "time":
        return ours
    theirs = run.results.rounds(row, row["control"])
    return ours / theirs if len(ours) == len(theirs) else ours[:0]


def _from_rounds(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """Hodges and Lehmann's ratio with Mann and Whitney's interval: Theil and Sen's slope between two groups."""
    from scipy.stats import theilslopes  # Only now, as it takes a second to import.

    # It forms every pair, so long runs are thinned to their quantiles.
    sides = [np.sort(side)[step // 2 :: step] for side in (before, now) for step in [-(-len(side) // _MOST_ROUNDS)]]
    with np.errstate(invalid="ignore"):  # Times that are nearly all equal give no interval.
        fit = theilslopes(np.log(np.concatenate(sides)), np.repeat([0, 1], list(map(len, sides))))
    return np.exp([fit.slope, fit.low_slope, fit.high_slope])
