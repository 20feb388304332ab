"""Verdicts as a frame, and as text for a terminal."""

import pandas as pd
from tabulate import tabulate

from ._frames import CASE_COLUMNS, WHOLE_NUMBERS, Results, case_cells
from ._outcome import Outcome
from ._tables import _number

CHECK_COLUMNS = [*CASE_COLUMNS, "regime", "tensor", "error", "allowed", "verdict", "note"]
_VERDICTS = {"ok": "pass", "wrong": "fail"}


def check_frame(results: Results) -> pd.DataFrame:
    """One row for each runner and tensor. A runner that did not reach a verdict has one more, with its status."""
    rows = []
    for contest, outcomes in results:
        for outcome in outcomes:
            case = case_cells(contest, outcome)
            rows += [case | {"regime": "default"} | vars(check) for check in outcome.checks]
            if outcome.status not in ("ok", "inconclusive", "wrong"):
                rows.append(case | {"verdict": outcome.status, "note": "; ".join(outcome.notes)})
    return pd.DataFrame(rows, columns=CHECK_COLUMNS).astype(WHOLE_NUMBERS)


def check_table(outcome: Outcome) -> str:
    """Each tensor's error, then the verdict."""
    lines = []
    if outcome.checks:
        rows = [
            [
                check.tensor,
                *(_number(x, ".1e") for x in (check.error, check.allowed, outcome.from_control.get(check.tensor))),
                check.verdict,
            ]
            for check in outcome.checks
        ]
        table = tabulate(rows, ["tensor", "error", "allowed", "vs control", "verdict"], "plain", disable_numparse=True)
        lines = [f"  {line}" for line in table.splitlines()]
    reasons = f": {'; '.join(outcome.notes)}" if outcome.notes else ""
    return "\n".join([*lines, f"{outcome.runner.name}: {_VERDICTS.get(outcome.status, outcome.status)}{reasons}"])
