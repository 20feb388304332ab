"""What the launchers are given."""

from typing import NamedTuple

from torch import Tensor

from .._runtime.checks import state_dtype
from .._runtime.memory import dense


class Operands(NamedTuple):
    """The arguments of the op. Launchers need the tensors contiguous."""

    q: Tensor
    k: Tensor
    v: Tensor
    gk: Tensor | None
    gv: Tensor | None
    initial: Tensor | None
    cu_seqlens: Tensor | None
    scale: float
    reverse: bool
    state_v_first: bool
    head_first: bool

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Sequences, T and heads."""
        B, T, H, _ = self.q.shape
        sequences = B if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        return (sequences, H, T) if self.head_first else (sequences, T, H)

    @property
    def has_head_gates(self) -> bool:
        return self.gk is not None and self.gk.shape[3] < self.k.shape[3]

    def new_results(self) -> list[Tensor]:
        """o and the final state, unfilled."""
        sequences, _, H = self.sizes
        K, V = self.k.shape[3], self.v.shape[3]
        cells = (V, K) if self.state_v_first else (K, V)
        return [self.q.new_empty(self.v.shape), self.q.new_empty(sequences, H, *cells, dtype=state_dtype(self.q.dtype))]


def incoming(grads: list[Tensor | None], q: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
    """The gradients of o, which are zeros if it went unused, and of the final state."""
    do, d_final = (None if grad is None else dense(grad) for grad in grads)
    return q.new_zeros(v.shape) if do is None else do, d_final
