"""The stepped back end: a scan is run in blocks of steps, each of them before, then the core in a loop, then after.

Blocks bound the memory that intermediate values take, and on a GPU they are what a CUDA graph holds.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..ops._runtime import private
from ..ops._runtime.backend import choose_backend
from . import graphs, replay
from .graphs import spec
from .parts import Launcher
from .replay import Buffers
from .split import Scan

SHORTEST_BLOCK = 16  # Below this, the products over a block's steps are too small to be fast.
LONGEST_GRAPH = 64
CPU_BLOCKS = 3


def can_fuse(device: torch.device) -> bool:
    """On a CPU, Inductor would need a C++ compiler."""
    return device.type == "cuda" and choose_backend(device, torch.float32).kernels


class Results(NamedTuple):
    ys: list[Tensor]
    carries: list[Tensor]
    sums: list[Tensor]


class Stepped:
    def __init__(self, scan: Scan, device: torch.device, sizes: list[int], room: int, reverse: bool) -> None:
        """`room` is the bytes, for each step of the sequence, that a block may take at these sizes."""
        self.scan, self.device, self.reverse = scan, device, reverse
        self._ys = scan.body.outputs()[0]
        self.counts = len(self._ys), len(scan.body.carries) - len(scan.halved), len(scan.finish.outputs)
        self.launchers = {
            name: Launcher(part, scan.varying, name in ("before", "after"), can_fuse(device) and name in _FUSED)
            for name, part in scan.parts().items()
        }
        self._fixed = [node for node in scan.constant.outputs if graphs.is_tensor(node)]
        self._emitted = scan.core.outputs[len(scan.body.carries) :]
        held = [*scan.body.xs, *scan.draw.outputs, *scan.before.outputs, *self._emitted, *self._emitted, *self._ys]
        self._share = room / max(1, sum(spec(node).bytes(sizes) for node in held))
        # These may wait for the GPU, which a CUDA graph cannot.
        waits = [name for name in map(graphs.name, scan.varying) if "linalg" in name or name.startswith("cholesky")]
        self.without_graphs = f"it calls {min(waits)}" if waits else None

    def allocate(self, sizes: Sequence[int], length: int) -> Results:
        return Results(
            [self._empty(node, sizes, length) for node in self._ys],
            [self._empty(node, sizes) for node in self.scan.body.carries[: self.counts[1]]],
            [self._empty(node, sizes) for node in self.scan.finish.outputs],
        )

    def __call__(
        self, sizes: Sequence[int], constants: Sequence[Tensor], xs: Sequence[Tensor], carries: Sequence[Tensor]
    ) -> Results:
        """Each result is a new, contiguous tensor."""
        scan, length = self.scan, xs[0].shape[0]
        values = dict(zip(scan.body.constants, constants, strict=True))
        self.launchers["constant"].update(values, sizes)
        fixed = [self._on_device(values[node]) for node in self._fixed]
        ys = [self._empty(node, sizes, length) for node in self._ys]
        totals = [
            (spec(term).sized(sizes), torch.promote_types(spec(term).dtype, torch.float32)) for term in scan.terms
        ]
        blocks, carries = self._blocks(length), [*carries, *(torch.zeros_like(carries[i]) for i in scan.halved)]
        if self._is_replayed(length):
            carries, sums = replay.run(self, sizes, blocks, Buffers(fixed, carries, [], xs, ys), totals)
        else:
            fixed, carries = [x.contiguous() for x in fixed], [x.contiguous() for x in carries]
            sums = [torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in totals]
            for times in blocks:
                buffers = Buffers(fixed, carries, sums, [x[times].contiguous() for x in xs], [y[times] for y in ys])
                carries = self.block(sizes, buffers)
            carries = [x.clone(memory_format=torch.contiguous_format) for x in carries]
        for i, rest in zip(scan.halved, carries[self.counts[1] :], strict=True):
            carries[i].add_(rest)
        values |= {term: total.to(spec(term).dtype) for term, total in zip(scan.terms, sums, strict=True)}
        self.launchers["finish"].update(values, sizes)
        return Results(ys, carries[: self.counts[1]], _apart([values[node] for node in scan.finish.outputs]))

    def block(self, sizes: Sequence[int], buffers: Buffers) -> Sequence[Tensor]:
        """Writes the ys, adds to the sums, and returns the carries."""
        scan, launchers, steps = self.scan, self.launchers, len(buffers.xs[0])
        values = dict(zip([*self._fixed, *scan.body.xs], [*buffers.fixed, *buffers.xs], strict=True))
        order = slice(None, None, -1 if self.reverse else 1)
        if scan.draw.outputs:
            draw, given = launchers["draw"].function(sizes), [values[node] for node in scan.draw.inputs]
            draws = [draw(*given) for _ in range(steps)][order]
            values.update(zip(scan.draw.outputs, map(torch.stack, zip(*draws, strict=True)), strict=True))
        launchers["before"].update(values, sizes, steps)

        carries, count, emitted = buffers.carries, len(buffers.carries), []
        if scan.core.outputs:
            core = launchers["core"].function(sizes)
            for inputs in self._inputs_by_step(values, steps)[order]:
                results = core(*carries, *inputs)
                carries = results[:count]
                emitted.append(results[count:])
            del inputs, results
        values = {node: values[node] for node in scan.after.inputs if node in values}

        targets = dict(zip(self._ys, buffers.ys, strict=True))
        for node, column in zip(self._emitted, zip(*emitted[order], strict=True), strict=True):
            values[node] = torch.stack(column, out=targets.get(node))
        emitted = column = None  # type: ignore[assignment]
        launchers["after"].update(values, sizes, steps)
        for node, y in zip(self._ys, buffers.ys, strict=True):
            if values[node] is not y:
                y.copy_(values[node])
        if buffers.sums:
            private.add_each(buffers.sums, [values[total] for total in scan.totals])
        return carries

    def _inputs_by_step(self, values: dict[Node, Tensor], steps: int) -> list[tuple[Tensor, ...]]:
        nodes = self.scan.core.inputs[len(self.scan.body.carries) :]
        columns = [values[node].unbind() if node in self.scan.varying else [values[node]] * steps for node in nodes]
        return list(zip(*columns, strict=True)) or [()] * steps

    def _blocks(self, length: int) -> list[slice]:
        """Nearly equal in length, in the order in which they run."""
        if self.device.type == "cpu":
            longest = max(SHORTEST_BLOCK, math.ceil(length / CPU_BLOCKS))
        else:
            longest = min(max(SHORTEST_BLOCK, int(self._share * length)), LONGEST_GRAPH)
        count = math.ceil(length / longest)
        blocks = [slice(*ends) for ends in itertools.pairwise(length * i // count for i in range(count + 1))]
        return blocks[::-1] if self.reverse else blocks

    def _is_replayed(self, length: int) -> bool:
        if length == 1 or self.without_graphs or private.count_dispatch_modes():
            return False
        return replay.is_possible(self.device)

    def _empty(self, node: Node, sizes: Sequence[int], *length: int) -> Tensor:
        return torch.empty([*length, *spec(node).sized(sizes)], dtype=spec(node).dtype, device=self.device)

    def _on_device(self, x: Tensor) -> Tensor:
        """A kernel may read a number, or indices, from the CPU. A CUDA graph would keep their present values."""
        if x.device == self.device:
            return x
        return x.to(self.device) if x.ndim else torch.full((), x.item(), dtype=x.dtype, device=self.device)


_FUSED = "before", "core", "after"


def _apart(gradients: list[Tensor]) -> list[Tensor]:
    """Autograd may keep a gradient and add to it in place, so no two may share memory."""
    seen, results = set(), []
    for x in gradients:
        storage = x.untyped_storage()
        is_own = x.is_contiguous() and storage.data_ptr() not in seen and storage.nbytes() == x.nbytes
        seen.add(storage.data_ptr())
        results.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
    return results
