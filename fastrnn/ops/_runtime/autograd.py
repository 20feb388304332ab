"""One differentiable function from a forward and a backward launcher."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from . import private
from .composite import differentiate, is_backward_watched, why_composite
from .graphs import Replayed
from .memory import apart

Launcher = Callable[..., list[Tensor]]
# As torch.nn's recurrent layers do, ours stay out of the compiler's CUDA graphs. Those would keep a packed batch's
# lengths, and overwrite results that the caller still holds.
UNGRAPHED = [torch.Tag.cudagraph_unsafe]
Keep = Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]]
_Result = TypeVar("_Result")


class Operation(NamedTuple):
    """Its arguments are tensors or None, and then `constants` other values.

    `forward` returns contiguous results: `outputs` differentiable ones, then whatever else backward needs.
    `keep(tensors, results)` lists what is saved: the tensor arguments, or stand-ins of the same shape, then the results
    that backward reads. Callers may free or edit the rest.
    `backward(grads, kept_results, *arguments)` returns a contiguous gradient for each floating tensor argument
    that is not None. An entry of `grads` is None where that output went unused.
    `composite` gives forward's differentiable results by PyTorch's operators, for the tools that composite.py names.
    Their backward runs it on what was saved, so if a stand-in has other values than its argument, `composite_backward`
    must be given. It is as `backward`, in differentiable steps.
    """

    name: str
    constants: int
    outputs: int
    forward: Launcher
    backward: Launcher
    keep: Keep
    composite: Launcher
    composite_backward: Launcher | None = None

    def save(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> Sequence[Any]:
        count = len(inputs) - self.constants
        kept = self.keep(inputs[:count], output)
        ctx.save_for_backward(*kept)
        ctx.count, ctx.constants = count, inputs[count:]
        pairs = enumerate(zip(inputs[:count], kept, strict=False))
        ctx.uncast = {i: x for i, (x, stand_in) in pairs if x is not stand_in and x.dtype != stand_in.dtype}
        ctx.set_materialize_grads(False)
        return kept

    def gradients(self, launch: Launcher, ctx: Any, saved: Sequence[Any], grads: Sequence[Any]) -> tuple[Any, ...]:
        wanted = ctx.needs_input_grad
        found: list[Tensor | None] = [None] * len(wanted)
        if given := [grad for grad in grads if grad is not None]:
            tensors = saved[: ctx.count]
            if is_backward_watched(given):
                if self.composite_backward is None:
                    tensors = [_tied(x, ctx.uncast.get(place)) for place, x in enumerate(tensors)]
                    args = [*tensors, *ctx.constants]
                    return (*differentiate(self.composite, args, wanted[: len(args)], grads), *found[len(args) :])
                launch = self.composite_backward
            results = [x.contiguous() for x in saved[len(tensors) :]]  # A saved-tensor hook may change strides.
            computed = launch(list(grads[: self.outputs]), results, *tensors, *ctx.constants)
            places: Sequence[int] = range(len(tensors))
            if len(computed) < len(tensors):
                places = [place for place in places if tensors[place] is not None and _has_gradient(tensors[place])]
            for place, gradient in zip(places, computed, strict=True):
                # Anomaly detection would look even at a gradient that nobody wants, which may be unfilled.
                found[place] = gradient if wanted[place] else None
        return tuple(found)


def differentiable(
    name: str,
    arguments: str,
    *,
    outputs: int,
    forward: Launcher,
    backward: Launcher,
    allocate: Launcher,
    keep: Keep,
    composite: Launcher,
    composite_backward: Launcher | None = None,
    replays: bool = False,
    tags: Sequence[torch.Tag] = (),
) -> Callable[..., Sequence[Tensor]]:
    """An Operation as `eager` wraps it, and under torch.compile as a custom op, which takes twice the host time.

    `arguments` is the schema of `forward`. `allocate` returns the same results, unfilled.
    """
    constants = arguments.count(",") + 1 - arguments.count("Tensor")
    operation = Operation(name, constants, outputs, forward, backward, keep, composite, composite_backward)

    def allocate_grads(grads: list[Tensor | None], results: list[Tensor], *args: Any) -> list[Tensor]:
        return [arg.new_empty(arg.shape) for arg in args if _has_gradient(arg)]

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        operation.save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[outputs:])

    forward_op = _custom_op(name, arguments, functools.partial(_on_device, 0, forward), allocate, tags)
    backward_op = _custom_op(
        f"{name}_backward",
        f"Tensor?[] grads, Tensor[] results, {arguments}",
        functools.partial(_on_device, 2, backward),
        allocate_grads,
        tags,
    )
    forward_op.register_autograd(
        lambda ctx, grads: operation.gradients(backward_op, ctx, ctx.saved_tensors, grads), setup_context=save
    )
    return eager(operation, replays, forward_op)


def eager(operation: Operation, replays: bool, custom_op: Launcher | None = None) -> Callable[..., Sequence[Tensor]]:
    """Wraps it in an autograd.Function. `replays` is for launchers that are long, and fit for `graphs.Replayed`."""
    name, constants, outputs, forward, backward, _, composite, _ = operation
    replayed = Replayed(forward) if replays else None
    run_backward = functools.partial(_on_device, 2, _replayed_backward(backward, outputs) if replays else backward)

    def launch(*args: Any) -> tuple[Sequence[Any], list[Tensor]]:
        """The arguments, without the wrappers that a finished torch.func transform leaves, and the results."""
        if replayed and (results := replayed.attempt(*args)):
            return args, results
        count = len(args) - constants
        args = *[x if x is None else private.unwrap_if_dead(x) for x in args[:count]], *args[count:]
        return args, forward(*args)

    def eager_forward(ctx: Any, *values: Any) -> tuple[Tensor, ...]:
        args, results = values[:-1], values[-1] or _on_device(0, forward, *values[:-1])
        ctx.descriptions = _describe(operation.save(ctx, args, results))
        return tuple(results[:outputs])

    def eager_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        if _describe(saved) != ctx.descriptions:
            raise RuntimeError(
                f"a tensor that fastrnn's {name} saved for backward has changed its shape, dtype or device since "
                "forward; Module.to() and saved-tensor hooks can do that"
            )
        return operation.gradients(run_backward, ctx, saved, grads)

    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)
    apply_to_plain = private.apply_to_plain(function)

    def call(*args: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor]
        if not private.is_plain_eager():
            if why_composite():
                return composite(*args)
            if custom_op is not None and needs_custom_op():
                return custom_op(*args)[:outputs]
            if torch.compiler.is_compiling() and torch.is_grad_enabled():
                results = function.apply(*args, None)
                return results
        if not torch.is_grad_enabled():
            return _on_device(0, launch, *args)[1][:outputs]
        private.set_grad_enabled(False)
        try:
            plain, results = _on_device(0, launch, *args)  # First, so that the GPU works while autograd does.
        finally:
            private.set_grad_enabled(True)
        results = results[:outputs] if torch.is_inference_mode_enabled() else apply_to_plain(*plain, results)
        return results

    return call


def needs_custom_op() -> bool:
    """The compiler, or a dispatch mode such as make_fx's, would see only a launcher's allocations."""
    return torch.compiler.is_compiling() or private.count_dispatch_modes() > 0


def _replayed_backward(backward: Launcher, outputs: int) -> Launcher:
    def flat(first: Tensor, count: int, *values: Any) -> list[Tensor]:
        return backward(list(values[:outputs]), list(values[outputs:count]), first, *values[count:])

    flat.__qualname__ = backward.__qualname__
    replayed = Replayed(flat)
    return lambda grads, results, first, *rest: replayed(first, outputs + len(results), *grads, *results, *rest)


def _tied(cast: Any, original: Tensor | None) -> Any:
    """The cast's values, with the original's place in autograd's graph."""
    return cast if original is None else cast + (original - original.detach()).to(cast.dtype)


def _on_device(place: int, launch: Callable[..., _Result], *args: Any) -> _Result:
    """Kernels launch on the current device, which need not be that of the argument at `place`."""
    tensor = args[place]
    if not tensor.is_cuda or tensor.get_device() == private.current_gpu():
        return launch(*args)
    with torch.cuda.device(tensor.device):
        return launch(*args)


def _describe(tensors: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype, int]]:
    """What the kernels take on trust."""
    return [(tensor.shape, tensor.dtype, tensor.get_device()) for tensor in tensors if tensor is not None]


def _has_gradient(arg: object) -> bool:
    return isinstance(arg, Tensor) and (arg.is_floating_point() or arg.is_complex())


def _custom_op(
    name: str, arguments: str, launch: Launcher, allocate: Launcher, tags: Sequence[torch.Tag]
) -> torch.library.CustomOpDef:
    def run(*args: Any) -> list[Tensor]:
        # A custom op's results may not share memory, as slices of one buffer of sums do.
        given = (x for arg in args for x in (arg if isinstance(arg, list) else [arg]) if isinstance(x, Tensor))
        return apart(launch(*args), given)

    op = torch.library.custom_op(
        f"fastrnn::{name}", run, mutates_args=(), schema=f"({arguments}) -> Tensor[]", tags=tags
    )
    op.register_fake(allocate)
    return op
