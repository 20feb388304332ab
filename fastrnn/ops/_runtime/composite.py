"""PyTorch's tools cannot see into a kernel, so they get each operation's composite: its form in PyTorch's operators.

A composite changes no tensor in place. Where it is recorded, it depends on no tensor's values, and on no length.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from . import private


def why_composite() -> str | None:
    """The tool that is at work, if one is."""
    if is_recorded():
        return "tracing or export"
    if private.in_func_transform():
        return "inside a torch.func transform"
    return "forward-mode autograd" if private.in_forward_ad() else None


def is_recorded() -> bool:
    """For a program that runs later, on other inputs, and perhaps without fastrnn."""
    return private.is_exporting() or (not torch.compiler.is_dynamo_compiling() and private.in_jit_trace())


def is_fixed(size: int) -> bool:
    """False where a recording leaves it open. To Dynamo, even such a size is an int."""
    if not private.is_exporting():
        return isinstance(size, int)
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not isinstance(size, Tensor) and has_static_value(size)


def is_backward_watched(grads: Sequence[Tensor]) -> bool:
    """By create_graph=True, by vmap or by forward-mode autograd."""
    return torch.is_grad_enabled() or any(map(private.is_transformed, grads))


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def differentiate(
    composite: Callable[..., Sequence[Tensor]], args: Sequence[Any], wanted: Sequence[bool], grads: Sequence[Any]
) -> tuple[Tensor | None, ...]:
    """Runs forward again, so that autograd can find a gradient for each argument that is wanted."""
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad(), private.outside_transforms(), without_autocast(args[0]):
        # One argument may have been computed from another, or be given twice.
        args = [x.view_as(x) if flag else x for x, flag in zip(args, wanted, strict=True)]
        results = composite(*args)
    pairs = [(y, grad) for y, grad in zip(results, grads, strict=False) if grad is not None and y.requires_grad]
    leaves = [x for x, flag in zip(args, wanted, strict=True) if flag]
    if not pairs:
        return (None,) * len(args)
    ys, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ys, leaves, given, create_graph=creates_graph, allow_unused=True))
    return tuple([next(found) if flag else None for flag in wanted])


def pull_back(
    composite: Callable[..., list[Tensor]], grads: Sequence[Tensor | None], args: Sequence[Any]
) -> list[Tensor]:
    """The gradient of each floating tensor, inside a custom op, where autograd is off."""

    def run(leaves: dict[int, Tensor]) -> list[Tensor]:
        return composite(*(leaves.get(index, arg) for index, arg in enumerate(args)))

    floating = {index: x for index, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()}
    results, pull, *_ = torch.func.vjp(run, floating)
    (found,) = pull([torch.zeros_like(y) if grad is None else grad for y, grad in zip(results, grads, strict=True)])
    return [grad.clone(memory_format=torch.contiguous_format) for grad in found.values()]
