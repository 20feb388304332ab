"""Made-up results in the saved format, as a GPU might give them."""

import random

import pandas as pd

from fastrnn.runners._core.columns import RESULT, SPEEDUP, TIME
from fastrnn.runners._data.csv import write_csv
from fastrnn.runners._data.saved import encode
from fastrnn.runners._timing.statistics import estimate, paired_ratios

ENVIRONMENT = {"hardware": "Made-up GPU", "threads": 8, "torch": "2.13.0", "triton": "3.6.0", "cuda": "13.0"}
CASE = {"family": "lstm", "device": "cuda", "dtype": "tf32", "seqLength": 100, "numLayers": 1, "inputSize": 512}
CASE |= {"hiddenSize": 512, "miniBatch": 64, "options": "", "seed": 17, "backend": "triton", "status": "ok", "note": ""}


def record(runners, rounds=20, noise=0.01, draw=0, **cells):
    """`runners` maps a name to milliseconds, or to cells with those under "ms". The first is the control."""
    generator = random.Random(f"{draw} {cells}")
    runners = {name: own if isinstance(own, dict) else {"ms": own} for name, own in runners.items()}
    control = next(iter(runners))
    environment = ENVIRONMENT | {name: value for name, value in cells.items() if name not in RESULT}
    samples = {name: {} for name in runners}
    for name, own in runners.items():
        for clock, share in [("wall", 1), ("device", 0.5)] if own.get("ms") else []:
            train = [share * own["ms"] * generator.lognormvariate(0, noise) for _ in range(rounds)]
            parts = {"forward": 0.4, "backward": 0.6, "train": 1}
            samples[name][clock] = {phase: [part * time for time in train] for phase, part in parts.items()}

    rows = []
    for name, own in runners.items():
        for phase in "forward", "backward", "train":
            for clock in "wall", "device":
                row = dict.fromkeys(RESULT) | CASE | environment | cells | own
                row |= {"name": name, "control": control, "phase": phase, "clock": clock}
                ours, theirs = (samples[side].get(clock, {}).get(phase) for side in (name, control))
                if row.pop("ms", None):
                    row |= dict(zip(TIME, estimate(ours), strict=True), samples=rounds)
                    row |= {"peak_mib": own.get("peak_mib", 200.0), "tokens_per_s": 6.4e6 / row["median_ms"]}
                    if theirs and row["status"] != "wrong":
                        row |= zip(SPEEDUP, estimate(paired_ratios(theirs, ours)), strict=True)
                rows.append(row)
    return {"rows": rows, "samples": samples, "tracebacks": [], "environment": environment}


def versus(name, runners, **cells):
    """A line of bench --versus. Each runner's cells hold its family, its control and the sizes that it ignores."""
    saved = record({name: runners[name]} | runners, versus=name, **cells)
    for row in saved["rows"]:
        row["control"] = runners[row["name"]].get("control", row["name"])
    saved["rows"].sort(key=lambda row: list(runners).index(row["name"]))
    return saved


def cells_and_cudnn(cudnn=None, **cells):
    """Two unlike cells, each with its own control, against cuDNN, which comes last."""
    length = cells.get("seqLength", 100) / 100
    runners = {
        "a_py": {"ms": 32 * length, "family": "a", "control": "a_py", "inputSize": None},
        "a": {"ms": 4 * length, "family": "a", "control": "a_py", "inputSize": None},
        "b_py": {"ms": 16 * length, "family": "b", "control": "b_py", "numLayers": None},
        "b": {"ms": 2 * length, "family": "b", "control": "b_py", "numLayers": None},
        "cudnn": {"ms": 8 * length} | (cudnn or {}),
    }
    return versus("cudnn", runners, **{"noise": 0} | cells)


def save(path, *records):
    """As --save or --csv would, by the file's ending."""
    if path.suffix == ".csv":
        write_csv(pd.DataFrame([row for record in records for row in record["rows"]]), path)
    else:
        path.write_bytes(b"".join(map(encode, records)))
    return path


# Every runner with a caveat is faster than every sound one.
MIXED = {
    "cudnn": {"ms": 8, "backend": "cuDNN"},
    "good": 4,
    "cheat": {"ms": 1, "status": "wrong", "note": "y is off"},
    "unchecked": {"ms": 1.5, "status": "unverified"},
    "chaotic": {"ms": 2, "status": "inconclusive"},
    "fallen": {"ms": 2.5, "backend": "pytorch (weights too large for the chip)"},
    "idle": {"ms": 0.5, "note": "may be skipping work", "caveats": "too_fast"},
    "absent": {"status": "skipped", "backend": "", "note": "pip install it"},
    "hungry": {"status": "oom", "backend": ""},
}
