"""Three ways to run a cell over a sequence: a plain loop, that loop around torch.compile, and `Recurrent`.

The loop is what `Recurrent` is judged against, so they share no code.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._unsupported import Unsupported
from ..nn import Recurrent
from ..ops._runtime.private import count_dispatch_modes, tree_flatten, tree_map, tree_map_only, tree_unflatten
from ._compilers import compiled, compiling_anyway
from ._lstm_loops import State


class Loop(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, xs: Any, state: Any) -> tuple[Any, Any]:
        return self.around(self.cell, xs, state)

    def around(self, step: Callable[[Any, Any], Any], xs: Any, state: Any) -> tuple[Any, Any]:
        steps, ys = _unbind(xs), []
        state = first_state(self.cell, xs) if state is None else state
        is_torchs = isinstance(self.cell, nn.RNNCellBase)
        for x in steps:
            y, state = with_output(step(x, state), state) if is_torchs else step(x, state)
            ys.append(y)
        return _stack(*ys) if isinstance(ys[0], Tensor) else tree_map(_stack, *ys), state


class CompiledLoop(Loop):
    def __init__(self, cell: nn.Module, device: torch.device) -> None:
        super().__init__(cell)
        self._step = compiled(cell, device)

    def forward(self, xs: Any, state: Any) -> tuple[Any, Any]:
        # Other strides would compile it again, and on a CPU Inductor gets a norm's gradient wrong for a strided state.
        xs, state = tree_map_only(Tensor, Tensor.contiguous, (xs, state))
        try:
            return self.around(self._step, xs, state)
        except RuntimeError as error:
            if not any(kind.__name__ == "TorchDynamoException" for kind in type(error).__mro__):
                raise
            cause = str(error).strip().partition("\n")[0]
            raise Unsupported(f"torch.compile cannot compile the whole step: {cause}") from error


class RecurrentOnTrial(Recurrent):
    """Keeps the verifier's own switches from sending it to the plain loop, which would pass in its place."""

    def forward(self, xs: Any, state: Any = None, lengths: Any = None) -> tuple[Any, Any]:
        if count_dispatch_modes():
            raise Unsupported("under a dispatch mode it would run the plain loop")
        with compiling_anyway():
            return super().forward(xs, state, lengths)


class LstmStack(nn.Module):
    """nn.LSTM's call, from a cell for each layer and direction."""

    def __init__(self, cells: Sequence[nn.Module], directions: int = 1) -> None:
        super().__init__()
        self.directions = directions
        self.layers = nn.ModuleList(
            RecurrentOnTrial(cell, reverse=place % directions == 1) for place, cell in enumerate(cells)
        )

    def forward(self, x: Tensor, state: State) -> tuple[Tensor, State]:
        return self._through(x, state, lambda layer, *inputs: layer(*inputs))

    def backend(self, x: Tensor, state: State) -> str:
        labels = []

        def noting(layer: Recurrent, *inputs: Any) -> Any:
            labels.append(layer.backend(*inputs))
            return layer(*inputs)

        self._through(x, state, noting)
        return " + ".join(dict.fromkeys(labels))

    def _through(self, x: Tensor, state: State, call: Callable[..., Any]) -> tuple[Tensor, State]:
        ys, finals = [], []
        for layer, h, c in zip(self.layers, *state, strict=True):
            y, final = call(layer, x, (h, c))
            ys.append(y)
            finals.append(final)
            if len(ys) == self.directions:
                x, ys = y if self.directions == 1 else torch.cat(ys, -1), []
        hs, cs = zip(*finals, strict=True)
        return x, (torch.stack(hs), torch.stack(cs))


def with_output(result: Any, state: Any) -> Any:
    """torch.nn's cells return only their new state, and then y is h. A subclass may return (y, state) itself."""
    if isinstance(result, Tensor):
        return result, result
    return (result[0], result) if isinstance(result[1], Tensor) and not isinstance(state, Tensor) else result


def first_state(cell: Any, xs: Any) -> Any:
    x = tree_map_only(Tensor, lambda leaf: leaf[0], xs)
    if hasattr(cell, "initial_state"):
        return cell.initial_state(x)
    if not isinstance(cell, nn.RNNCellBase):
        raise TypeError(f"the state is None, and {type(cell).__name__} has no method initial_state(x)")
    h = x.new_zeros(len(x), cell.hidden_size)
    return (h, h) if isinstance(cell, nn.LSTMCell) else h


def _unbind(xs: Any) -> Sequence[Any]:
    if isinstance(xs, Tensor):  # The loop is a peer, and must not pay for nesting that it does not have.
        return xs.unbind()
    leaves, nesting = tree_flatten(xs)
    length = next(len(x) for x in leaves if x is not None)
    columns = ([None] * length if x is None else x.unbind() for x in leaves)
    return [tree_unflatten(step, nesting) for step in zip(*columns, strict=True)]


def _stack(*steps: Any) -> Tensor | None:
    return None if steps[0] is None else torch.stack(steps)
