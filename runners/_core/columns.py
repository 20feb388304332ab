"""The result columns, by what they hold. Nothing here imports torch or pandas."""

from ... import _defaults

SIZES = list(_defaults.SIZES)
CASE = ["dtype", *SIZES, "options", "seed"]
RUNNER_AND_CASE = ["name", "family", "control", "backend", "device", *CASE]
TIME = ["median_ms", "low_ms", "high_ms"]
SPREAD = ["mean_ms", "std_ms"]
SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
_FIGURES = ["tokens_per_s", "peak_mib", "first_call_ms", "roofline", "max_error"]

RESULT = [*RUNNER_AND_CASE, "phase", "clock", "status", *TIME, *SPREAD, "samples", *SPEEDUP, *_FIGURES, "note"]
WHOLE_NUMBERS = [*SIZES, "seed", "samples"]
NUMBERS = [*TIME, *SPREAD, *SPEEDUP, *_FIGURES]

FAILURES = ("wrong", "error", "oom", "timeout")  # values of `status`
