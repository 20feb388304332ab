"""Runs a scan in blocks of steps, each of them before, then the core in a loop, then after.

Blocks bound the memory that intermediate values take, and on a GPU they are what a CUDA graph holds.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._runtime import private
from .. import hoisted
from ..passes import batching, graphs
from ..passes.graphs import spec
from ..passes.split import Scan
from ..runner import Results, Runner
from . import replay
from .replay import Buffers, Plan

SHORTEST_BLOCK = 16  # Below this, the products over a block's steps are too small to be fast.
LONGEST_GRAPH = 64
CPU_BLOCKS = 3


class Stepped(Runner):
    def __init__(
        self, scan: Scan, device: torch.device, sizes: list[int], room: int, reverse: bool, checks: Sequence[Node]
    ) -> None:
        """`room` is the bytes, for each step of the sequence, that a block may take at these sizes."""
        super().__init__(scan, device, checks, ("before", "after", "factors"), ("before", "core", "after"))
        self._order = slice(None, None, -1 if reverse else 1)
        self._emitted = scan.core.outputs[len(scan.body.carries) :]
        held = [*scan.body.xs, *scan.draw.outputs, *scan.before.outputs, *self._emitted, *self._ys]
        step_bytes, fixed_bytes = (sum(spec(node).bytes(sizes) for node in nodes) for nodes in (held, self._fixed))
        # In steps of a block: the room that one step of the sequence gives, and what the constants' copies take
        self._share, self._overhead = room / max(1, step_bytes), fixed_bytes / max(1, step_bytes)
        # These may wait for the GPU, which a CUDA graph cannot.
        waits = [name for name in map(graphs.name, scan.varying) if "linalg" in name or name.startswith("cholesky")]
        self.without_graphs = f"it calls {min(waits)}" if waits else None
        self._plan = functools.lru_cache(replay.MOST_GRAPHS)(self._make_plan)

    def __call__(
        self,
        sizes: Sequence[int],
        constants: Sequence[Tensor],
        xs: Sequence[Tensor],
        carries: Sequence[Tensor],
        spare: Sequence[Tensor] = (),
    ) -> Results:
        length, values = xs[0].shape[0], self._start(sizes, constants)
        plan, fixed = self._plan(tuple(sizes), length), list(values.values())
        if self._is_replayed(length):
            return self._finish(sizes, values, *replay.run(self, plan, fixed, carries, xs, spare))
        return self._finish(sizes, values, *self._launch(plan, fixed, carries, xs))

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
                hoisted.add_product(total, *batching.over_all_steps(next(factors), next(factors)))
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
