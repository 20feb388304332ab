"""A family for a function that fastrnn does not know, made from the creator of its reference."""

import inspect
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...factory._bundle import Creator, ModelDef, is_floating, tensors_in
from ...factory._case import SIZES, Case
from ...factory._family import Family, Layout, Reference, Tensors
from ...factory._regimes import DOMAIN_REGIMES, SIZE_REGIMES, tiny
from ...ops._runtime.private import disable_dispatch_modes
from .._core.contents import buffers_of, held_tensors, module_of, named_outputs, parameters_of
from .._core.contexts import default_dtype
from .._core.errors import Unverifiable, UserError, defined_at
from .._core.gradients import outside_leaf
from .._core.runner import Instance, RNNRunner

# Matches the entries of a dict by key, and reaches into objects.
BY_PATH = Layout(outputs=lambda out: list(named_outputs(out).values()))
_INPUT_KINDS = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def family_of(creator: Creator, name: str) -> Family:
    """The family whose control, called `name`, has this creator. Its bundle gives the tensors and the reference."""
    parameters = inspect.signature(creator).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return Family(
        name=name,
        control=name,
        draw=lambda case: _named(_instance(creator, case).bundle),
        reference=_reference(creator, lists_all=True),
        sizes=tuple(size for size in SIZES if takes_any or size in parameters),
        regimes=(*DOMAIN_REGIMES, tiny(inferred=True), *SIZE_REGIMES),
        time_axes=partial(_time_axes, creator),
    )


def reference_of(creator: Creator) -> Reference:
    """A creator's forward as a reference or a yardstick. It runs in the dtypes of the tensors that it is given."""
    return _reference(creator, lists_all=False)


def _reference(creator: Creator, lists_all: bool) -> Reference:
    def reference(tensors: Tensors, case: Case) -> Tensors:
        with disable_dispatch_modes():
            instance = _instance(creator, case)
        outputs: Tensors = {}
        results = _InBundle.apply(instance, outputs, *tensors.values())
        if lists_all and (unlisted := outside_leaf(outputs.values(), instance.leaves)) is not None:
            raise UserError(
                f"the creator{defined_at(creator)} leaves a tensor of shape {list(unlisted.shape)} out of params, so "
                "its gradient would be timed but not checked; list it, or detach it"
            )
        return dict(zip(outputs, results, strict=True))

    return reference


class _InBundle(torch.autograd.Function):
    """Puts tensors in the place of a bundle's own, which its closures and modules refer to."""

    @staticmethod
    def forward(ctx: Any, instance: Instance, outputs: Tensors, *tensors: Tensor) -> tuple[Tensor, ...]:
        if [x.shape for x in instance.tensors] != [x.shape for x in tensors]:
            raise UserError(f"the creator{defined_at(instance.runner.creator)} has other tensors than the control's")
        _cast_buffers(instance, tensors)
        for own, given in zip(instance.tensors, tensors, strict=True):
            if own.dtype == given.dtype:
                own.copy_(given)  # cuDNN's weights stay in their one buffer.
            else:
                own.data = given.detach().clone()
        before = generator_state(instance.case)
        with torch.set_grad_enabled(any(ctx.needs_input_grad)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "RNN module weights are not part of")  # This copy is never timed.
            outputs |= named_outputs(instance.forward())
        if not outputs:
            raise UserError(f"the reference{defined_at(instance.bundle.forward)} returned no tensors")
        if not torch.equal(before, generator_state(instance.case)):
            raise Unverifiable("the reference draws random numbers; switch its dropout off")
        ctx.instance, ctx.outputs = instance, list(outputs.values())
        results = [y.detach() for y in ctx.outputs]
        ctx.mark_non_differentiable(
            *(result for result, y in zip(results, ctx.outputs, strict=True) if not y.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        outputs, given = zip(*((y, g) for y, g in zip(ctx.outputs, grads, strict=True) if g is not None), strict=True)
        found = iter(ctx.instance.differentiate.gradients(outputs, given))
        return None, None, *(next(found) if is_floating(x) else None for x in ctx.instance.tensors)


def _cast_buffers(instance: Instance, tensors: Sequence[Tensor]) -> None:
    """A module's buffers follow its parameters and inputs into a declared precision."""
    dtypes = {own.dtype: given.dtype for own, given in zip(instance.tensors, tensors, strict=True)}
    for buffer in buffers_of(module_of(instance.bundle.forward)).values():
        buffer.data = buffer.data.to(dtypes.get(buffer.dtype, buffer.dtype))


def _instance(creator: Creator, case: Case) -> Instance:
    """Drawn under the usual default dtype, whatever the oracle has set."""
    with default_dtype(torch.float32):
        return Instance(RNNRunner("reference", creator), case)


def generator_state(case: Case) -> Tensor:
    return torch.cuda.get_rng_state(case.device) if case.device.type == "cuda" else torch.get_rng_state()


def _named(bundle: ModelDef) -> Tensors:
    """Inputs by forward's argument names, and parameters by their module's."""
    in_module = {id(x): name for name, x in parameters_of(bundle.forward).items()}
    candidates = _named_inputs(bundle.forward, bundle.inputs) | held_tensors(list(bundle.params), "params")
    labels = {id(x): name for name, x in reversed(candidates.items())}
    listed = {id(x): x for x in tensors_in([bundle.inputs, list(bundle.params)])}
    if hidden := [name for name, x in candidates.items() if id(x) not in listed and is_floating(x)]:
        raise UserError(
            f"the input {hidden[0]} of forward{defined_at(bundle.forward)} is inside an object, where its gradient "
            "would go unchecked; list it in params too"
        )
    tensors: Tensors = {}
    for x in listed.values():
        name = in_module.get(id(x), labels[id(x)])
        tensors[f"parameter {name}" if name in tensors else name] = x
    return tensors


def _named_inputs(forward: Any, inputs: Sequence[Any]) -> Tensors:
    try:
        parameters = inspect.signature(forward.forward if isinstance(forward, nn.Module) else forward).parameters
        names = [name for name, parameter in parameters.items() if parameter.kind in _INPUT_KINDS]
    except (TypeError, ValueError):  # A builtin or scripted function may have no signature.
        names = []
    names += [f"inputs[{place}]" for place in range(len(names), len(inputs))]
    return {
        path: x for name, value in zip(names, inputs, strict=False) for path, x in held_tensors(value, name).items()
    }


def _time_axes(creator: Creator, case: Case) -> dict[str, int]:
    """Those that grow with seqLength. There are none if the creator refuses other lengths."""
    shapes = []
    try:
        for length in 2, 3:
            instance = _instance(creator, replace(case, seqLength=length))
            with torch.no_grad():
                shapes.append(_named(instance.bundle) | named_outputs(instance.forward()))
        sizes = {name: list(zip(x.shape, shapes[1][name].shape, strict=True)) for name, x in shapes[0].items()}
    except Exception:
        return {}
    return {name: pairs.index((2, 3)) for name, pairs in sizes.items() if (2, 3) in pairs}
