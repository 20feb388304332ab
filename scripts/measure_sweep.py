#!/usr/bin/env python3
"""Measures what a sweep costs for each case, on cases so small that their own work hardly counts.

Prints a Markdown table. Exits 1 if an unverified case takes a second or more.
"""

import argparse
import contextlib
import datetime
import io
import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # so that it runs from a checkout

from fastrnn import bench
from fastrnn._values import parse_count
from fastrnn.factory._case import default_device
from fastrnn.runners._data.saved import read_records

GOAL_SECONDS = 1
SMALL = ["--inputSize", "8", "--hiddenSize", "8", "--miniBatch", "2", "--nloops", "6", "--timeout", "600"]
SWEEPS = ["--rnns relshift --no-verify", "--rnns py --no-verify", "--rnns relshift", "--rnns py"]


def seconds_of(flags: list[str], cases: int, device: str) -> list[float]:
    """For each case, from the end of the one before it. The first includes the worker's start."""
    lengths = ["--seqLength", *map(str, range(1, cases + 1))]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as table:
        saved, start = Path(folder, "saved.jsonl"), time.time()
        if bench.main([*flags, *SMALL, *lengths, "--device", device, "--save", str(saved)]):
            sys.exit(f"measure_sweep: the sweep failed:\n{table.getvalue()}")
        ends = [datetime.datetime.fromisoformat(record["finished"]).timestamp() for record in read_records(saved)]
    return [end - before for before, end in itertools.pairwise([start, *ends])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=default_device())
    parser.add_argument("--cases", type=partial(parse_count, least=2), default=20, help="in each sweep")
    flags = parser.parse_args()

    print("| Sweep | First case, s | Later cases: median, s | Slowest, s |", "|---|---|---|---|", sep="\n")
    missed = False
    for sweep in SWEEPS:
        first, *later = seconds_of(sweep.split(), flags.cases, flags.device)
        print(f"| `{sweep}` | {first:.1f} | {statistics.median(later):.3f} | {max(later):.3f} |", flush=True)
        missed |= "--no-verify" in sweep and statistics.median(later) >= GOAL_SECONDS
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
