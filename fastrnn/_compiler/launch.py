"""Runs a scan, or stands for it with a custom op while torch.compile traces."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._runtime import private
from . import internals
from .passes import graphs
from .runner import Results, Runner


def launch(
    scan: Runner,
    sizes: Sequence[int],
    constants: Sequence[Tensor],
    xs: Sequence[Tensor],
    carries: Sequence[Tensor],
    spare: Sequence[Tensor] = (),
) -> Results:
    if type(xs[0]) not in private.TRACING_TENSORS:
        return _plainly(scan, sizes, constants, xs, carries, spare)
    flat = iter(_scan(_register(scan), list(sizes), list(constants), list(xs), list(carries)))
    return Results(*([next(flat) for _ in range(count)] for count in scan.counts))


def _plainly(scan: Runner, *arguments: Any) -> Results:
    """The graphs hold autocast's casts already."""
    gpu = scan.device.index if scan.device.type == "cuda" else -1
    with internals.below_autograd():
        if not torch.is_grad_enabled() and (gpu == -1 or gpu == private.current_gpu()):
            return scan(*arguments)
        with torch.cuda.device(gpu), torch.no_grad():
            return scan(*arguments)


_scans: dict[str, Runner] = {}  # For good, since a compiled graph names them


def _register(scan: Runner) -> str:
    """The key holds the graph's digest, since PyTorch caches what it compiled around it on disk."""
    digest = hashlib.sha256(repr((type(scan), graphs.listing(scan.scan.body.graph))).encode()).hexdigest()[:16]
    for n in itertools.count():
        if _scans.setdefault(key := f"{digest}-{n}", scan) is scan:
            break
    return key


@torch.library.custom_op(
    "fastrnn::scan", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe, torch.Tag.nondeterministic_seeded]
)
def _scan(key: str, sizes: list[int], constants: list[Tensor], xs: list[Tensor], carries: list[Tensor]) -> list[Tensor]:
    return list(itertools.chain(*_plainly(_scans[key], sizes, constants, xs, carries)))


@_scan.register_fake
def _(key: str, sizes: list[int], constants: list[Tensor], xs: list[Tensor], carries: list[Tensor]) -> list[Tensor]:
    return list(itertools.chain(*_scans[key].allocate(sizes, xs[0].shape[0])))
