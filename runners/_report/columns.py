"""The columns of a result frame, by what they hold."""

from ... import _defaults

SIZES = list(_defaults.SIZES)
CASE = ["dtype", *SIZES, "options", "seed"]
TIME = ["median_ms", "low_ms", "high_ms"]
SPEEDUP = ["speedup", "speedup_low", "speedup_high"]
MEASURES = {"time": TIME, "speedup": SPEEDUP}
_FIGURES = ["tokens_per_s", "peak_mib", "first_call_ms", "roofline", "max_error"]

RESULT = [
    *("name", "family", "control", "backend", "device", *CASE, "phase", "clock", "status"),
    *(*TIME, "mean_ms", "std_ms", "samples", *SPEEDUP, *_FIGURES, "note"),
]
WHOLE_NUMBERS = [*SIZES, "seed", "samples"]
NUMBERS = [*TIME, "mean_ms", "std_ms", *SPEEDUP, *_FIGURES]
COMPARISON = ["verdict", "judged_on", "before", "now", "change", "change_low", "change_high", "regressed", "reason"]
# These change within any sweep, or follow from the case.
INCIDENTAL = ["gpu_uuid", "sm_mhz", "memory_mhz", "command", "tf32"]
VERSIONS = {"torch": "PyTorch", "cuda": "CUDA", "cudnn": "cuDNN", "triton": "Triton"}

TIMED = ["ok", "unverified", "inconclusive", "wrong"]
CHOICES = {
    "phase": ["train", "inference", "forward", "backward"],
    "clock": ["wall", "device"],
    "status": [*TIMED, "error", "oom", "timeout", "skipped"],
}
