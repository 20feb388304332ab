"""Runs a user's cell for a few steps, to refuse a broken one early and to learn how it can be verified."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...factory._bundle import tensors_in
from ...factory._case import Case
from ...factory._cell_layers import Loop, first_state, with_output
from ...ops._runtime.private import tree_leaves, tree_map_only
from .._core.errors import UserError, defined_at, describe
from .cell_bundles import Recipe, outline
from .copying import changing_buffers
from .own_family import generator_state

_STEPS = 3


class Traits(NamedTuple):
    recipe: Recipe
    has_example: bool
    has_dropout: bool = False  # It is random in training, and only there.
    remembers: bool = False  # Its results depend on earlier calls, through something that is no buffer.


def probe(recipe: Recipe, case: Case, source: Path | None) -> Traits:
    """On the CPU if it runs there, since a sweep's first process stays off the GPUs. Raises what the cell raises."""
    case = replace(case, seqLength=_STEPS, dtype=torch.float32)
    try:
        return _probe(recipe, replace(case, device=torch.device("cpu")), source)
    except Exception:
        if case.device.type == "cpu" or not torch.cuda.is_available():
            raise
    return _probe(recipe, case, source)


@torch.no_grad()
def _probe(recipe: Recipe, case: Case, source: Path | None) -> Traits:
    first, second = recipe.cell(case), recipe.cell(case)
    if first is second or set(map(id, first.parameters())) & set(map(id, second.parameters())):
        raise UserError("it must make a new cell, with parameters of its own, each time that it is called")
    has_example = hasattr(first, "example")
    if not has_example and not hasattr(first, "initial_state"):
        recipe = _with_states(recipe, case, source)
    cell, xs, state = recipe.draw(case)
    _step(cell.train(), xs, state)

    loop, buffers = Loop(cell), {name: x.clone() for name, x in cell.named_buffers()}

    def call() -> tuple[list[Tensor], bool]:
        """The results from the same buffers, and whether it drew random numbers."""
        for name, x in cell.named_buffers():
            if name in buffers and x.shape == buffers[name].shape:
                x.copy_(buffers[name])
        before = generator_state(case)
        results = [y.clone() for y in tensors_in(loop(xs, state))]
        return results, not torch.equal(before, generator_state(case))

    (one, draws), (other, _) = call(), call()
    recipe = replace(recipe, changing=tuple(changing_buffers(cell, lambda: loop(xs, state))))
    if not draws:
        # Atomic sums may differ in their last digits.
        remembers = len(one) != len(other) or not all(map(_are_close, one, other))
        return Traits(recipe, has_example, remembers=remembers)
    cell.eval()
    with suppress(Exception):  # It need not have an eval mode.
        return Traits(recipe, has_example, has_dropout=not call()[1])
    return Traits(recipe, has_example)


def _with_states(recipe: Recipe, case: Case, source: Path | None) -> Recipe:
    causes = []
    for count in 1, 2:
        try:
            cell, xs, state = replace(recipe, states=count).draw(case)
            # `h, c = state` takes one tensor apart too, if it has two rows.
            if outline(new := _step(cell, xs, state)) == outline(state):
                return replace(recipe, states=count)
            causes.append(f"it returns the state {outline(new)}")
        except Exception as error:
            causes.append(describe(error, source))
    B, H = case.miniBatch, case.hiddenSize
    raise UserError(
        f"with x of [{B}, {getattr(case, recipe.width)}], it takes neither a state of [{B}, {H}] ({causes[0]}) "
        f"nor a pair of those ({causes[1]}); for other shapes, give it a method example(T, B) that returns (xs, state)"
    )


def _step(cell: nn.Module, xs: Any, state: Any) -> Any:
    """The state after the first step."""
    state = first_state(cell, xs) if state is None else state
    result = cell(tree_map_only(Tensor, lambda x: x[0], xs), state)
    result = with_output(result, state) if isinstance(cell, nn.RNNCellBase) else result
    forward = f"forward{defined_at(cell)}"
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise UserError(f"{forward} must return the pair (y, state); it returned {outline(result)}")
    if not all(isinstance(y, Tensor | None) for y in tree_leaves(result[0])):
        raise UserError(f"{forward} must return a y that holds only tensors; it returned {outline(result[0])}")
    if isinstance(state, tuple | list | dict) and isinstance(result[1], Tensor):
        raise UserError(f"{forward} is given the state {outline(state)}, and returns the state {outline(result[1])}")
    return result[1]


def _are_close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)
