"""Times fastrnn.report, start-up included, on made-up sweeps of growing size."""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from fastrnn.runners._columns import SPEEDUP, TIME  # noqa: E402
from fastrnn.runners._saved import encode, read_records  # noqa: E402
from fastrnn.runners._statistics import estimate, speedup  # noqa: E402

RUNNERS = ["cudnn", "aten", "jit", "jit_premul", "fused"]
PHASES, CLOCKS = ["forward", "backward", "train"], ["wall", "device"]
ROWS_A_CASE = len(RUNNERS) * len(PHASES) * len(CLOCKS)
ROUNDS = 30
COMMANDS = {
    "table from CSV": ["run.csv"],
    "table from JSONL": ["run.jsonl"],
    "JSONL to CSV": ["run.jsonl", "--csv", "out.csv"],
    "CSV against a CSV": ["run.csv", "--baseline", "old.csv"],
}


def records(rows: int, seed: int) -> Iterator[dict[str, Any]]:
    """Every measured cell differs from the others, as in a real sweep."""
    draw = random.Random(seed)
    template = read_records(ROOT / "tests/data/results-v1.jsonl")[0]
    for case in range(-(-rows // ROWS_A_CASE)):
        samples = {
            name: {
                clock: {phase: [draw.uniform(4, 4.2) for _ in range(ROUNDS)] for phase in PHASES} for clock in CLOCKS
            }
            for name in RUNNERS
        }
        case_rows = []
        for name, by_clock in samples.items():
            for clock, by_phase in by_clock.items():
                for phase, times in by_phase.items():
                    row = template["rows"][0] | {"name": name, "phase": phase, "clock": clock, "samples": ROUNDS}
                    row |= {"seqLength": 1 + case % 100, "hiddenSize": 8 + 8 * (case // 100)}
                    row |= zip(TIME, estimate(times), strict=True)
                    row |= zip(SPEEDUP, speedup(samples["cudnn"][clock][phase], times), strict=True)
                    for column in "mean_ms", "std_ms", "tokens_per_s", "peak_mib", "first_call_ms", "roofline":
                        row[column] = draw.random()
                    case_rows.append(row)
        yield template | {"rows": case_rows, "samples": samples}


def report(folder: Path, arguments: list[str]) -> tuple[float, float]:
    """Seconds on the wall and on the processor. Only the second is unmoved by other work on the machine."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    words = [word if word.startswith("--") else str(folder / word) for word in arguments]
    start, before = time.perf_counter(), used()
    subprocess.run([sys.executable, "-m", "fastrnn.report", *words], cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - start, used() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[25_000, 50_000, 100_000, 200_000])
    parser.add_argument("--repeats", type=int, default=3, help="the least of these counts")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rows in flags.rows:
            for seed, stem in enumerate(["old", "run"]):
                with (folder / f"{stem}.jsonl").open("wb") as file:
                    file.writelines(map(encode, records(rows, seed)))
                report(folder, [f"{stem}.jsonl", "--csv", f"{stem}.csv"])
            for title, arguments in COMMANDS.items():
                walls, cpus = zip(*(report(folder, arguments) for _ in range(flags.repeats)), strict=True)
                size = (folder / arguments[0]).stat().st_size / 1e6
                print(
                    f"{rows:7} rows {size:4.0f} MB  {title:18} {min(walls):5.1f} s wall {min(cpus):5.1f} s CPU",
                    flush=True,
                )


if __name__ == "__main__":
    main()
