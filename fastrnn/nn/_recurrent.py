from typing import Any

import torch
from torch import Tensor, nn

from .. import _compiler
from ._sequences import read


class Recurrent(nn.Module):
    """Runs a cell, `forward(x, state) -> (y, state)`, over whole sequences.

    It returns what a Python loop around the cell returns, and compiles the cell where that can be assured.
    """

    def __init__(
        self, cell: nn.Module, batch_first: bool = False, reverse: bool = False, backend: str = "auto"
    ) -> None:
        super().__init__()
        if not isinstance(cell, nn.Module) or isinstance(cell, nn.RNNBase):
            got = f"the class {cell.__name__}" if isinstance(cell, type) else type(cell).__name__
            raise TypeError(f"cell must be a module whose forward(x, state) takes one step; got {got}")
        if backend not in _compiler.BACKENDS:
            raise ValueError(f"backend must be one of {', '.join(map(repr, _compiler.BACKENDS))}; got {backend!r}")
        self.cell, self.batch_first, self.reverse, self.requested_backend = cell, batch_first, reverse, backend

    def forward(self, xs: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        return self._run_any_path(xs, state, lengths)

    def backend(self, xs: Any, state: Any = None, lengths: Any = None) -> str:
        """What this call would run: "cuda (KIND)", "stepped (REASON)" or "pytorch (REASON)"."""
        return self._describe(xs, state, lengths, in_full=False)

    def explain(self, xs: Any, state: Any = None, lengths: Any = None) -> str:
        """What this call would run once, before, in and after the loop, or what keeps it in the plain loop."""
        return self._describe(xs, state, lengths, in_full=True)

    def extra_repr(self) -> str:
        return f"batch_first={self.batch_first}, reverse={self.reverse}, backend={self.requested_backend!r}"

    def _run_any_path(self, xs: Any, state: Any, lengths: Any) -> tuple[Any, Any]:
        """`describe` watches this, since a subclass may give `forward` other arguments."""
        steps, layout = read(xs, state, lengths, self.batch_first, self.reverse)
        state = _initial_state(self.cell, steps.first()[0]) if state is None else state
        ys, state = _compiler.run(self.cell, steps, state, self.requested_backend)
        return layout.restore(ys), state

    def _describe(self, xs: Any, state: Any, lengths: Any, in_full: bool) -> str:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            steps, _ = read(xs, state, lengths, self.batch_first, self.reverse)
            state = _initial_state(self.cell, steps.first()[0]) if state is None else state
            return _compiler.describe(self.cell, steps, state, self.requested_backend, in_full)


def _initial_state(cell: Any, x: Any) -> Any:
    if hasattr(cell, "initial_state"):
        return cell.initial_state(x)
    if isinstance(cell, nn.RNNCellBase) and isinstance(x, Tensor):
        zeros = x.new_zeros(*x.shape[:-1], cell.hidden_size)
        return (zeros, zeros) if isinstance(cell, nn.LSTMCell) else zeros
    raise TypeError(f"no state was given, and {type(cell).__name__} has no method initial_state(x) to make one")
