#!/usr/bin/env python3
"""Times each op against its peer at random sizes, unverified. It exits 1 if a size is a cliff or has no ratio."""

import contextlib
import math
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fastrnn._cli.parser import PlainParser, run
from fastrnn._cli.planning import local_device
from fastrnn._values import parse_count, parse_positive
from fastrnn.factory import scan
from fastrnn.factory._bundle import ModelDef, simple_backward, simple_backward_setup
from fastrnn.factory._case import DTYPES, Case
from fastrnn.factory._peers import gpu_kernels
from fastrnn.ops import linear_scan
from fastrnn.runners import nn_runners
from fastrnn.runners._sweep.plan import Plan, make_plan
from fastrnn.runners._sweep.run import Run
from fastrnn.runners._sweep.save_file import SaveFile
from fastrnn.runners._sweep.supervisor import Supervisor, run_workers
from fastrnn.runners._sweep.task import CaseSpec, Selection, Settings
from fastrnn.runners._timing.clocks import clocks
from fastrnn.runners._timing.rounds import Sampling
from scripts._tuning import TUNING_ANEW

LEAST_RATIO, LEAST_SHARE, NEIGHBOURS = 0.95, 0.5, 5
MOST_ELEMENTS = 2**26  # of T·B·H: a few GB, and tens of milliseconds for a step
Size = tuple[int, ...]  # T, B and a head's H


class Op(NamedTuple):
    ours: str
    peer: str
    dtype: str
    ranges: tuple[tuple[int, int], ...]  # of a Size
    heads: int = 1


OPS = {
    "lstm": Op("fused", "cudnn", "tf32", ((1, 2048), (1, 4096), (32, 2048))),
    "gru": Op("gru_fused", "gru_cudnn", "tf32", ((1, 2048), (1, 4096), (32, 2048))),
    "real_scan": Op(f"{__file__}:REAL", f"{__file__}:REAL_PEER", "fp32", ((64, 65536), (1, 128), (32, 4096))),
    "complex_scan": Op("scan", "scan_accelerated", "fp32", ((64, 65536), (1, 128), (32, 4096))),
    "hgru": Op("hgru", "hgru_accelerated", "bf16", ((64, 65536), (1, 128), (64, 2048))),
    "polynorm": Op("polynorm", "polynorm_liger", "bf16", ((16, 8192), (1, 16), (256, 32768))),
    "relshift": Op("relshift", "relshift_torch", "bf16", ((16, 4096), (4, 512), (32, 8192))),
    # fla compiles and tunes hundreds of kernels for each count and width of heads, so a line has one of each.
    "gla_128": Op("gla", "gla_fla", "bf16", ((64, 32768), (1, 64), (128, 128)), heads=4),
    "gla_96": Op("gla", "gla_fla", "bf16", ((64, 32768), (1, 64), (96, 96)), heads=5),
    "delta": Op("delta", "delta_fla", "bf16", ((64, 32768), (1, 64), (128, 128)), heads=4),
}


def real_scan_creator(is_peer: bool, **keywords: Any) -> ModelDef:
    """The scan family is complex only."""
    case, function = Case.of(**keywords), linear_scan
    a, x = (case.randn(case.seqLength, case.miniBatch, case.hiddenSize) for _ in "ax")
    if is_peer:
        function = gpu_kernels("accelerated_scan.scalar", "accelerated-scan", case.device).scan
        a, x = (tensor.permute(1, 2, 0).contiguous() for tensor in (a, x))
    return ModelDef([a.sigmoid(), x], [], function, simple_backward_setup, simple_backward)


_real = partial(replace, family=replace(scan.FAMILY, name="real_scan", work=None))
REAL = _real(nn_runners["scan"], name="real_scan", creator=partial(real_scan_creator, False))
REAL_PEER = _real(nn_runners["scan_accelerated"], name="real_accelerated", creator=partial(real_scan_creator, True))

# Choices that are tuned on a crowded GPU must not be kept, or the peer would be timed with poor ones.
COMPILING = {"FIND_CLIFFS_COMPILING": "1", **TUNING_ANEW}
if "FIND_CLIFFS_COMPILING" in os.environ:  # Every worker loads this file, for the real scan.
    from triton.runtime import Autotuner

    # In orders of their own, the workers each compile a part of a search, and find the rest on disk.
    _configs = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: sorted(_configs(self, kwargs), key=lambda _: random.random())
    # Their choices are thrown away, and to time each one on a GPU that they all share would take minutes.
    Autotuner.do_bench = staticmethod(lambda launch, quantiles: (launch(), [1.0] * len(quantiles))[1])


def draw_sizes(op: Op, count: int, seed: int, largest: float = math.inf) -> list[Size]:
    """A greater count draws the same ones first. Half keep three bits, as 640 does, since most models' sizes do."""
    draw, sizes = random.Random(seed), dict[Size, None]()
    ranges = [(low, high) if high <= largest else (1, largest) for low, high in op.ranges]
    for _ in range(100 * count):  # Narrow ranges may not hold that many.
        size = [round(low * (high / low) ** draw.random()) for low, high in ranges]
        if draw.random() < 0.5:
            size = [n - n % 2 ** max(n.bit_length() - 3, 0) for n in size]
        if math.prod(size) * op.heads <= MOST_ELEMENTS:
            sizes[tuple(size)] = None
    return list(sizes)[:count]


def cliffs(ratios: Mapping[Size, float]) -> dict[Size, str]:
    """With the reason for each."""
    found, logs = {}, {size: [math.log(n) for n in size] for size in ratios}
    for size, ratio in ratios.items():
        nearest = sorted((math.dist(logs[size], logs[other]), ratios[other]) for other in ratios if other != size)
        usual = statistics.median([theirs for _, theirs in nearest[:NEIGHBOURS]] or [ratio])
        if ratio < max(LEAST_RATIO, LEAST_SHARE * usual):
            found[size] = f"{ratio:.2f} among {usual:.2f}"
    return found


def describe(name: str, results: Mapping[Size, list[dict]], clock_names: Sequence[str]) -> list[dict]:
    """A line for each size. Its results are empty if the run did not reach it, and else start with the peer's."""
    lines: dict[Size, dict] = {}
    for size, rows in results.items():
        rows = [row for row in rows if row["phase"] == "train"]
        line = lines[size] = {"op": name, **dict(zip("TBH", size, strict=True)), "cliff": "", "no ratio": "not reached"}
        if not rows:
            continue
        line |= {"dtype": rows[0]["dtype"], "peer": rows[0]["name"], "backend": rows[-1]["backend"]}
        line |= {row["clock"]: row["speedup"] for row in rows if row["name"] != line["peer"] and row["speedup"]}
        gaps = (f"{row['name']} {row['status']}: {row['note']}" for row in rows if row["median_ms"] is None)
        line["no ratio"] = "; ".join(dict.fromkeys(gaps))
        line["caveats"] = " ".join(dict.fromkeys(word for row in rows for word in row["caveats"].split()))
    for clock in clock_names:
        for size, why in cliffs({size: line[clock] for size, line in lines.items() if clock in line}).items():
            lines[size]["cliff"] += f"{clock} {why}. "
    return list(lines.values())


def report(lines: list[dict], clock_names: Sequence[str]) -> int:
    """What matters most comes last, where the end of a log has it."""
    columns = ["op", *"TBH", "dtype", "peer", "backend", *clock_names, "caveats", "cliff", "no ratio"]
    frame = pd.DataFrame(lines, columns=columns)
    show = partial(pd.DataFrame.to_string, index=False, na_rep="", float_format="{:.2f}".format)
    print(show(frame[columns[:-2]]))
    for (name, why), gaps in frame[frame["no ratio"] != ""].groupby(["op", "no ratio"], sort=False):
        print(f"\nNo ratio for {name}, {why}:", ", ".join(f"T{g.T} B{g.B} H{g.H}" for g in gaps.itertuples()))
    steep, gaps = frame[frame["cliff"] != ""], sum(frame["no ratio"] != "")
    if len(steep):
        print("\nCliffs, with the median ratio of their neighbours:", show(steep[columns[:-1]]), sep="\n")
    print(f"\nOf {len(frame)} sizes, {len(steep)} are cliffs and {gaps} lack a ratio.")
    return int(len(steep) + gaps > 0)


class OutOfTime(BaseException):
    """Not an Exception, which the code that it interrupts might catch."""


def at_most(seconds: float, work: Callable[[], object]) -> None:
    """Leaves it as Ctrl-C would, on which a sweep ends its workers."""

    def ring(*_: object) -> None:
        raise OutOfTime

    if seconds <= 0:
        return
    before = signal.signal(signal.SIGALRM, ring)
    with contextlib.suppress(OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 10)  # Again, since Python drops what a finaliser raises.
            work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


def main(argv: Sequence[str] | None = None) -> int:
    parser = PlainParser("find_cliffs", __doc__)
    parser.prog = parser.command = "scripts/find_cliffs.py"
    parser.flag("--save", type=Path, required=True, metavar="FILE.jsonl", help="running again resumes")
    parser.choice("--ops", list(OPS), nargs="+", default=list(OPS), help="in this order (default: all)")
    parser.flag("--count", parse_count, default=50, help="of sizes for each op (default: %(default)s)")
    parser.flag("--seconds", parse_positive, default=540, help="in all; half at most to compile (default: %(default)s)")
    parser.flag("--budget", parse_positive, default=0.2, help="seconds of samples for a size (default: %(default)s)")
    parser.flag("--processes", partial(parse_count, least=0), default=os.cpu_count(), help="that compile; 0 for none")
    parser.flag("--seed", partial(parse_count, least=0), default=0, help="of the sizes")
    parser.flag("--largest", parse_count, default=math.inf, help="caps T, B and H, for a quick trial")
    parser.choice("--dtype", list(DTYPES), help="default: each op's own, or fp32 on a CPU")
    parser.choice("--device", ["cpu", "cuda"])
    flags, start = parser.parse(argv, "ops go after --ops"), time.monotonic()

    with parser.usage_errors():
        device, plan, labels = local_device(flags.device), Plan(), {name: {} for name in flags.ops}
        for name, op in ((name, OPS[name]) for name in labels):
            dtype = flags.dtype or ("fp32" if device.type == "cpu" else op.dtype)
            for T, B, H in draw_sizes(op, flags.count, flags.seed, flags.largest):
                sizes = {"seqLength": T, "miniBatch": B, "hiddenSize": H * op.heads, "inputSize": H}
                spec = CaseSpec({**sizes, "numHeads": op.heads, "numLayers": 1, "dtype": dtype, "seed": 0})
                own = make_plan([spec], Selection((op.ours,), (), (op.peer,)), device)
                plan = Plan(plan.tasks + own.tasks, plan.comparisons | own.comparisons)
                labels[name][T, B, H] = own.tasks[0].label
        file = SaveFile(flags.save, parser.notice)
    # Workers take seconds to start, so the same ones serve every op.
    selection = Selection(tuple(op.ours for op in OPS.values()), (), tuple(op.peer for op in OPS.values()))
    settings = Settings(selection, str(device), asdict(Sampling(budget=flags.budget)), {}, verified=False, timeout=120)
    once = replace(settings, sampling=asdict(Sampling(warmup=0, nloops=1)), timeout=None, threads=1)
    sweep, compiled = Run(plan, settings, parser.notice), set()
    with contextlib.closing(file):
        sweep.resume(file)
        workers = [Supervisor(once, lambda _: None, parser.notice, COMPILING) for _ in range(flags.processes)]
        if workers and sweep.unfinished:
            work = partial(run_workers, sweep.unfinished, workers, lambda record: compiled.add(record["case"]))
            at_most(flags.seconds / 2, work)
            parser.notice(f"compiled {len(compiled)} of {len(sweep.unfinished)} in {time.monotonic() - start:.0f} s")
        tasks = sorted(sweep.unfinished, key=lambda task: task.label not in compiled)
        at_most(start + flags.seconds - time.monotonic(), partial(sweep.in_workers, tasks))

    rows, lines = {label: record["rows"] for label, record in sweep.records.items()}, []
    for name, by_size in labels.items():
        lines += describe(name, {size: rows.get(label, []) for size, label in by_size.items()}, clocks(device))
    return report(lines, clocks(device))


if __name__ == "__main__":
    run(main)
