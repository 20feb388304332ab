"""Runs a scan as before on all steps, one kernel, and after on all steps."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from ...ops._rnn.chip import Chip
from ...ops._runtime.tf32 import allows_tf32
from ..passes import batching, graphs
from ..passes.graphs import spec
from ..passes.split import Body, Part, Scan, Stages, cut
from ..refusal import Refusal, gist
from ..runner import Results, Runner, apart
from .elements import PRODUCTS
from .kernel import CoreKernel
from .region import region

_MOST_SIZES = 512


class Persistent(Runner):
    def __init__(
        self,
        body: Callable[[], Body],
        chip: Chip,
        device: torch.device,
        sizes: list[int],
        reverse: bool,
        checks: Sequence[Node],
        stepped: Callable[[], Runner],
    ) -> None:
        """Raises Refusal. `stepped` makes the same scan for other sizes, should the kernel not take them."""
        self._chip, self._reverse, self.stepped = chip, reverse, stepped
        self._kernels = functools.lru_cache(_MOST_SIZES)(self._make_kernel)
        self._failure: Refusal | None = None
        for is_widened in True, False:
            stages = Stages(body(), sizes)
            self.scan, self.device = cut(stages, region(stages, is_widened), device), device
            self._kernels.cache_clear()
            if not isinstance(kernel := self.kernel(sizes), Refusal):
                break
        else:
            raise kernel
        scan = self.scan
        fused = [name for name in ("before", "after") if _is_worth_fusing(getattr(scan, name), scan, sizes)]
        super().__init__(scan, device, checks, ("draw", "before", "after", "factors"), fused)

        count = len(scan.body.carries)
        self._made = scan.core.outputs[count : len(scan.core.outputs) - len(scan.in_loop)]
        self._dense = [node for node in self._fixed if node in (*scan.before.inputs, *scan.after.inputs)]
        self._later = {*scan.after.inputs, *scan.factors.inputs, *self._ys}
        self._xs = [node in self._later or node in (*scan.before.inputs, *scan.core.inputs) for node in scan.body.xs]
        self._own = {node for node in scan.before.outputs if not graphs.is_free(node)} - self._later
        given = {*scan.body.xs, *self._fixed}
        self._is_given = [
            node not in self._made and graphs.sources([node], graphs.is_free)[0] in given for node in self._ys
        ]

    def kernel(self, sizes: Sequence[int]) -> CoreKernel | Refusal | None:
        """None if the scan has no loop."""
        if not self.scan.core.outputs:
            return None
        return self._failure or self._kernels(tuple(sizes), allows_tf32("matmul"))

    def _make_kernel(self, sizes: tuple[int, ...], is_tf32: bool) -> CoreKernel | Refusal:
        try:
            return CoreKernel(self.scan, sizes, self._chip, is_tf32, self.device)
        except Refusal as refusal:
            return refusal.alone()

    def __call__(
        self,
        sizes: Sequence[int],
        constants: Sequence[Tensor],
        xs: Sequence[Tensor],
        carries: Sequence[Tensor],
        spare: Sequence[Tensor] = (),
    ) -> Results:
        if isinstance(kernel := self._compiled(sizes), Refusal):
            warnings.warn(f"Recurrent takes the stepped back end for a part of this call: {kernel}", stacklevel=1)
            return self.stepped()(sizes, constants, xs, carries, spare)
        scan, launchers, steps = self.scan, self.launchers, xs[0].shape[0]
        fixed = self._start(sizes, constants)
        values = fixed | {node: fixed[node].contiguous() for node in self._dense}
        values |= {node: x.contiguous() for node, x, used in zip(scan.body.xs, xs, self._xs, strict=True) if used}
        launchers["draw"].update(values, sizes, steps)
        launchers["before"].update(values, sizes, steps)

        last, sums = [], {}
        if kernel:
            values.update(zip(scan.body.carries, carries, strict=True))
            ids = set(map(id, spare))
            unused = {node for node, x in zip(scan.body.xs, xs, strict=True) if id(x) in ids} - self._later
            results = iter(kernel(values, steps, self._reverse, self._own | unused))
            last = [next(results) for _ in carries]
            values = {node: x for node, x in values.items() if node in self._later}
            values.update(zip(self._made, results, strict=False))
            sums = dict(zip(scan.in_loop, results, strict=True))

        launchers["after"].update(values, sizes, steps)
        sums |= {term: values[total] for term, total in scan.totals.items()}
        factors = iter(launchers["factors"].function(sizes, steps)(*[values[node] for node in scan.factors.inputs]))
        totals = [
            sums[term] if term in sums else torch.mm(*batching.over_all_steps(next(factors), next(factors)))
            for term in scan.terms
        ]
        ys = [
            values[node] if node in scan.varying else values[node].expand(steps, *values[node].shape)
            for node in self._ys
        ]
        ys = [
            y.clone(memory_format=torch.contiguous_format) if flag else y
            for y, flag in zip(ys, self._is_given, strict=True)
        ]
        return self._finish(sizes, fixed, apart(ys), last, totals)

    def _compiled(self, sizes: Sequence[int]) -> CoreKernel | Refusal | None:
        if isinstance(kernel := self.kernel(sizes), CoreKernel):
            try:
                kernel.compiled  # noqa: B018
            except RuntimeError as error:
                self._failure = Refusal(f"the kernel could not be built: {gist(error)}")
        return self._failure or kernel


def _is_worth_fusing(part: Part, scan: Scan, sizes: Sequence[int]) -> bool:
    """Inductor takes seconds to start, so it must have two passes over a good share of the memory to join."""
    nodes = [node for node in part.graph.nodes if node.op == "call_function" and not graphs.is_free(node)]
    moved = [
        max((spec(x).bytes(sizes) for x in (node, *node.all_input_nodes) if graphs.is_tensor(x)), default=0)
        for node in nodes
        if node.target not in PRODUCTS and graphs.name(node) != "getitem"
    ]
    state = max((spec(node).bytes(sizes) for node in scan.body.carries), default=0)
    return sum(2 * size >= state for size in moved) > 1
