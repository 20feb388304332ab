"""Speedups over another runner: a family's new control, or one runner for all families."""

from collections import defaultdict
from collections.abc import Sequence

import pandas as pd

from ..._values import unknown_name
from .._core.columns import SIZES, SPEEDUP, Caveat
from .._data.results import Results, Row
from .._timing.statistics import speedup
from .cases import find_cases
from .caveats import OTHER_ROUNDS, spoils_ratios, written_caveats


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
    rows = results.frame.to_dict("records")
    wrong = {(row["_record"], row["name"]) for row in rows if row["status"] == "wrong"}
    for row in rows:
        control = controls.get(row["family"])
        if control is None or (control == row["control"] and row["versus"] in ("", control)):
            continue
        if row["_record"] < 0:
            raise ValueError(
                f"--control {control} needs the rounds that bench --save keeps; a CSV has only their medians"
            )
        ratio = _paired(results, row, control)
        is_wrong = ratio and control != row["name"] and (row["_record"], control) in wrong
        problem = "is wrong" if is_wrong else "" if ratio else "has no time here"
        _replace(
            row, ratio, problem and f"the control, {control}, {problem}", [Caveat.WRONG_CONTROL] if is_wrong else []
        )
        row |= {"control": control, "versus": ""}
    return _with_rows(results, rows)


def with_versus(results: Results, name: str | None) -> Results:
    """Every row's speedup over `name`, from the same rounds if it was in them, and else from a row of equal sizes."""
    if name is None:
        return results
    run = find_cases(results)
    found = run.frame.assign(_place=range(len(run.frame))).to_dict("records")
    rows = results.frame.loc[run.frame.index].to_dict("records")
    beside = {row["_comparison"]: row for row in found if row["name"] == name}
    # Rows are looked up by the sizes that none ignores, which keeps this from growing with the file's square.
    sizes = [size for size in SIZES if results.frame[size].notna().all()]
    keys = [*(key for key in ("hardware", "threads") if key in run.keys), "dtype", "phase", "clock", *sizes]
    alike = defaultdict(list)
    for row in beside.values():
        alike[tuple(map(row.get, keys))].append(row)

    places = []
    for row, known in zip(rows, found, strict=True):
        other = beside.get(known["_comparison"]) or _closest(known, alike[tuple(map(row.get, keys))])
        places.append((other["_place"] if other else len(rows), row["name"] != name))
        if known["control"] != name:
            _over(results, row, known, other, name)
        row["versus"] = name
    # Each comparison's rows follow `name`, since in an exported CSV nothing else ties them to it.
    return _with_rows(results, [row for _, row in sorted(zip(places, rows, strict=True), key=lambda pair: pair[0])])


def _closest(row: Row, others: list[Row]) -> Row | None:
    """The last of the same case. None if there is none, or if several cases differ in a size that `row` ignores."""
    options = set(row["options"].split())
    fitting = [
        other
        for other in others
        if all(None in (row[size], other[size]) or row[size] == other[size] for size in SIZES)
        and (other["device"] == "cpu") == (row["device"] == "cpu")
    ]
    same = [other for other in fitting if set(other["options"].split()) == options]
    # Another family may not have this one's options.
    same = same or [other for other in fitting if other["family"] != row["family"] and not other["options"]]
    return same[-1] if len({tuple(map(other.get, SIZES)) for other in same}) == 1 else None


def _over(results: Results, row: Row, known: Row, other: Row | None, name: str) -> None:
    """`known` is `row` as a Run has it, and `other` the row of `name` to divide by."""
    if other is None or not other["median_ms"] > 0:
        return _replace(row, None, f"{name} has no time for just this case", [])
    is_apart = known["_record"] != other["_record"]
    if known["_record"] < 0 and other is not known:  # In a CSV, an earlier --versus may have joined them.
        is_joined = any(Caveat.OTHER_ROUNDS in written_caveats(side) for side in (known, other))
        is_apart |= is_joined or known["_comparison"] != other["_comparison"]
    ratio = (1, 1, 1) if other is known else speedup_over(results, row, other, is_apart)
    caveats = [Caveat.OTHER_ROUNDS] * is_apart + [Caveat.WRONG_CONTROL] * (other is not known and spoils_ratios(other))
    return _replace(row, ratio, OTHER_ROUNDS * is_apart, caveats)


def speedup_over(results: Results, row: Row, other: Row, is_apart: bool = False) -> Sequence[float | None]:
    """From the rounds that they share, and else with the widest interval that the rows' own allow."""
    widest = other["median_ms"] / row["median_ms"], other["low_ms"] / row["high_ms"], other["high_ms"] / row["low_ms"]
    return (not is_apart and _paired(results, row, other["name"])) or widest


def _paired(results: Results, row: Row, name: str) -> Sequence[float | None] | None:
    ours, theirs = results.rounds(row, row["name"]), results.rounds(row, name)
    return speedup(theirs, ours) if ours and len(ours) == len(theirs) else None


def _replace(row: Row, ratio: Sequence[float | None] | None, note: str, caveats: Sequence[str]) -> None:
    """The row's speedup, and all that was said of the earlier one. A row that is wrong or has no time gets none."""
    if row["status"] == "wrong" or not row["median_ms"] > 0:
        ratio, note, caveats = None, "", []
    earlier = [f"the control, {row['versus'] or row['control']}, is wrong", OTHER_ROUNDS]
    notes = [*(text for text in row["note"].split("; ") if text not in earlier), note]
    kept = [code for code in written_caveats(row) if code not in (Caveat.WRONG_CONTROL, Caveat.OTHER_ROUNDS)]
    row |= zip(SPEEDUP, ratio or [None] * 3, strict=True)
    row |= {"note": "; ".join(filter(None, notes)), "caveats": " ".join([*kept, *caveats])}


def _with_rows(results: Results, rows: list[Row]) -> Results:
    return Results(pd.DataFrame(rows, dtype=object).astype(results.frame.dtypes), results.samples)
