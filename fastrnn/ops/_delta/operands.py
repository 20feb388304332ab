"""What the launchers are given. It needs no Triton, since torch.compile asks for the results' shapes too."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._gla.chunk_buffers import count_slots, new_masks, operand_dtype
from .._gla.chunk_tiling import pad
from .._runtime.checks import state_dtype


class Operands(NamedTuple):
    """The arguments of the op. g and beta have four axes. Launchers need the tensors contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None
    beta: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    normalize: bool
    state_v_first: bool
    path: str  # "pytorch", "recurrent", or the precision of the chunked kernels
    training: bool

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Sequences, T and value heads."""
        B, T, H, _ = self.v.shape
        return B if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1, T, H

    @property
    def group(self) -> int:
        """Value heads for each key head."""
        return self.v.shape[2] // self.k.shape[2]

    @property
    def has_channel_gates(self) -> bool:
        return self.g is not None and self.g.shape[3] > 1

    @property
    def is_chunked(self) -> bool:
        return self.path not in ("pytorch", "recurrent")

    def new_results(self) -> list[Tensor]:
        """o and the final state. In chunks, also the masks, and each one's operands, decay, state and residuals."""
        q, (sequences, T, H), K, V = self.q, self.sizes, self.k.shape[3], self.v.shape[3]
        cells = (V, K) if self.state_v_first else (K, V)
        results = [q.new_empty(self.v.shape), q.new_empty(sequences, H, *cells, dtype=state_dtype(q.dtype))]
        if not self.is_chunked:
            return results
        C, KP, VP = pad(int(K), int(V), self.path)
        slots, dtype = count_slots(sequences, T, H, C, self.cu_seqlens is not None), operand_dtype(self.path)
        kept = slots if self.training else 0
        return [
            *results,
            new_masks(q, self.g, C, self.path, self.has_channel_gates),
            q.new_empty(slots, C * (3 * KP + 2 * C), dtype=dtype),
            q.new_empty(slots, KP, dtype=torch.float32),
            q.new_empty(kept, KP, VP, dtype=dtype),
            q.new_empty(kept, C, VP, dtype=dtype),
        ]
