"""A scan's core at given sizes, as a kernel that takes the tensors of the core's inputs."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._rnn.chip import Chip
from ...ops._rnn.generated import costs, launch, plan, source
from ...ops._rnn.generated.core import Array
from ...ops._rnn.generated.schedule import Schedule
from ...ops._runtime import tape
from ..passes import graphs
from ..passes.graphs import spec
from ..passes.split import Scan
from ..refusal import Refusal
from .translate import Translation

_PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class CoreKernel:
    def __init__(self, scan: Scan, sizes: Sequence[int], chip: Chip, allows_tf32: bool, device: torch.device) -> None:
        """Raises Refusal. Compiles nothing."""
        part, carries = scan.core, scan.body.carries
        self._chip, self._device, self.batch = chip, device, _batch(scan, sizes)
        given = dict(zip(filter(graphs.is_tensor, part.graph.find_nodes(op="placeholder")), part.inputs, strict=True))
        varying = graphs.descendants(node for node, outer in given.items() if outer in scan.varying)
        counts = len(carries), len(part.outputs) - len(carries) - len(scan.in_loop)
        translate = functools.partial(Translation, part.graph, counts, varying, sizes, self.batch)
        try:
            found = translate(is_inner=False)
        except RecursionError:
            raise Refusal("the step is too long") from None
        except Refusal:
            if not any(spec(node).sized(sizes)[:-1].count(self.batch) > 1 for node in carries):
                raise
            found = translate(is_inner=True)
        self.schedule = schedule = Schedule(found.core)

        waited = max((schedule.depth[carry.following] for carry in found.core.carries), default=0)
        self.has_idle_round = len(schedule.rounds) > waited  # One that no carry needs

        # Each product's weight, and whether it is the left factor
        pairs: list[Any] = [found.weights[product].args for product in schedule.products]
        self._weights = [(given[a], True) if b in varying else (given[b], False) for a, b in pairs]
        dtype, *others = {spec(node).dtype for node, _ in self._weights} or {torch.float32}
        if others:
            raise Refusal("the products in the loop have different dtypes")
        self.precision = _PRECISIONS.get(dtype, "tf32" if allows_tf32 and pairs else "fp32")
        if not (layout := plan.best(chip, schedule, self.precision, self.batch)):
            raise Refusal("the core is too large for the chip")
        self.layout = layout
        self.gain_ns = costs.stepped(schedule, self.precision, self.batch, chip.multiprocessors)  # For each step
        self.gain_ns -= plan.step_ns(chip, layout, self.batch) if schedule.rounds else 0

        self._inputs = [(given[found.bindings[a].node], found.bindings[a].outer, a.by_step) for a in schedule.inputs]
        nodes = [*carries, *part.outputs[len(carries) :]]
        self._outputs = [
            (array, spec(node).sized(sizes), found.bindings[array].outer, [*self._overwritable(array)])
            for node, array in zip(nodes, schedule.outputs, strict=True)
        ]

    @functools.cached_property
    def compiled(self) -> launch.Kernel:
        return launch.Kernel(self._chip, self.layout, self._device)

    def source(self) -> str:
        return self.compiled.source if "compiled" in vars(self) else source.write(self.layout)

    def __call__(
        self, values: dict[Node, Tensor], steps: int, reverse: bool, spare: Collection[Node]
    ) -> tuple[list[Tensor], set[Node]]:
        """Returns the last carries, the stored values and the sums; and which of `spare` gave them their memory."""
        batch = self.batch
        if steps * batch > launch.MOST_TOKENS:
            raise ValueError(f"{steps} steps of {batch} sequences are more than the kernel can count")
        inputs = [
            values[node].contiguous() if outer == 1 else _swapped(values[node], steps if by_step else 1, outer, batch)
            for node, outer, by_step in self._inputs
        ]
        outputs, overwritten = [], set()
        for array, shape, _, nodes in self._outputs:
            sized = [steps, *shape] if array.by_step else shape
            if reused := next((node for node in nodes if node in spare and node not in overwritten), None):
                overwritten.add(reused)
                outputs.append(values[reused].view(sized))
            else:
                outputs.append(torch.empty(sized, dtype=array.dtype, device=self._device))
        matrices = [values[node].mT if is_left else values[node] for node, is_left in self._weights]
        order = launch.REVERSED if reverse else launch.FORWARD
        tape.opaque(self.compiled, steps, batch, order, matrices, [*inputs, *outputs])
        return [
            x if outer == 1 else _swapped(x, steps if array.by_step else 1, batch, outer).view(x.shape)
            for x, (array, _, outer, _) in zip(outputs, self._outputs, strict=True)
        ], overwritten

    def _overwritable(self, output: Array) -> Iterator[Node]:
        """The inputs whose every element is read only by the thread that will write the output's."""
        schedule, nodes = self.schedule, [node for node, _, _ in self._inputs]
        written = {(store.place, store.units) for store in schedule.core.stores if store.array is output}
        for array, (node, outer, _) in zip(schedule.inputs, self._inputs, strict=True):
            read = {(value.detail[1], value.units) for value in schedule.fetched if value.detail[0] is array}
            is_like = (array.dtype, array.width) == (output.dtype, output.width) and outer == nodes.count(node) == 1
            is_whole = all(x.by_step and x.by_sequence for x in (array, output))
            if is_like and is_whole and read <= written and all(units for _, units in read):
                yield node


def _batch(scan: Scan, sizes: Sequence[int]) -> int:
    """A state with no such axis is one sequence's."""
    batch, *_ = *spec(scan.body.xs[0]).sized(sizes), 1
    return batch if any(batch in spec(node).sized(sizes) for node in scan.body.carries) else 1


def _swapped(x: Tensor, steps: int, first: int, second: int) -> Tensor:
    return x.reshape(steps, first, second, -1).transpose(1, 2).contiguous()
