"""What a creator returns, and the usual ways to start its backward pass."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

_Item = TypeVar("_Item")


class ModelDef(NamedTuple):
    """Run as `out = forward(*inputs)`, then `backward(*backward_setup(out, seed))`. The last two may be None."""

    inputs: Sequence[Any]
    params: Sequence[Tensor]
    forward: Callable[..., Any]
    backward_setup: Callable[..., Any] | None
    backward: Callable[..., Any] | None


Creator = Callable[..., ModelDef]


def flatten_list(lst: Iterable[Iterable[_Item]]) -> list[_Item]:
    return [item for inner in lst for item in inner]


def tensors_in(nested: object) -> list[Tensor]:
    """The tensors inside nested lists, tuples and dicts, in order."""
    if isinstance(nested, Tensor):
        return [nested]
    if isinstance(nested, dict):
        nested = list(nested.values())
    return flatten_list(map(tensors_in, nested)) if isinstance(nested, list | tuple) else []


def is_floating(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype


def at_least_fp32(dtype: torch.dtype) -> torch.dtype:
    """For the references' states and sums. They borrow nothing from the operations that they judge."""
    return torch.promote_types(dtype, torch.float32)


def widened(x: Tensor) -> Tensor:
    return x.to(wide_dtype(x.dtype))


def simple_backward_setup(output: Tensor, seed: int | None = None) -> tuple[Tensor, Tensor]:
    if seed is not None:
        torch.manual_seed(seed)
    return output, torch.randn_like(output)


def lstm_backward_setup(lstm_outputs: Sequence[Any], seed: int | None = None) -> tuple[Tensor, Tensor]:
    return simple_backward_setup(lstm_outputs[0], seed)


def simple_backward(output: Tensor, grad_output: Tensor, **kwargs: Any) -> None:
    output.backward(grad_output, **kwargs)
