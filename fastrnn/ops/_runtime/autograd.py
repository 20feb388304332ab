"""One differentiable function from a forward and a backward launcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import private

Launcher = Callable[..., list[Tensor]]
Keep = Callable[[Sequence[Any], Sequence[Tensor]], Sequence[Any]]


def differentiable(
    name: str, arguments: str, *, outputs: int, forward: Launcher, backward: Launcher, allocate: Launcher, keep: Keep
) -> Callable[..., Sequence[Tensor]]:
    """Wraps launchers in an autograd.Function for eager calls and in a custom op for torch.compile.

    The Function costs about half the host time; the custom op is opaque to the compiler.

    `arguments` is the schema of `forward`, tensors first. `forward` returns contiguous results: `outputs`
    differentiable ones, then whatever else backward needs. `allocate` returns the same, unfilled.
    `keep(tensors, results)` lists what is saved: the tensor arguments, or stand-ins of the same shape and dtype, then
    the results that backward reads. Callers may free or edit the rest.
    `backward(grads, kept_results, *arguments)` returns a contiguous gradient for each floating tensor argument
    that is not None. An entry of `grads` is None where that output went unused.
    """
    tensor_count = arguments.count("Tensor")

    def run_forward(*args: Any) -> list[Tensor]:
        return _on_device(args[0], forward, args)

    def run_backward(*args: Any) -> list[Tensor]:
        return _on_device(args[2], backward, args)

    def allocate_grads(grads: list[Tensor | None], results: list[Tensor], *args: Any) -> list[Tensor]:
        return [arg.new_empty(arg.shape) for arg in args if _has_gradient(arg)]

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> Sequence[Any]:
        kept = keep(inputs[:tensor_count], output)
        ctx.save_for_backward(*kept)
        ctx.constants = inputs[tensor_count:]
        ctx.set_materialize_grads(False)
        return kept

    def save_for_op(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        save(ctx, inputs, output)
        ctx.mark_non_differentiable(*output[outputs:])

    def gradients(launch: Launcher, ctx: Any, saved: Sequence[Any], grads: Sequence[Any]) -> tuple[Tensor | None, ...]:
        tensors, constants, wanted = saved[:tensor_count], ctx.constants, ctx.needs_input_grad
        found: list[Tensor | None] = [None] * (tensor_count + len(constants))
        if any([grad is not None for grad in grads]):  # noqa: C419
            places = [place for place, tensor in enumerate(tensors) if tensor is not None and _has_gradient(tensor)]
            results = [x.contiguous() for x in saved[tensor_count:]]  # A saved-tensor hook may change strides.
            computed = launch(list(grads[:outputs]), results, *tensors, *constants)
            for place, gradient in zip(places, computed, strict=True):
                # Anomaly detection would look even at a gradient that nobody wants, which may be unfilled.
                found[place] = gradient if wanted[place] else None
        return tuple(found)

    def eager_forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        results = _on_device(args[0], forward, args)
        ctx.descriptions = _describe(save(ctx, args, results))
        return tuple(results[:outputs])

    def eager_backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        # once_differentiable would let a gradient penalty's own gradient vanish without a word.
        if torch.is_grad_enabled():
            raise RuntimeError(f"fastrnn's {name} has no second derivatives, which create_graph=True asks for")
        saved = ctx.saved_tensors
        if _describe(saved) != ctx.descriptions:
            raise RuntimeError(
                f"a tensor that fastrnn's {name} saved for backward has changed its shape, dtype or device since "
                "forward; Module.to() and saved-tensor hooks can do that"
            )
        return gradients(run_backward, ctx, saved, grads)

    methods = {"forward": staticmethod(eager_forward), "backward": staticmethod(eager_backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    forward_op = _custom_op(name, arguments, run_forward, allocate)
    backward_op = _custom_op(
        f"{name}_backward", f"Tensor?[] grads, Tensor[] results, {arguments}", run_backward, allocate_grads
    )
    forward_op.register_autograd(
        lambda ctx, grads: gradients(backward_op, ctx, ctx.saved_tensors, grads), setup_context=save_for_op
    )

    def call(*args: Any) -> Sequence[Tensor]:
        results: Sequence[Tensor]
        if needs_custom_op():
            results = forward_op(*args)
        else:
            results = function.apply(*args) if _is_watched() else _on_device(args[0], forward, args)
        return results[:outputs]

    return call


def needs_custom_op() -> bool:
    """The compiler, or a dispatch mode such as make_fx's, would see only a launcher's allocations."""
    return torch.compiler.is_compiling() or private.count_dispatch_modes() > 0


def _is_watched() -> bool:
    """Whether anything records calls, and so needs the Function to serve it or to refuse it."""
    return torch.is_grad_enabled() or private.in_forward_ad() or private.in_func_transform() or private.in_jit_trace()


def _on_device(tensor: Tensor, launch: Launcher, args: Sequence[Any]) -> list[Tensor]:
    """Kernels launch on the current device, which need not be the tensor's."""
    if not tensor.is_cuda or tensor.get_device() == private.current_gpu():
        return launch(*args)
    with torch.cuda.device(tensor.device):
        return launch(*args)


def _describe(tensors: Sequence[Tensor | None]) -> list[tuple[torch.Size, torch.dtype, int]]:
    """What the kernels take on trust."""
    return [(tensor.shape, tensor.dtype, tensor.get_device()) for tensor in tensors if tensor is not None]


def _has_gradient(arg: object) -> bool:
    return isinstance(arg, Tensor) and (arg.is_floating_point() or arg.is_complex())


def _custom_op(name: str, arguments: str, launch: Launcher, allocate: Launcher) -> torch.library.CustomOpDef:
    def run(*args: Any) -> list[Tensor]:
        # A custom op's results may not share memory, as slices of one buffer of sums do.
        return [result if private.view_base(result) is None else result.clone() for result in launch(*args)]

    op = torch.library.custom_op(f"fastrnn::{name}", run, mutates_args=(), schema=f"({arguments}) -> Tensor[]")
    op.register_fake(allocate)
    return op
