"""Verifies runners, then times them against their family's control in interleaved rounds."""

import itertools
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ._cli.flags import CNNS, SLURM_JOBS, Parser, needs_workers
from ._cli.parser import run
from ._defaults import BUDGET_SECONDS
from ._lazy import lazy_names
from ._values import parse_count, parse_positive

if TYPE_CHECKING:
    from .runners._compat import BenchResult, trainbench

__all__ = ["BenchResult", "main", "trainbench"]
__getattr__, __dir__ = lazy_names(globals(), {".runners._compat": ["BenchResult", "trainbench"]})

_DEFAULT_RUNNERS = [
    *("cudnn", "aten", "jit", "jit_premul", "jit_premul_bias", "jit_simple", "jit_multilayer", "py", "fused"),
    *("hgru", "gla"),
]


def _parser() -> Parser:
    parser = Parser("bench", __doc__, _DEFAULT_RUNNERS)
    parser.choice("--group", ["rnns", "cnns"], nargs="+", help="what to run (default: rnns, and cnns with --cnns)")
    parser.choice("--cnns", CNNS, nargs="*", help="the ResNets to time (default: all)")
    parser.flag("--versus", metavar="NAME", help="times every family in one runner's rounds, with speedups over it")
    parser.flag("--nloops", parse_count, metavar="N", help="a fixed count of rounds, in place of --budget")
    seconds = partial(parser.flag, parse=parse_positive, metavar="SECONDS")
    seconds("--budget", default=BUDGET_SECONDS, help="for a family (default: %(default)s)")
    seconds("--timeout", help="for each runner in a case (default: none)")
    parser.flag("--no-verify", action="store_true", help="skips verification; rows have status unverified")
    parser.flag("--sep", metavar="S", help="prints fastrnns' seven columns to stderr in place of the table")
    parser.choice("--print-json", ["oss", "pep"], nargs="?", const="oss", help="prints only JSON to stdout")
    parser.flag("--cases", type=Path, metavar="FILE.csv", help="one case a row, with columns named like the flags")
    parser.flag("--save", type=Path, metavar="FILE.jsonl", help="keeps raw samples; running again resumes")
    parser.flag("--gpus", partial(parse_count, least=0), nargs="+", default=[], metavar="N", help="a worker on each")
    parser.flag("--slurm", metavar="PARTITION", help="runs the cases as a Slurm job array")
    parser.flag("--slurm-jobs", parse_count, metavar="N", help=f"the most jobs in the array (default: {SLURM_JOBS})")
    parser.several("--slurm-option", "goes to sbatch", "KEY=VALUE")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.read(argv)
    files = {f"--{name}": getattr(flags, name) for name in ("cases", "save", "csv") if getattr(flags, name)}
    for (first, one), (second, other) in itertools.combinations(files.items(), 2):
        if os.path.realpath(one) == os.path.realpath(other):
            parser.error(f"{first} and {second} both name {other}, which would be overwritten")
    if needs_workers(flags) and os.name != "posix":
        parser.error("sweeps, --save and --timeout need Linux or macOS")
    # Only now, so that --help does not wait for torch.
    from ._cli.benchmarking import run_bench

    return run_bench(parser, flags, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    run(main)
