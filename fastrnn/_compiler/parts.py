"""Runs one part of a scan: as PyTorch's own operations, or fused by Inductor."""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..ops._runtime import private, tape
from . import hoisted, internals
from .passes import batching, graphs
from .passes.graphs import aten, spec
from .passes.split import Part
from .refusal import gist
from .stepped import step_product

INDUCTOR_OPTIONS = {
    "fallback_random": True,  # The draws stay PyTorch's own.
    "emulate_precision_casts": True,  # Forward and its recomputation in backward then round alike, as the loop does.
    "pattern_matcher": False,  # It would undo our rewrites.
    "shape_padding": False,
    "comprehensive_padding": False,
    "layout_optimization": False,
    "triton.autotune_pointwise": False,  # Timing would pick an order of summation that differs from run to run.
    "dynamic_scale_rblock": False,
}
# One kernel then writes all the gates' gradients side by side, and whatever else has a gate's size.
CORE_OPTIONS = {"max_pointwise_cat_inputs": 0}
# These take half the host time of a call through torch.ops.
_BINDINGS = {
    aten.add.Tensor: torch.add,
    aten.cat.default: torch.cat,
    aten.mm.default: torch.mm,
    aten.mul.Tensor: torch.mul,
    aten.sigmoid.default: torch.sigmoid,
    aten.sub.Tensor: torch.sub,
    aten.tanh.default: torch.tanh,
}


class Launcher:
    def __init__(
        self, part: Part, varying: Collection[Node], is_batched: bool, may_fuse: bool, multiply: batching.Multiply
    ) -> None:
        """Where it is not fused, `multiply` takes the rows of many steps and a weight."""
        self.part, self._is_batched = part, is_batched
        self._varies = [node in varying for node in part.inputs]
        self._forward = _as_function(self._graph(multiply))
        work = [node for node in part.graph.nodes if node.op == "call_function" and not graphs.is_free(node)]
        is_real = not any(graphs.is_tensor(node) and spec(node).dtype.is_complex for node in part.graph.nodes)
        self.is_fused = may_fuse and is_real and any(graphs.name(node) not in ("mm", "bmm") for node in work)
        self.failure: str | None = None
        devices = (spec(node).device for node in part.graph.nodes if graphs.is_tensor(node))
        self._gpu = next((device for device in devices if device.type != "cpu"), None)
        self._versions = _versions(repr((graphs.listing(part.graph), self._varies, is_batched, self._gpu)))

    def update(self, values: dict[Node, Tensor], sizes: Sequence[int], *steps: int) -> None:
        if self.part.outputs:
            inputs = [values[node] for node in self.part.inputs]
            function = tape.unrecorded(self.function, sizes, *steps)
            results = tape.opaque(function, *inputs) if self.is_fused else function(*inputs)
            if self._is_batched:
                results = [x.contiguous() for x in results]
            values.update(zip(self.part.outputs, results, strict=True))

    def function(self, sizes: Sequence[int], *steps: int) -> Callable[..., Sequence[Tensor]]:
        numbers = [*steps, *sizes]
        if self.is_fused and steps != (1,) and not private.count_dispatch_modes() and (fused := self._fused(numbers)):
            return lambda *tensors: [x.contiguous() for x in fused([*numbers, *tensors])]
        return functools.partial(self._forward, *numbers)

    def source(self) -> str:
        """What Inductor has written so far."""
        return "\n".join(compiled.source_code for _, _, compiled in self._versions)

    def _graph(self, multiply: batching.Multiply) -> Graph:
        graph = self.part.graph
        inputs = [node for node in graph.find_nodes(op="placeholder") if graphs.is_tensor(node)]
        varying = [node for node, flag in zip(inputs, self._varies, strict=True) if flag]
        return batching.batched(graph, varying, multiply) if self._is_batched else graph

    def _fused(self, numbers: list[int]) -> Any:
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        for was_deterministic, fits, compiled in self._versions:
            if was_deterministic == is_deterministic and fits(numbers):
                return compiled
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            warnings.warn("Recurrent runs unfused in this CUDA graph; call it once before the capture", stacklevel=1)
            return None
        options = INDUCTOR_OPTIONS if self._is_batched else INDUCTOR_OPTIONS | CORE_OPTIONS
        forward = _as_function(self._graph(hoisted.multiply_in_place), with_own_products=not self._is_batched)

        def contiguous(*args: Any) -> list[Tensor]:
            return [x.contiguous() for x in forward(*args)]

        try:
            fits, compiled = internals.compile_with_inductor(contiguous, numbers, self._examples, options)
        except Exception as error:
            self.is_fused, self.failure = False, f"Inductor failed: {gist(error)}"
            warnings.warn(f"Recurrent runs a part of this cell unfused, since {self.failure}", stacklevel=1)
            return None
        self._versions.append((is_deterministic, fits, compiled))
        return compiled

    def _examples(self, numbers: list[Any]) -> list[Tensor]:
        steps, sizes = numbers[: self._is_batched], numbers[self._is_batched :]
        examples = []
        for node, varies in zip(self.part.inputs, self._varies, strict=True):
            shape, dtype, device = spec(node)
            # Inductor copies an input that is less aligned than its example, as a step of [T,B] often would be.
            offset = int(varies and math.prod(n for n in shape if isinstance(n, int)) * dtype.itemsize % 16 != 0)
            sized = steps * varies + spec(node).sized(sizes)
            storage = torch.empty(math.prod(sized) + offset, dtype=dtype, device=self._gpu or device)
            examples.append(storage[offset:].view(sized))
        return examples


def _as_function(graph: Graph, with_own_products: bool = False) -> Callable[..., Sequence[Tensor]]:
    copy = Graph()
    copy.output(copy.graph_copy(graph, {}))
    for node in copy.nodes:
        if with_own_products and step_product.suits(node):
            node.target, node.args = step_product.OPERATOR, (node.args[0], node.args[1].args[0])
        node.target = _BINDINGS.get(node.target, node.target)
    return GraphModule(torch.nn.Module(), copy).forward


@functools.lru_cache(maxsize=256)
def _versions(description: str) -> list[tuple[bool, Callable[[list[int]], bool], Any]]:
    """What has been compiled for such a part, by this layer or by one like it."""
    return []
