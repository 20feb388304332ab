"""From a command's flags to its device, runners and cases."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._defaults import CPU_SIZES, SIZES, SLURM_JOBS
from ..factory._case import default_device
from ..ops._runtime.tf32 import has_tf32, tf32_is_overridden, why_no_tf32
from ..runners._core.comparison import Comparison
from ..runners._core.contexts import ScriptSettings
from ..runners._sweep.cluster import Cluster, find_cluster
from ..runners._sweep.grid import Row, cross
from ..runners._sweep.plan import Plan, make_plan
from ..runners._sweep.task import Selection
from .flags import Parser

_VARIABLE_LSTMS = ["vl_cudnn", "vl_jit", "vl_py", "vl_fused"]


def single_case(parser: Parser, flags: argparse.Namespace) -> list[Comparison]:
    """Returns only if the whole command line can work."""
    with parser.refusing():
        device = local_device(flags.device)
        selection = selection_of(flags, flags.rnns, [] if flags.rnns else parser.default_runners)
        plan = plan_of(flags, selection, device, has_tf32(device), [Row()])
    for notice in plan.notices:
        parser.notice(notice)
    return list(plan.comparisons.values())


def selection_of(flags: argparse.Namespace, named: Sequence[str], implied: Sequence[str]) -> Selection:
    variable = _VARIABLE_LSTMS if flags.variable_lstms else ()
    return Selection(tuple(named), (*implied, *variable), tuple(flags.control))


def plan_of(
    flags: argparse.Namespace, selection: Selection, device: torch.device, tf32: bool, rows: Sequence[Row]
) -> Plan:
    """Raises ValueError. `tf32` says whether the device has it."""
    on_cpu = device.type == "cpu"
    given = {name: getattr(flags, name) for name in ("dtype", *SIZES) if getattr(flags, name)}
    defaults = {"dtype": "tf32" if tf32 else "fp32", **SIZES, **(CPU_SIZES if on_cpu else {}), "seed": flags.seed}
    points = cross({name: [value] for name, value in defaults.items()} | given, flags.option, rows)
    for point in points:
        if point.dtype == "tf32" and not tf32:
            raise ValueError(f"{point.origin}--dtype tf32 {why_no_tf32()}; on {device} use fp32")
    plan = make_plan(points, selection, device)

    where = f" in the partition {flags.slurm}" if getattr(flags, "slurm", None) else ""
    notices = [f"no CUDA GPU is available{where}, so this runs on the CPU"] if on_cpu and not flags.device else []
    in_every_row = set.intersection(*({*row.values, *row.options} for row in rows))
    defaulted = {size for comparison in plan.comparisons.values() for size in comparison.family.sizes} - {
        *given,
        *in_every_row,
    }
    if on_cpu and (smaller := [f"{size}={value}" for size, value in CPU_SIZES.items() if size in defaulted]):
        notices.append(f"on CPU, sizes default to {' '.join(smaller)}")
    for name in [*given, *(option.partition("=")[0] for option in flags.option)]:
        if name in in_every_row:
            notices.append(f"every row of the cases file sets {name}, so its value on the command line is not used")
    plan.notices[:0] = notices
    return plan


def script_settings(flags: argparse.Namespace) -> ScriptSettings:
    pointwise = flags.cuda_pointwise_loop_level, flags.cuda_pointwise_block_count, flags.cuda_pointwise_block_size
    return ScriptSettings(flags.fuser, flags.executor, *pointwise)


def local_device(name: str | None) -> torch.device:
    """Raises ValueError if this machine lacks it."""
    name = name or default_device()
    if name != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"argument --device: {name!r}: no CUDA GPU is available; use --device cpu")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise ValueError(f"argument --device: {name!r}: the last GPU here is cuda:{torch.cuda.device_count() - 1}")
    return torch.device(name)


class Place(NamedTuple):
    device: torch.device
    has_tf32: bool
    cluster: Cluster | None = None


def place_of(flags: argparse.Namespace) -> Place:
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


def _on_slurm(flags: argparse.Namespace) -> Place:
    if not flags.slurm.strip():  # as from an unset shell variable
        raise ValueError("--slurm is empty; expected the name of a partition")
    if flags.gpus:
        raise ValueError("--gpus is for this machine; with --slurm each job gets one GPU")
    if flags.device not in (None, "cpu", "cuda"):
        raise ValueError(f"Slurm chooses each job's GPU, so use --device cuda in place of {flags.device}")
    cluster = find_cluster(flags.slurm, flags.slurm_option, flags.slurm_jobs or SLURM_JOBS)
    device = torch.device(flags.device or ("cuda" if cluster.has_gpus else "cpu"))
    # This machine may have no GPU to ask. A worker on one that lacks tf32 says so. Jobs inherit our variables.
    return Place(device, device.type == "cuda" and not tf32_is_overridden(), cluster)
