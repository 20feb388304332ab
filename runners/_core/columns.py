"""The result columns, by what they hold. Nothing here imports torch or pandas."""

import enum

from ... import _defaults

SIZES = list(_defaults.SIZES)
CASE = ["dtype", *SIZES, "options", "seed"]
RUNNER_AND_CASE = ["name", "family", "control", "backend", "device", *CASE]
TIME = ["median_ms", "low_ms", "high_ms"]
SPREAD = ["mean_ms", "std_ms"]
SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_FIGURES = ["tokens_per_s", "peak_mib", "first_call_ms", "roofline", "max_error"]
_LAST = ["note", "caveats", "versus"]  # With a runner in `versus`, speedups are over it rather than over the control.

RESULT = [*RUNNER_AND_CASE, "phase", "clock", "status", *TIME, *SPREAD, "samples", *SPEEDUP, *_FIGURES, *_LAST]
WHOLE_NUMBERS = [*SIZES, "seed", "samples"]
NUMBERS = [*TIME, *SPREAD, *SPEEDUP, *_FIGURES]

# What `report --baseline` adds.
CHANGE = ["verdict", "judged_on", "before", "now", "change", "change_low", "change_high", "regressed", "reason"]

# Values of `status`.
FAILURES = ("wrong", "error", "oom", "timeout")
TIMED = ("ok", "unverified", "inconclusive", "wrong")
CHOICES = {
    "phase": ["train", "inference", "forward", "backward"],
    "clock": ["wall", "device"],
    "status": [*TIMED, "error", "oom", "timeout", "skipped"],
}


class Caveat(enum.StrEnum):
    """Why a row's figures cannot be taken at face value, where its status and backend do not tell.

    The column `caveats` holds these codes, with spaces between them. Reports word them in _report/caveats.py.
    """

    TOO_FAST = enum.auto()
    WRONG_CONTROL = enum.auto()  # or whichever runner the speedup is over
    OTHER_ROUNDS = enum.auto()
    UNTIMED_WORK = enum.auto()
    UNEQUAL_BACKWARD = enum.auto()
    SAME_VALUES = enum.auto()
    THROTTLED = enum.auto()
    SHARED_GPU = enum.auto()
