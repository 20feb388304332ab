"""The columns of a result frame, by what they hold."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

SIZES = ["seqLength", "numLayers", "inputSize", "hiddenSize", "miniBatch", "numHeads"]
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


def environment_columns(frame: pd.DataFrame) -> list[str]:
    """Whatever follows the result columns. The report's own working columns start with an underscore."""
    return [name for name in frame.columns if name not in RESULT and not name.startswith("_")]


def group_numbers(frame: pd.DataFrame, columns: Sequence[str]) -> np.ndarray:
    """Rows that agree in `columns` get the same number. They count up in order of appearance."""
    if not columns:
        return np.zeros(len(frame), int)
    return frame.groupby(list(dict.fromkeys(columns)), dropna=False, sort=False).ngroup().to_numpy()


def texts(cells: pd.Series) -> list[str]:
    """A column as it is shown, with "" for an empty cell."""
    codes, distinct = pd.factorize(cells)
    shown = [f"{value:.15g}" if isinstance(value, float) else str(value) for value in distinct]
    return np.array([*shown, ""], object)[codes].tolist()


def distinct_texts(cells: pd.Series) -> list[str]:
    return [text for text in texts(cells.drop_duplicates()) if text]
