"""Lays a function's allocations out in a few buffers, which can all be allocated before it starts.

Each result has its own. What is freed before a result is made may lie there; the rest shares one scratch buffer.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .observer import Layout, Record, Unfit, layout_of

_ALIGNMENT = 512  # As the allocator's, so that libraries choose the same kernels as for any other tensor.
SMALL = 1 << 20  # Up to this, the allocator cuts a block from 2 MiB that others share.
# Of memory that a replay needs beyond a plain call's peak: bytes, or else a share of that peak
_MOST_EXTRA, _SHARE = 64 << 20, 8


class Plan:
    def __init__(self, record: Record) -> None:
        """Raises Unfit."""
        if record.obstacle:
            raise Unfit(record.obstacle)
        self.record, allocations = record, record.allocations
        kept = sorted({result.source for result in record.results if result.source >= 0})
        if any(not x.is_direct and x.size > SMALL for x in allocations):
            raise Unfit("an operation with a large result cannot be told where to put it")
        self.buffers = [allocations[i].layout for i in kept]
        self._places = {i: (buffer, 0) for buffer, i in enumerate(kept)}  # The buffer, and the byte in it
        room = [*(math.prod(shape) * dtype.itemsize for shape, _, dtype in self.buffers), math.inf]
        for i in sorted(range(len(allocations)), key=lambda i: -allocations[i].size):
            if allocations[i].is_direct and i not in self._places:
                starts = ((buffer, self._first_gap(i, buffer)) for buffer in range(len(room)))
                self._places[i] = next(x for x in starts if x[1] + allocations[i].size <= room[x[0]])
        ends = [start + allocations[i].size for i, (buffer, start) in self._places.items() if buffer == len(kept)]
        if ends:
            self.buffers.append(Layout((max(ends),), (1,), torch.uint8))

        peak = max((x.size + sum(allocations[i].size for i in x.beside) for x in allocations), default=0)
        self.extra_bytes = sum(allocations[i].size for i in kept) + max(ends, default=0) - peak
        if self.extra_bytes > max(_MOST_EXTRA, peak // _SHARE):
            raise Unfit(f"a replay would need {self.extra_bytes >> 20} MiB more")
        # A buffer's place, or ~i for the argument i, with the view of it if the result is not all of it
        self._results = [
            (source, (layout, offset))
            if source < 0
            else (kept.index(source), None if (layout, offset) == (allocations[source].layout, 0) else (layout, offset))
            for source, layout, offset in record.results
        ]

    def memory(self, buffers: Sequence[Tensor]) -> dict[int, Callable[[], Tensor]]:
        """What makes each allocation. It gets a storage object of its own, by which its end is noticed."""

        def piece(i: int) -> Tensor:
            (buffer, start), (_, (shape, strides, dtype), size, _, _) = self._places[i], self.record.allocations[i]
            storage = buffers[buffer].untyped_storage()[start : start + size]
            return buffers[buffer].new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)

        return {i: functools.partial(piece, i) for i in self._places}

    def results(self, args: Sequence[Any], buffers: Sequence[Tensor]) -> list[Tensor]:
        found = []
        for source, view in self._results:
            x = buffers[source] if source >= 0 else args[~source]
            is_whole = view is None or view == (layout_of(x), 0)
            found.append(x if is_whole or not view else x.as_strided(*view[0][:2], x.storage_offset() + view[1]))
        return found

    def _first_gap(self, i: int, buffer: int) -> int:
        allocations, start = self.record.allocations, 0
        taken = [
            (at, at + allocations[j].size)
            for j, (where, at) in self._places.items()
            if where == buffer and min(i, j) in allocations[max(i, j)].beside
        ]
        for first, end in sorted(taken):
            if start + allocations[i].size <= first:
                break
            start = max(start, -(-end // _ALIGNMENT) * _ALIGNMENT)
        return start
