"""Runs a scan in blocks of steps, each of them before, then the core in a loop, then after.

Blocks bound the memory that intermediate values take, and on a GPU they are what a CUDA graph holds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._runtime import private
from ...ops._runtime.backend import choose_backend
from ..passes import batching, graphs
from ..passes.graphs import spec
from ..passes.split import Scan
from . import replay
from .parts import Launcher
from .replay import Buffers, Plan

SHORTEST_BLOCK = 16  # Below this, the products over a block's steps are too small to be fast.
LONGEST_GRAPH = 64
CPU_BLOCKS = 3
LATE_CHECKS: dict[str, Callable[..., object]] = {
    "_assert_async": lambda holds, *message: private.assert_on_device(holds.all(), *message),
    "_linalg_check_errors": lambda info, name: private.check_linalg(info.flatten(), name, is_matrix=False),
}


def can_fuse(device: torch.device) -> bool:
    """On a CPU, Inductor would need a C++ compiler."""
    return device.type == "cuda" and choose_backend(device, torch.float32).kernels


class Results(NamedTuple):
    ys: list[Tensor]
    carries: list[Tensor]
    sums: list[Tensor]


class Stepped:
    def __init__(
        self, scan: Scan, device: torch.device, sizes: list[int], room: int, reverse: bool, checks: Sequence[Node]
    ) -> None:
        """`room` is the bytes, for each step of the sequence, that a block may take at these sizes.

        The scan's last ys are what `checks` read, and are not returned.
        """
        self._checks = [(LATE_CHECKS[graphs.name(node)], node.args[1:]) for node in checks]
        self.scan, self.device, self._order = scan, device, slice(None, None, -1 if reverse else 1)
        self._ys = scan.body.outputs()[0]
        self.counts = len(self._ys) - len(checks), len(scan.body.carries) - len(scan.halved), len(scan.finish.outputs)
        self.launchers = {
            name: Launcher(part, scan.varying, name in _BATCHED, can_fuse(device) and name in _FUSED)
            for name, part in scan.parts().items()
        }
        self._fixed = [node for node in scan.constant.outputs if graphs.is_tensor(node)]
        self._emitted = scan.core.outputs[len(scan.body.carries) :]
        held = [*scan.body.xs, *scan.draw.outputs, *scan.before.outputs, *self._emitted, *self._ys]
        step_bytes, fixed_bytes = (sum(spec(node).bytes(sizes) for node in nodes) for nodes in (held, self._fixed))
        # In steps of a block: the room that one step of the sequence gives, and what the constants' copies take
        self._share, self._overhead = room / max(1, step_bytes), fixed_bytes / max(1, step_bytes)
        # These may wait for the GPU, which a CUDA graph cannot.
        waits = [name for name in map(graphs.name, scan.varying) if "linalg" in name or name.startswith("cholesky")]
        self.without_graphs = f"it calls {min(waits)}" if waits else None
        self._plan = functools.lru_cache(replay.MOST_GRAPHS)(self._make_plan)

    def allocate(self, sizes: Sequence[int], length: int) -> Results:
        return Results(
            [self._empty(node, sizes, length) for node in self._ys[: self.counts[0]]],
            [self._empty(node, sizes) for node in self.scan.body.carries[: self.counts[1]]],
            [self._empty(node, sizes) for node in self.scan.finish.outputs],
        )

    def __call__(
        self,
        sizes: Sequence[int],
        constants: Sequence[Tensor],
        xs: Sequence[Tensor],
        carries: Sequence[Tensor],
        spare: Sequence[Tensor] = (),
    ) -> Results:
        """Each result is contiguous, and shares no memory with another. Those of xs that are `spare` may be reused."""
        scan, length = self.scan, xs[0].shape[0]
        plan, values = self._plan(tuple(sizes), length), dict(zip(scan.body.constants, constants, strict=True))
        self.launchers["constant"].update(values, sizes)
        fixed = [self._on_device(values[node]) for node in self._fixed]
        if self._is_replayed(length):
            ys, carries, sums = replay.run(self, plan, fixed, carries, xs, spare)
        else:
            ys, carries, sums = self._launch(plan, fixed, carries, xs)
        for term, total in zip(scan.terms, sums, strict=True):
            values[term] = total if total.dtype == spec(term).dtype else total.to(spec(term).dtype)
        self.launchers["finish"].update(values, sizes)
        for (check, arguments), checked in zip(self._checks, ys[self.counts[0] :], strict=True):
            check(checked, *arguments)
        return Results(ys[: self.counts[0]], carries, _apart([values[node] for node in scan.finish.outputs]))

    def _launch(
        self, plan: Plan, fixed: Sequence[Tensor], carries: Sequence[Tensor], xs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """As `replay.run`, without graphs."""
        ys = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in plan.ys]
        sums = [torch.zeros(shape, dtype=dtype, device=self.device) for shape, dtype in plan.sums]
        fixed, carries = [x.contiguous() for x in fixed], [x.contiguous() for x in carries]
        carries += [torch.zeros_like(carries[i]) for i in plan.halved]
        for times in plan.blocks:
            buffers = Buffers(fixed, carries, sums, [x[times].contiguous() for x in xs], [y[times] for y in ys])
            carries = self.block(plan.sizes, buffers)
        return ys, replay.whole(carries, plan.halved), sums

    def block(self, sizes: Sequence[int], buffers: Buffers) -> Sequence[Tensor]:
        """Writes the ys, adds to the sums, and returns the carries."""
        scan, launchers, steps = self.scan, self.launchers, len(buffers.xs[0])
        values = dict(zip([*self._fixed, *scan.body.xs], [*buffers.fixed, *buffers.xs], strict=True))
        if scan.draw.outputs:
            draw, given = launchers["draw"].function(sizes), [values[node] for node in scan.draw.inputs]
            draws = [draw(*given) for _ in range(steps)][self._order]
            values.update(zip(scan.draw.outputs, map(torch.stack, zip(*draws, strict=True)), strict=True))
        launchers["before"].update(values, sizes, steps)
        carries, columns = self._loop(sizes, buffers.carries, self._inputs_by_step(values, steps))

        # What is no longer needed is let go at once, since the block's length is set by its memory.
        values = {node: values[node] for node in scan.after.inputs if node in values}
        targets = dict(zip(self._ys, buffers.ys, strict=True))
        for node in self._emitted:
            values[node] = torch.stack(columns.pop(0), out=targets.get(node))
        launchers["after"].update(values, sizes, steps)
        for node, y in zip(self._ys, buffers.ys, strict=True):
            if values[node] is not y:
                y.copy_(values[node])
        factors = iter(launchers["factors"].function(sizes, steps)(*[values[node] for node in scan.factors.inputs]))
        for term, total in zip(scan.terms, buffers.sums, strict=True):
            if term in scan.totals:
                total.add_(values[scan.totals[term]])
            else:
                total.addmm_(*batching.over_all_steps(next(factors), next(factors)))
        return carries

    def _loop(
        self, sizes: Sequence[int], carries: Sequence[Tensor], steps: list[tuple[Tensor, ...]]
    ) -> tuple[Sequence[Tensor], list[tuple[Tensor, ...]]]:
        """Returns the last carries, and each emitted value's steps."""
        core, count, emitted = self.launchers["core"].function(sizes), len(carries), []
        for inputs in steps[self._order]:
            results = core(*carries, *inputs)
            carries = results[:count]
            emitted.append(results[count:])
        return carries, list(zip(*emitted[self._order], strict=True))

    def _inputs_by_step(self, values: dict[Node, Tensor], steps: int) -> list[tuple[Tensor, ...]]:
        nodes = self.scan.core.inputs[len(self.scan.body.carries) :]
        columns = [values[node].unbind() if node in self.scan.varying else [values[node]] * steps for node in nodes]
        return list(zip(*columns, strict=True)) or [()] * steps

    def _make_plan(self, sizes: tuple[int, ...], length: int) -> Plan:
        blocks, terms = self._blocks(length), map(spec, self.scan.terms)
        return Plan(
            sizes,
            blocks,
            sorted({times.stop - times.start for times in blocks}, reverse=True),
            [((length, *y.sized(sizes)), y.dtype) for y in map(spec, self._ys)],
            [(term.sized(sizes), torch.promote_types(term.dtype, torch.float32)) for term in terms],
            self.scan.halved,
        )

    def _blocks(self, length: int) -> list[slice]:
        """Nearly equal in length, in the order in which they run."""
        if self.device.type == "cpu":
            longest = max(SHORTEST_BLOCK, math.ceil(length / CPU_BLOCKS))
        else:
            longest = min(max(SHORTEST_BLOCK, int(self._share * length - self._overhead)), LONGEST_GRAPH)
        count = math.ceil(length / longest)
        blocks = [slice(*ends) for ends in itertools.pairwise(length * i // count for i in range(count + 1))]
        return blocks[self._order]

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
_BATCHED = "before", "after", "factors"


def _apart(gradients: list[Tensor]) -> list[Tensor]:
    """Autograd may keep a gradient and add to it in place, so no two may share memory."""
    seen, results = set(), []
    for x in gradients:
        storage = x.untyped_storage()
        is_own = x.is_contiguous() and storage.data_ptr() not in seen and storage.nbytes() == x.nbytes
        seen.add(storage.data_ptr())
        results.append(x if is_own else x.clone(memory_format=torch.contiguous_format))
    return results
