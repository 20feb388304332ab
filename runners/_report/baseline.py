"""How each row has changed since an earlier run."""

import functools
import math
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from .._core.columns import CASE, CHANGE, FAILURES, TIMED, Caveat
from .._data.results import Row
from .cases import Run
from .caveats import full_status, is_control, wording
from .view import MEASURES, listed

NOISE = 2.0  # percent. Two runs of the same code drift apart by more than their intervals admit.
SAME = 5.0  # percent
_MACHINE = ["hardware", "threads", "host"]
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 300


def find_changes(rows: pd.DataFrame, run: Run, baseline: Run, limit: float | None) -> list[Row]:
    """Each row with the columns of CHANGE, and its counterpart as `_old`. Changes and `limit` are in percent."""
    changes = rows.to_dict("records")
    for row, old in zip(changes, _counterparts(changes, baseline), strict=True):
        row |= _change(row, old, run, baseline, limit) | {"_old": old}
    of_control = {row["_comparison"]: row["verdict"] for row in changes if is_control(row)}
    for row in changes:
        moved = row["verdict"] in ("slower", "faster") and row["judged_on"] == "time" and not is_control(row)
        if moved and of_control.get(row["_comparison"]) == row["verdict"]:
            row["reason"] = "its control changed the same way, so the machine may be the cause"
    return changes


def differences(changes: list[Row], run: Run, baseline: Run) -> list[str]:
    """How the environments of the compared rows differ."""
    pairs = [(row["_old"], row) for row in changes if row["_old"]]
    lines, one_sided = [], []
    for name in dict.fromkeys([*run.environment, *baseline.environment]):
        before, now = (list(filter(None, dict.fromkeys(pair[side].get(name) for pair in pairs))) for side in (0, 1))
        if name not in run.environment or name not in baseline.environment:  # --save records more than --csv.
            one_sided += [name] * bool(before or now)
        # A spreadsheet turns CUDA 13.0 into 13.
        elif {text.removesuffix(".0") for text in before} != {text.removesuffix(".0") for text in now}:
            lines.append(f"Changed: {name} from {listed(before, 3) or 'nothing'} to {listed(now, 3) or 'nothing'}.")
    unknown = [f"Only one of the runs records {', '.join(one_sided)}."] * bool(one_sided)
    return [*lines, *unknown] or ["The environment is unchanged."]


def left_out(shown: Row, run: Run, baseline: Run) -> list[str]:
    """A remark on the baseline's rows, of the phase and clock of `shown`, that this run lacks."""
    old, present = baseline.frame, set(map(_identity, run.frame.to_dict("records")))
    old = old[(old["phase"] == shown["phase"]) & (old["clock"] == shown["clock"])]
    names = [row["name"] for row in old.to_dict("records") if _identity(row) not in present]
    return [f"Only in the baseline: {len(names)} of its rows, of {', '.join(dict.fromkeys(names))}."] * bool(names)


def _identity(row: Row) -> tuple[Any, ...]:
    cells = row | {"options": frozenset(row["options"].split())}
    return tuple(cells[name] for name in ["family", "name", *CASE, "phase", "clock"])


def _counterparts(rows: list[Row], baseline: Run) -> list[Row | None]:
    """Of several rows for one runner and case, the last with the most alike environment."""
    alike = defaultdict(list)
    for old in baseline.frame.to_dict("records"):
        alike[_identity(old)].append(old)
    ignored = [*CASE, *baseline.options, "repeat"]
    preferences = [name for name in [*_MACHINE, *baseline.keys] if name not in ignored]

    @functools.cache
    def closest(identity: tuple[Any, ...], settings: tuple[Any, ...]) -> Row | None:
        candidates = alike[identity]
        for name, setting in zip(preferences, settings, strict=True):
            candidates = [old for old in candidates if old.get(name) == setting] or candidates
        return candidates[-1] if candidates else None

    return [closest(_identity(row), tuple(map(row.get, preferences))) for row in rows]


def _change(new: Row, old: Row | None, run: Run, baseline: Run, limit: float | None) -> Row:
    if old is None:
        cells = {"judged_on": "", "verdict": "unclear", "regressed": False, "reason": "not in the baseline"}
        return dict.fromkeys(CHANGE, math.nan) | cells
    measure = "time" if _same_machine(new, old) else "speedup"
    reason = _obstacle(new, old, measure)
    change, low, high = [math.nan] * 3 if reason else 100 * (_ratio(new, old, measure, run, baseline) - 1)
    noise = NOISE if limit is None else min(NOISE, limit)
    verdicts = {"slower": low > noise, "faster": high < -noise, "same": low >= -SAME and high <= SAME}
    verdict = next((word for word, holds in verdicts.items() if holds), "unclear")
    # By status, since a runner may have no time in the phase or on the clock that is shown.
    broke = new["status"] in FAILURES and old["status"] in TIMED and old["status"] != "wrong"
    return {
        "verdict": verdict,
        "judged_on": measure,
        "before": old[MEASURES[measure][0]],
        "now": new[MEASURES[measure][0]],
        **{"change": change, "change_low": low, "change_high": high},
        "regressed": bool(broke or (verdict == "slower" and change > (limit or 0))),
        "reason": reason or "fewer than six samples give no interval" * math.isnan(low),
    }


def _same_machine(new: Row, old: Row) -> bool:
    differ = [name for name in _MACHINE if new.get(name) and old.get(name) and new[name] != old[name]]
    return bool(new.get("hardware") and old.get("hardware")) and not differ


def _obstacle(new: Row, old: Row, measure: str) -> str:
    """Why a row cannot be judged, or ""."""
    for side, row in ("this run", new), ("the baseline", old):
        if math.isnan(row["median_ms"]) or any(wording(code).voids_time for code in row["_caveats"]):
            return f"{side}: {full_status(row)}"
    causes = {
        "so do the controls": new["control"] != old["control"],
        "the control's speedup is 1 on both": is_control(new),
        "the control is in doubt": Caveat.WRONG_CONTROL in new["_caveats"] + old["_caveats"],
        "a speedup is missing": math.isnan(new["speedup"] + old["speedup"]),
    }
    cause = next((cause for cause, holds in causes.items() if holds and measure == "speedup"), "")
    return cause and f"the machines differ, and {cause}"


def _ratio(new: Row, old: Row, measure: str, run: Run, baseline: Run) -> np.ndarray:
    """Now over before, in time, with its interval. Without rounds, that is the widest that the rows' own allow."""
    before, now = (np.array([row[name] for name in MEASURES[measure]]) for row in (old, new))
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
