"""From what makes a user's cell to its seeded tensors, and to a bundle around any layer that runs it."""

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...factory._bundle import Creator, ModelDef, tensors_in
from ...factory._case import Case
from ...factory._cell_layers import Loop
from ...ops._runtime.private import tree_leaves, tree_map_only
from .._core.contents import buffers_of
from .._core.errors import UserError
from .copying import BufferReset

# Unlike Module.to, these leave a complex parameter complex.
_CASTS = {
    torch.float64: nn.Module.double,
    torch.float32: nn.Module.float,
    torch.float16: nn.Module.half,
    torch.bfloat16: nn.Module.bfloat16,
}


@dataclass(frozen=True)
class Recipe:
    make: Callable[..., Any]
    from_case: Mapping[str, str]  # for each of its parameters that the case fills, the Case's field
    options: Mapping[str, Any]
    by_position: tuple[str, ...] = ()  # its positional-only parameters
    states: int = 0  # how many tensors of [B,H] a cell without `example` is given; 0 leaves it to `initial_state`
    changing: tuple[str, ...] = ()  # the buffers that a call updates

    @property
    def width(self) -> str:
        """The size that x has, where the cell gives no example."""
        sizes = self.from_case.values()
        return "hiddenSize" if "hiddenSize" in sizes and "inputSize" not in sizes else "inputSize"

    def cell(self, case: Case) -> nn.Module:
        case.reseed()
        if case.seed is not None:  # A reservoir or a mask is often drawn with these.
            random.seed(case.seed)
            np.random.seed(case.seed % 2**32)
        arguments = {name: getattr(case, field) for name, field in self.from_case.items()} | dict(self.options)
        first = [arguments.pop(name) for name in self.by_position if name in arguments]
        cell = self.make(*first, **arguments)
        if not isinstance(cell, nn.Module) or isinstance(cell, nn.RNNBase):
            raise UserError(f"expected a module whose forward(x, state) takes one step; got {type(cell).__name__}")
        return cell

    def draw(self, case: Case) -> tuple[nn.Module, Any, Any]:
        """The cell, xs and the state. They are drawn in fp32, so that every dtype sees the same values, rounded."""
        cell = self.cell(case)
        inputs = _example(cell, case) if hasattr(cell, "example") else self._plain_inputs(case)

        if any(map(nn.parameter.is_lazy, cell.parameters())):
            with torch.no_grad():
                Loop(cell)(tree_map_only(Tensor, lambda x: x[:1], inputs[0]), inputs[1])

        def placed(x: Tensor) -> Tensor:
            dtype = case.dtype if x.is_floating_point() else x.dtype
            return x.detach().to(case.device, dtype, copy=True, memory_format=torch.contiguous_format)

        xs, state = tree_map_only(Tensor, placed, inputs)
        return _CASTS[case.dtype](cell.to(case.device)), xs, state

    def creator(self, layer_of: Callable[[nn.Module, Case], nn.Module], reset: BufferReset) -> Creator:
        def creator(**keywords: Any) -> ModelDef:
            case = Case.of(**keywords)
            cell, xs, state = self.draw(case)
            layer = _WithBuffers(layer_of(cell, case), self.changing) if self.changing else layer_of(cell, case)
            reset.modules[cell] = {name: x.clone() for name, x in buffers_of(cell).items() if name in self.changing}
            # Nobody waits for the gradient of a frozen parameter, such as a reservoir's.
            params = [x for x in cell.parameters() if x.requires_grad]
            return ModelDef([xs, state], params, layer.train(case.training), _backward_setup, torch.autograd.backward)

        return creator

    def _plain_inputs(self, case: Case) -> tuple[Tensor, Any]:
        xs = torch.randn(case.seqLength, case.miniBatch, getattr(case, self.width))
        states = tuple(torch.randn(case.miniBatch, case.hiddenSize) / 2 for _ in range(self.states))
        return xs, states[0] if self.states == 1 else states or None


class _WithBuffers(nn.Module):
    """Returns the buffers that the call updates too, so that they are verified."""

    def __init__(self, layer: Any, names: tuple[str, ...]) -> None:
        super().__init__()
        self.layer, self._names = layer, names

    def forward(self, xs: Any, state: Any) -> tuple[Any, ...]:
        results = self.layer(xs, state)
        return *results, {name: self.layer.cell.get_buffer(name).detach().clone() for name in self._names}

    def backend(self, xs: Any, state: Any) -> str:
        return str(self.layer.backend(xs, state))


def _example(cell: Any, case: Case) -> tuple[Any, Any]:
    T, B = case.seqLength, case.miniBatch
    example = cell.example(T, B)
    if not isinstance(example, tuple | list) or len(example) != 2:
        raise UserError(f"example(T, B) must return the pair (xs, state); it returned {outline(example)}")
    xs = [x for x in tree_leaves(example[0]) if x is not None]
    has_time = all(isinstance(x, Tensor) and x.shape[:1] == (T,) for x in xs)
    if not has_time or not any(x.shape[:2] == (T, B) for x in xs):
        raise UserError(
            f"example({T}, {B}) must give xs whose tensors have time on axis 0 and the batch on axis 1; "
            f"it gave {outline(example[0])}"
        )
    return example[0], example[1]


def outline(tree: Any) -> str:
    """For a message: the nesting, with each tensor's shape."""
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key}: {outline(tree[key])}" for key in sorted(tree, key=str)) + "}"
    if isinstance(tree, tuple | list):
        return f"({', '.join(map(outline, tree))})"
    return str(list(tree.shape)) if isinstance(tree, Tensor) else "None" if tree is None else type(tree).__name__


def _backward_setup(out: tuple[Any, ...], seed: int | None = None) -> tuple[list[Tensor], list[Tensor]]:
    """From ys, as the built-in families do, or else from the last state."""
    ys, state = ([y for y in tensors_in(part) if y.requires_grad] for part in out[:2])
    return ys or state, [torch.randn_like(y) for y in ys or state]
