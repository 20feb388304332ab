"""bench's flags that say where cases come from, where they run and where they are saved."""

import argparse
import itertools
import os
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from ._command_line import Parser, local_device
from .factory._case import SIZES
from .factory._family import parse_count, parse_positive
from .runners._sweep.cluster import Cluster, find_cluster
from .runners._sweep.plan import Plan, has_tf32

_SLURM_JOBS = 8


class Place(NamedTuple):
    device: torch.device
    has_tf32: bool
    cluster: Cluster | None = None


def add_to(parser: Parser) -> None:
    parser.flag("--cases", type=Path, metavar="FILE.csv", help="one case a row, with columns named like the flags")
    parser.flag("--save", type=Path, metavar="FILE.jsonl", help="keeps raw samples; running again resumes")
    parser.flag("--timeout", parse_positive, metavar="SECONDS", help="for each runner in a case (default: none)")
    parser.flag("--gpus", partial(parse_count, least=0), nargs="+", default=[], metavar="N", help="a worker on each")
    parser.flag("--slurm", metavar="PARTITION", help="runs the cases as a Slurm job array")
    parser.flag("--slurm-jobs", parse_count, metavar="N", help=f"the most jobs in the array (default: {_SLURM_JOBS})")
    parser.flag("--slurm-option", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="goes to sbatch")


def place(flags: argparse.Namespace) -> Place:
    """Raises ValueError if the cases cannot run there."""
    if flags.slurm is not None:
        return _on_slurm(flags)
    if flags.slurm_option or flags.slurm_jobs:
        raise ValueError(f"--slurm-{'option' if flags.slurm_option else 'jobs'} needs --slurm PARTITION")
    if not flags.gpus:
        device = local_device(flags.device)
        return Place(device, has_tf32(device))
    if flags.device not in (None, "cuda"):
        raise ValueError(f"--gpus chooses the devices, so it cannot go with --device {flags.device}")
    if len(set(flags.gpus)) < len(flags.gpus):
        raise ValueError("--gpus names a GPU twice; two workers on one GPU would slow each other")
    if not torch.cuda.is_available():
        raise ValueError("--gpus: no CUDA GPU is available")
    if max(flags.gpus) >= torch.cuda.device_count():
        raise ValueError(f"--gpus {max(flags.gpus)}: the last GPU here is {torch.cuda.device_count() - 1}")
    return Place(torch.device("cuda"), all(has_tf32(torch.device("cuda", gpu)) for gpu in flags.gpus))


def needs_workers(flags: argparse.Namespace) -> bool:
    is_crossed = any(len(set(getattr(flags, name) or [])) > 1 for name in ("dtype", *SIZES))
    is_crossed = is_crossed or any("," in option for option in flags.option)
    return is_crossed or any([flags.cases, flags.save, flags.timeout, flags.gpus, flags.slurm])


def check(flags: argparse.Namespace, plan: Plan) -> None:
    """Raises ValueError if the flags do not go together."""
    files = {f"--{name}": getattr(flags, name) for name in ("cases", "save", "csv") if getattr(flags, name)}
    for (first, one), (second, other) in itertools.combinations(files.items(), 2):
        if os.path.realpath(one) == os.path.realpath(other):
            raise ValueError(f"{first} and {second} both name {other}, which would be overwritten")
    if len(plan.tasks) > len(plan.contests) and (flags.print_json or flags.sep is not None):
        flag = "--print-json" if flags.print_json else "--sep"
        raise ValueError(f"{flag} has no place for the sizes, so it takes one case; for a sweep use --csv or --save")
    if needs_workers(flags) and os.name != "posix":
        raise ValueError("sweeps, --save and --timeout need Linux or macOS")
    if needs_workers(flags) and (names := plan.script_runners):
        raise ValueError(
            f"{names[0]} is in nn_runners only in this process, and sweeps, --save and --timeout run in others; "
            f"name it as --rnns {names[0]}=FILE.py:CREATOR"
        )


def _on_slurm(flags: argparse.Namespace) -> Place:
    if flags.gpus:
        raise ValueError("--gpus is for this machine; with --slurm each job gets one GPU")
    if flags.device not in (None, "cpu", "cuda"):
        raise ValueError(f"Slurm chooses each job's GPU, so use --device cuda in place of {flags.device}")
    cluster = find_cluster(flags.slurm, flags.slurm_option, flags.slurm_jobs or _SLURM_JOBS)
    device = torch.device(flags.device or ("cuda" if cluster.has_gpus else "cpu"))
    # This machine may have no GPU to ask. A worker on one that lacks tf32 says so.
    return Place(device, device.type == "cuda", cluster)
