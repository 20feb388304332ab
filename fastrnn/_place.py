"""Where bench's cases run: on one device, on several GPUs of this machine, or on Slurm."""

import argparse
from typing import NamedTuple

import torch

from ._defaults import SLURM_JOBS
from ._planning import local_device
from .runners._sweep.cluster import Cluster, find_cluster
from .runners._sweep.plan import has_tf32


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
    # This machine may have no GPU to ask. A worker on one that lacks tf32 says so.
    return Place(device, device.type == "cuda", cluster)
