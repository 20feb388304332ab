"""The columns that a report adds or treats specially, and the values that some may hold."""

from .._core.columns import SPEEDUP, TIME

MEASURES = {"time": TIME, "speedup": SPEEDUP}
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
