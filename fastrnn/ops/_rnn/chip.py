"""What the planner needs to know about a GPU."""

import functools
from typing import NamedTuple

import torch

from .._runtime import cublas, driver, nvrtc, private
from .._runtime.backend import multiprocessors, unsupported_gpu
from . import packing

LARGEST_CLUSTER = 16
SHARED = "a green context may lack multiprocessors"


class Chip(NamedTuple):
    architecture: int
    multiprocessors: int
    shared_bytes: int
    # How many clusters of each size run at once, with a multiprocessor for each block.
    clusters: tuple[int, ...] = (0,) * (LARGEST_CLUSTER + 1)


def describe(device: torch.device) -> Chip | str:
    """The chip, or why the kernels cannot run on this device's current stream."""
    found = _whole(device)
    return SHARED if not isinstance(found, str) and is_shared(device) else found


def is_shared(device: torch.device) -> bool:
    """MPS needs no such care: the device then reports its share."""
    return device.type == "cuda" and not torch.version.hip and driver.is_green(private.current_raw_stream(device.index))


@functools.cache
def _whole(device: torch.device) -> Chip | str:
    if device.type != "cuda":
        return device.type
    architecture = driver.architecture(device)
    if reason := unsupported_gpu(device) or nvrtc.obstacle(architecture) or cublas.obstacle():
        return reason

    chip = Chip(architecture, multiprocessors(device), driver.shared_bytes(device))
    if architecture < 90:
        return chip
    # A cluster lies within one group of multiprocessors, and those groups differ from card to card.
    with torch.cuda.device(device):
        probe = packing.upload_kernel(device)
        sizes = range(2, LARGEST_CLUSTER + 1)
        counts = [probe.resident_clusters(size, packing.THREADS, chip.shared_bytes) for size in sizes]
    return chip._replace(clusters=(0, chip.multiprocessors, *counts))
