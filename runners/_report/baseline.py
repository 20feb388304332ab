"""How each row has changed since an earlier run."""

import functools
import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .._core.columns import CASE, CHANGE, FAILURES, SPEEDUP, TIMED, Caveat
from .._data.results import Row
from .cases import Run
from .caveats import full_status, is_control, spoils_ratios, wording
from .controls import speedup_over
from .view import MEASURES, listed

NOISE = 2.0  # percent. Two runs of the same code drift apart by more than their intervals admit.
SAME = 5.0  # percent
_TWICE = 100 - 1e-9  # percent. No noise excuses so much.
_MACHINE = ["hardware", "threads", "host"]
_FEWEST_ROUNDS, _MOST_ROUNDS = 6, 300
_Peers = dict[int, dict[str, Row]]  # by comparison and name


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
    peers = _sound_rows(run), _sound_rows(baseline)
    for row, old in zip(changes, _counterparts(changes, baseline), strict=True):
        # Being named by --versus makes no runner a control.
        is_yardstick = row["name"] == row["_own_control"] and (row["_comparison"], row["name"]) in controls
        row |= {"_old": old, "_is_control": is_yardstick}
        if old and not is_yardstick and _measure(row, old, gate) == "speedup" and _no_speedups(row, old):
            row |= _over_a_shared_runner(row, old, run, baseline, peers)
        row |= _change(row, row["_old"], run, baseline, gate)
        row["regressed"] |= gate.is_strict and row["verdict"] == "unclear" and not row["_is_control"]
    drift = {(row["_comparison"], row["name"]): row["change"] for row in changes if row["verdict"] == "drift"}
    for row in changes:
        moved = row["verdict"] in ("slower", "faster") and row["judged_on"] == "time"
        drifts = [drift.get((row["_comparison"], row[column]), 0) for column in ("control", "_own_control")]
        if moved and any(change * row["change"] > 0 for change in drifts):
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


def _sound_rows(run: Run) -> _Peers:
    """Those that a speedup may be taken over."""
    peers: _Peers = defaultdict(dict)
    for row in run.frame.to_dict("records"):
        if row["median_ms"] > 0 and not spoils_ratios(row):
            peers[row["_comparison"]][row["name"]] = row
    return peers


def _over_a_shared_runner(new: Row, old: Row, run: Run, baseline: Run, peers: tuple[_Peers, _Peers]) -> Row:
    """Cells for `new` with both speedups over one runner of both runs, by preference a control, if there is one."""
    ours, theirs = peers[0][new["_comparison"]], peers[1][old["_comparison"]]
    names = [new["_own_control"], old["_own_control"], new["control"], old["control"], *ours]
    name = next((name for name in names if name != new["name"] and name in ours and name in theirs), None)
    if name is None or math.isnan(new["median_ms"] + old["median_ms"]) or "wrong" in (new["status"], old["status"]):
        return {}

    def cells(row: Row, other: Row, side: Run) -> Row:
        ratio = np.array(speedup_over(side.results, row, other), float)
        caveats = [code for code in row["_caveats"] if code != Caveat.WRONG_CONTROL]
        return dict(zip(SPEEDUP, ratio, strict=True)) | {"control": name, "_caveats": caveats}

    remark = f"both speedups are taken over {name}, which both runs have"
    return cells(new, ours[name], run) | {"_old": old | cells(old, theirs[name], baseline), "_remark": remark}


def _measure(new: Row, old: Row, gate: Gate) -> str:
    """A control's drift shows only in its time."""
    is_time = _same_machine(new, old) and (new["_is_control"] or not gate.measure)
    return "time" if is_time else gate.measure or "speedup"


def _change(new: Row, old: Row | None, run: Run, baseline: Run, gate: Gate) -> Row:
    if old is None:
        cells = {"judged_on": "", "verdict": "unclear", "regressed": False, "reason": "not in the baseline"}
        return dict.fromkeys(CHANGE, math.nan) | cells
    measure, remark = _measure(new, old, gate), new.get("_remark", "")
    reason = _no_times(new, old)
    if not reason and measure == "speedup" and (reason := _no_speedups(new, old)):
        reason = reason if _same_machine(new, old) else f"the machines differ, and {reason}"
        if not new["_is_control"] and 100 * (new["median_ms"] / old["median_ms"] - 1) >= _TWICE:
            measure, reason, remark = "time", "", f"judged on its time, which has at least doubled, since {reason}"
    change, low, high = [math.nan] * 3 if reason else 100 * (_ratio(new, old, measure, run, baseline) - 1)
    remarks = [remark, "fewer than six samples give no interval" * math.isnan(low)]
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
        "reason": reason or "; ".join(filter(None, remarks)),
    }


def _same_machine(new: Row, old: Row) -> bool:
    differ = [name for name in _MACHINE if new.get(name) and old.get(name) and new[name] != old[name]]
    return bool(new.get("hardware") and old.get("hardware")) and not differ


def _no_times(new: Row, old: Row) -> str:
    """Why a row cannot be judged at all, or ""."""
    for side, row in ("this run", new), ("the baseline", old):
        if math.isnan(row["median_ms"]) or any(wording(code).voids_time for code in row["_caveats"]):
            return f"{side}: {full_status(row)}"
    return ""


def _no_speedups(new: Row, old: Row) -> str:
    """Why it cannot be judged on its speedups, or ""."""
    causes = {
        "the speedups are over different runners": new["control"] != old["control"],
        "the control's speedup is 1 on both": is_control(new),
        "the control is in doubt": Caveat.WRONG_CONTROL in new["_caveats"] + old["_caveats"],
        "a speedup is missing": math.isnan(new["speedup"] + old["speedup"]),
    }
    return next((cause for cause, holds in causes.items() if holds), "")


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
