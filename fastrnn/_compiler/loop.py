"""The plain loop, which defines what every back end returns. Dynamo traces all of this file."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .trees import holds_only_tensors, map_tensors, outline, refill, tensors


class Steps(NamedTuple):
    """What a cell is run over, with time on axis 0."""

    xs: Any
    valid: Tensor | None  # [T,B]: false past a sequence's end
    reverse: bool

    def length(self) -> int:
        return tensors(self.xs)[0].shape[0]

    def first(self) -> tuple[Any, Tensor | None]:
        """x and valid of the step that runs first."""
        t = -1 if self.reverse else 0
        return map_tensors(lambda x: x[t], self.xs), None if self.valid is None else self.valid[t]

    def rest(self) -> "Steps":
        times = slice(None, -1) if self.reverse else slice(1, None)
        xs = map_tensors(lambda x: x[times], self.xs)
        return Steps(xs, None if self.valid is None else self.valid[times], self.reverse)


def loop(cell: nn.Module, steps: Steps, state: Any) -> tuple[Any, Any]:
    columns = [x.unbind() for x in tensors(steps.xs)]
    times = range(steps.length())
    ys = []
    for t in times[::-1] if steps.reverse else times:
        x = refill(steps.xs, [column[t] for column in columns])
        y, state = step(cell, x, None if steps.valid is None else steps.valid[t], state)
        ys.append(y)
    return join(ys[::-1] if steps.reverse else ys, torch.stack), state


def step(cell: nn.Module, x: Any, valid: Tensor | None, state: Any) -> tuple[Any, Any]:
    # A cell may update a list or dict of its state, and the old one is needed for the sequences that have ended.
    result = cell(x, state if valid is None else map_tensors(lambda leaf: leaf, state))
    if isinstance(cell, nn.RNNCellBase) and _fits(result, state):
        result = result if isinstance(result, Tensor) else result[0], result
    name = type(cell).__name__
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        raise TypeError(f"{name}.forward must return the pair (y, state); it returned {outline(result)}")
    y, new = result
    if not _fits(new, state):
        raise TypeError(
            f"{name}.forward must return (y, state), with the state's structure kept; "
            f"it was given the state {outline(state)} and returned the state {outline(new)}"
        )
    if not holds_only_tensors(y):
        raise TypeError(f"y must hold only tensors, which are stacked over time; {name}.forward returned {outline(y)}")
    if valid is None:
        return y, new
    return map_tensors(lambda leaf: choose(valid, leaf, leaf.new_zeros(()), "y"), y), _hold(valid, new, state)


def join(ys: list[Any], how: Any) -> Any:
    """Stacks or concatenates the matching tensors of several trees."""
    for y in ys[1:]:
        if outline(y) != outline(ys[0]):
            raise TypeError(f"y must keep its structure from step to step; it was {outline(ys[0])}, then {outline(y)}")
    return refill(ys[0], [how(column) for column in zip(*[tensors(y) for y in ys], strict=True)])


def choose(valid: Tensor, x: Tensor, otherwise: Tensor, name: str) -> Tensor:
    """`valid` covers x's leading axes."""
    if x.shape[: valid.ndim] != valid.shape:
        raise ValueError(
            f"with lengths, each tensor of {name} must have the batch, of {valid.shape[-1]}, on axis {valid.ndim - 1}; "
            f"one has shape {list(x.shape)}"
        )
    return torch.where(valid.reshape(*valid.shape, *[1] * (x.ndim - valid.ndim)), x, otherwise)


def _fits(new: Any, old: Any) -> bool:
    """A part that was None may become anything, and a list may grow."""
    if old is None or (isinstance(old, list) and isinstance(new, list) and len(old) < len(new)):
        return True
    if isinstance(old, dict):
        return isinstance(new, dict) and len(new) == len(old) and all(k in new and _fits(new[k], old[k]) for k in old)
    if isinstance(old, (tuple, list)):
        return (
            isinstance(new, (tuple, list))
            and len(new) == len(old)
            and all(_fits(a, b) for a, b in zip(new, old, strict=True))
        )
    return not isinstance(old, Tensor) or isinstance(new, Tensor)


def _hold(valid: Tensor, new: Any, old: Any) -> Any:
    """The new state, but the old one for the sequences that have ended."""
    if new is None and old is None:
        return None
    if isinstance(new, dict) and isinstance(old, dict):
        return refill(new, tensors([_hold(valid, new[key], old[key]) for key in new]))
    if isinstance(new, (tuple, list)) and isinstance(old, (tuple, list)) and len(new) == len(old):
        return refill(new, tensors([_hold(valid, a, b) for a, b in zip(new, old, strict=True)]))
    if not isinstance(new, Tensor) or not isinstance(old, Tensor):
        raise TypeError(
            "with lengths, the state must hold only tensors, in one structure from the first step on; "
            f"a part of it went from {outline(old)} to {outline(new)}"
        )
    return new if new is old else choose(valid, new, old.to(new.dtype), "the state")
