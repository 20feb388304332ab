"""bench's flags for where cases come from, run and are saved. Nothing here imports torch."""

import argparse
import itertools
import os
from functools import partial
from pathlib import Path

from .._defaults import SIZES, SLURM_JOBS
from .._values import parse_count, parse_positive
from .flags import Parser


def add_to(parser: Parser) -> None:
    parser.flag("--cases", type=Path, metavar="FILE.csv", help="one case a row, with columns named like the flags")
    parser.flag("--save", type=Path, metavar="FILE.jsonl", help="keeps raw samples; running again resumes")
    parser.flag("--timeout", parse_positive, metavar="SECONDS", help="for each runner in a case (default: none)")
    parser.flag("--gpus", partial(parse_count, least=0), nargs="+", default=[], metavar="N", help="a worker on each")
    parser.flag("--slurm", metavar="PARTITION", help="runs the cases as a Slurm job array")
    parser.flag("--slurm-jobs", parse_count, metavar="N", help=f"the most jobs in the array (default: {SLURM_JOBS})")
    parser.flag("--slurm-option", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="goes to sbatch")


def needs_workers(flags: argparse.Namespace) -> bool:
    is_crossed = any(len(set(getattr(flags, name) or [])) > 1 for name in ("dtype", *SIZES))
    is_crossed = is_crossed or any("," in option for option in flags.option)
    return is_crossed or any([flags.cases, flags.save, flags.timeout, flags.gpus, flags.slurm])


def check(flags: argparse.Namespace) -> None:
    """Raises ValueError if the flags do not go together."""
    files = {f"--{name}": getattr(flags, name) for name in ("cases", "save", "csv") if getattr(flags, name)}
    for (first, one), (second, other) in itertools.combinations(files.items(), 2):
        if os.path.realpath(one) == os.path.realpath(other):
            raise ValueError(f"{first} and {second} both name {other}, which would be overwritten")
    if needs_workers(flags) and os.name != "posix":
        raise ValueError("sweeps, --save and --timeout need Linux or macOS")
