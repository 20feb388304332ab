"""Puts a program's scans under autograd."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..ops._runtime import private
from . import internals
from .launch import launch
from .passes import graphs
from .program import Backward, Program


def run(
    program: Program, sizes: Sequence[int], own: Sequence[Tensor], xs: Sequence[Tensor], state: Sequence[Tensor]
) -> list[Tensor]:
    """Returns the tensors of ys, and then those of the last state."""
    step = program.step
    tensors = step.gather(own, xs, state)
    flags, length = tuple([x.requires_grad for x in tensors]), xs[0].shape[0]
    # A compiled caller's graph serves any length.
    differentiable = program.requiring(flags, length) if isinstance(length, int) else program.differentiable(flags)[0]
    results: Sequence[Tensor]
    if any(differentiable):
        results = RecurrentFunction.apply(program, sizes, differentiable, *tensors)
    else:
        with torch.no_grad():
            ys, carries, _ = launch(program.forward(False), sizes, *step.parts(tensors))
        results = [*ys, *carries]
    return step.scatter(results, state)


class RecurrentFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, sizes: Sequence[int], differentiable: list[bool], *tensors: Tensor) -> Any:
        step = program.step
        ys, carries, _ = launch(program.forward(True), sizes, *step.parts(tensors))
        results = *ys[: step.y_count], *carries
        ctx.program, ctx.sizes, ctx.described = program, sizes, _describe(tensors)
        ctx.save_for_backward(*tensors, *ys[step.y_count :])
        ctx.owns_saved = not private.has_saved_tensors_hooks()
        ctx.set_materialize_grads(False)
        if not all(differentiable):
            ctx.mark_non_differentiable(*(x for x, flag in zip(results, differentiable, strict=True) if not flag))
        return results

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        program, flags, saved = ctx.program, tuple(ctx.needs_input_grad[3:]), ctx.saved_tensors
        tensors, kept = saved[: len(flags)], saved[len(flags) :]
        if _describe(tensors) != ctx.described:
            raise RuntimeError(
                "a tensor that Recurrent saved for backward has changed its shape, dtype or device since forward; "
                "Module.to() and saved-tensor hooks can do that"
            )
        given = {i: grad for i, grad in enumerate(grads) if grad is not None}
        found: dict[int, Tensor | None] = {}
        if given and (torch.is_grad_enabled() or any(map(private.is_transformed, given.values()))):
            found = _differentiate_loop(program, ctx.sizes, tensors, kept, given, flags)
        elif given:
            may_overwrite = ctx.owns_saved and internals.is_last_backward()
            found = _differentiate(program, ctx.sizes, tensors, kept, given, flags, may_overwrite)
        return None, None, None, *[found.get(i) if flag else None for i, flag in enumerate(flags)]


def _describe(tensors: Sequence[Tensor]) -> list[object]:
    return [(x.shape, x.dtype, x.device) for x in tensors]


def _differentiate(
    program: Program,
    sizes: Sequence[int],
    tensors: Sequence[Tensor],
    kept: Sequence[Tensor],
    given: dict[int, Tensor],
    flags: tuple[bool, ...],
    may_overwrite: bool,
) -> dict[int, Any]:
    step, backward = program.step, program.backward(tuple(given), flags)
    constants, xs, carries = step.parts(tensors)
    y_count, first, length = step.y_count, len(constants) + len(xs), xs[0].shape[0]
    if may_overwrite:
        torch.autograd.graph.increment_version(kept)  # Should this backward be interrupted, another then raises.

    def scan(backward: Backward, times: slice | None) -> dict[int, Tensor]:
        sequences = [*xs, *[kept[i] for i in backward.kept], *[given[i] for i in backward.ys]]
        last = [given[y_count + i] if y_count + i in given else torch.zeros_like(carries[i]) for i in backward.carries]
        if times:
            sequences = [x[times] for x in sequences]
        results = launch(backward.scan, sizes, constants, sequences, last, kept if may_overwrite and not times else ())
        count = sequences[0].shape[0]  # A compiled caller's graph serves any length.
        reached = program.reached(tuple(given), count) if isinstance(count, int) else backward.gradients
        return {i: x for i, x in zip(backward.gradients, itertools.chain(*results), strict=True) if i in reached}

    if backward.is_exact:
        return scan(backward, None)

    # The last steps go one by one, each with the gradients that it has, until one scan is right for the rest.
    pieces: list[tuple[slice, dict[int, Tensor]]] = []
    while given and length:
        backward = program.backward(tuple(given), flags)
        count = length if backward.is_exact else 1
        start = xs[0].shape[0] - length if step.reverse else length - count
        times, length = slice(start, start + count), length - count
        found = scan(backward if backward.is_exact else program.backward(tuple(given), flags, True), times)
        pieces.append((times, found))
        given = {i: x for i, x in given.items() if i < y_count} | {
            i - first + y_count: x for i, x in found.items() if i >= first
        }
    total = {i: x for i, x in found.items() if i >= first and not length}
    for times, found in pieces:
        for i in (i for i in found if i < first):
            if i not in total:
                total[i] = tensors[i].new_zeros(tensors[i].shape)
            (total[i] if i < len(constants) else total[i][times]).add_(found[i])
    return total


def _differentiate_loop(
    program: Program,
    sizes: Sequence[int],
    tensors: Sequence[Tensor],
    kept: Sequence[Tensor],
    given: dict[int, Tensor],
    flags: tuple[bool, ...],
) -> dict[int, Any]:
    """For create_graph=True and for vmap: runs forward again, as a loop that autograd records."""
    step, is_recorded = program.step, torch.is_grad_enabled()
    steps = list(zip(*(draw.unbind() for draw in kept[: program.draw_count]), strict=True))
    draws = itertools.chain(*(steps[::-1] if step.reverse else steps))
    with torch.enable_grad(), private.outside_transforms(), _Redrawing(draws) if steps else contextlib.nullcontext():
        tensors = [x.view_as(x) for x in tensors]  # One input may have been computed from another.
        results = step.loop(sizes, tensors)
    pairs = [(results[i], grad) for i, grad in given.items() if results[i].requires_grad]
    wanted = [i for i, flag in enumerate(flags) if flag]
    if not pairs:
        return {}
    outputs, grads = zip(*pairs, strict=True)
    found = torch.autograd.grad(
        outputs, [tensors[i] for i in wanted], grads, create_graph=is_recorded, allow_unused=True
    )
    return dict(zip(wanted, found, strict=True))


class _Redrawing(private.TorchDispatchMode):
    """Random operations return what they drew in forward."""

    def __init__(self, draws: Iterator[Tensor]) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator(*args, **(kwargs or {}))
        draw = next(self._draws).clone()
        if operator is graphs.aten.native_dropout.default:
            x, p, is_training = args
            return x * draw * graphs.dropout_scale(p, is_training), draw
        return args[0].copy_(draw) if private.mutates(operator) else draw
