"""Compiles and launches a generated kernel. The arguments mirror those that source.py declares."""

import functools
import itertools
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime import driver, nvrtc
from ..chip import Chip
from ..tiling import GATHER_THREADS, SOURCES, VECTOR, divide_up, round_up
from . import plan, source
from .tiling import Layout

FORWARD, REVERSED, BOTH_WAYS = 0, 3, 2  # Through time. In the last, the odd heads are reversed.
MOST_TOKENS = 2**31 - 2**20
_RETRIES = 2
_SLACK = 32  # Bytes of local memory that are not worth another compilation. Some of libm's functions have as much.


class Kernel:
    """Its device must be the current one when it is made and called."""

    def __init__(self, chip: Chip, layout: Layout, device: torch.device) -> None:
        for retry in itertools.count():
            self.source = source.write(layout)
            text = nvrtc.Generated(SOURCES / "core.cu", self.source)
            self._recur = driver.kernel(text, (), "recur", device)
            # Weights that spill are better off in shared memory.
            spilled, held = self._recur.spilled_bytes(), sum(form.held for form in layout.tiling.forms)
            lighter = layout.holding(held - divide_up(spilled, VECTOR) - 1)
            if spilled <= _SLACK or not held or retry == _RETRIES or lighter.shared_bytes() > chip.shared_bytes:
                break
            layout = lighter
        schedule = layout.schedule
        self.layout, self._chip, self._device, self._shared_bytes = layout, chip, device, layout.shared_bytes()
        self._gather = driver.kernel(text, (), "gather", device) if schedule.products or layout.is_cooperative else None
        self._owners = layout.all_blocks * layout.tiling.warps
        self._alignments = [layout.alignment(array) for array in (*schedule.inputs, *schedule.outputs)]
        arrays = len(self._alignments)
        self._structure = struct.Struct(f"4iPq{len(layout.stages)}P{'P3q2P' * len(schedule.products)}{arrays}P")
        self._deals: dict[int, tuple[plan.Deal, list[int]]] = {}

    def __call__(
        self, steps: int, sequences: int, order: int, matrices: Sequence[Tensor], arrays: Sequence[Tensor | None]
    ) -> None:
        """Takes the matrices of the schedule's products, with any strides; then its inputs and its outputs."""
        layout, pairs = self.layout, zip(arrays, self._alignments, strict=True)
        copies = {i: (x, x.clone()) for i, (x, size) in enumerate(pairs) if x is not None and x.data_ptr() % size}
        arrays = [copies[i][1] if i in copies else x for i, x in enumerate(arrays)]
        if sequences not in self._deals:
            self._deals[sequences] = self._deal(sequences)
        (rows, blocks, _), offsets = self._deals[sequences]
        scratch = torch.empty(offsets[-1], dtype=torch.uint8, device=self._device)
        start, count = scratch.data_ptr(), len(layout.products) + len(layout.exchanges)
        places = [start + offset for offset in offsets]
        fields = [steps, sequences, rows, order, start, offsets[count] // VECTOR, *places[:count]]
        for i, matrix in enumerate(matrices):
            fields += matrix.data_ptr(), *(0, *matrix.stride())[-3:], *places[count + 2 * i : count + 2 * i + 2]
        arguments = self._structure.pack(*fields, *[0 if x is None else x.data_ptr() for x in arrays])
        stream = driver.current_stream(self._device)
        if self._gather:
            self._gather.launch(stream, arguments, max(1, len(matrices)) * self._owners, GATHER_THREADS, 32)
        self._recur.launch(stream, arguments, blocks, layout.threads, self._shared_bytes, layout.is_cooperative)
        for i, (x, copy) in copies.items():
            if i >= len(layout.schedule.inputs):
                x.copy_(copy)

    def _deal(self, sequences: int) -> tuple[plan.Deal, list[int]]:
        """With the offsets in the scratch memory: of each stage's mailboxes, each product's fragments and scales."""
        deal = plan.deal(self._chip, self.layout, sequences)
        sizes = [deal.blocks // stage.span * stage.mailbox_vectors * VECTOR for stage in self.layout.stages]
        for product in self.layout.products:
            sizes += self._owners * product.fragments * 32 * VECTOR, self._owners * 4
        return deal, list(itertools.accumulate((round_up(size, 256) for size in sizes), initial=0))


compiled = functools.lru_cache(maxsize=1024)(Kernel)
