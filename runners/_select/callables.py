"""Turns functions and modules, with their inputs, into the runners of a comparison."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...factory._bundle import Creator, is_floating
from ...factory._case import DTYPES, ROUNDOFF, SIZES, Case
from ...factory._regimes import DOMAIN_REGIMES, tiny
from ...ops._runtime.tf32 import tf32_is_overridden
from .._core.comparison import Comparison
from .._core.contents import buffers_of, held_tensors, module_of, named_outputs, parameters_of, state_of
from .._core.errors import UserError, called_from, defined_at
from .._core.runner import RNNRunner
from .copying import BufferReset, Function, changing_buffers, creator_of
from .own_family import BY_PATH, family_of, reference_of


def comparisons_of(
    functions: Mapping[str, Function],
    inputs: object,
    precision: str | None,
    yardsticks: Iterable[Function],
    time_axis: int | None = None,
    domains: Mapping[Any, str | None] | None = None,
) -> tuple[Comparison, Comparison | None]:
    """The first function is the reference. Raises ValueError or TypeError for what cannot be compared.

    The second comparison is for the buffers that all of them have, if a call changes any.
    """
    inputs = (inputs,) if isinstance(inputs, Tensor | PackedSequence) else inputs
    if not isinstance(inputs, tuple | list):
        raise TypeError(f"inputs is a {type(inputs).__name__}; expected a tuple of arguments{called_from()}")
    if precision not in (None, *DTYPES):
        raise ValueError(f"precision is {precision!r}; expected one of {', '.join(DTYPES)}{called_from()}")
    if not isinstance(time_axis, int | None):
        raise TypeError(f"time_axis is {time_axis!r}; expected the number of an axis{called_from()}")
    if callable(yardsticks) or not isinstance(yardsticks, Iterable):
        raise TypeError(f"yardsticks is a {type(yardsticks).__name__}; expected a list of functions{called_from()}")
    named_yardsticks = {f"yardsticks[{place}]": function for place, function in enumerate(yardsticks)}
    control, reference = next(iter(functions.items()))
    everything, given = {**functions, **named_yardsticks}, held_tensors(inputs, "inputs")
    _check_ordinary(given)
    for name, function in everything.items():
        _check_ordinary({f"{key} of {name}": x for key, x in parameters_of(function).items()})
    for name, function in everything.items():
        _check_comparable(name, function, reference)

    case = _case_of([*given.values(), *parameters_of(reference).values()], precision)
    reset = BufferReset()
    creator_for = partial(creator_of, reference=reference, inputs=inputs, dtype=case.dtype, reset=reset)
    if buffers := buffers_of(module_of(reference)):
        bundle = creator_for(reference)(dtype=case.dtype)
        changing = changing_buffers(module_of(bundle.forward), partial(bundle.forward, *bundle.inputs))
        reset.start = {name: buffers[name] for name in changing if name in buffers}

    def comparison(creator_for: Callable[[Function], Creator], time_axis: int | None) -> Comparison:
        family = replace(
            family_of(creator_for(reference), control),
            name="custom",
            reference=reference_of(creator_for(reference)),  # This one may close over tensors that learn.
            sizes=(),
            regimes=(*DOMAIN_REGIMES, tiny(inferred=True)),  # Only the caller knows which sizes make sense.
            small=lambda case: case,
            time_axes={} if time_axis is None else partial(_time_axes, creator_for(reference), time_axis),
            yardsticks=tuple(reference_of(creator_for(function)) for function in named_yardsticks.values()),
        )
        declare = partial(
            RNNRunner, family=family, layout=BY_PATH, precision=precision, truncates=True, domains=domains
        )
        return Comparison([declare(name, creator_for(function), reset) for name, function in functions.items()], case)

    shared = [name for name in reset.start if all(name in state_of(function) for function in everything.values())]
    return comparison(creator_for, time_axis), comparison(
        partial(creator_for, returns=shared), None
    ) if shared else None


def has_other_values(function: Function, reference: Function) -> bool:
    pairs = ((x, parameters_of(reference)[name]) for name, x in parameters_of(function).items())
    return not all(torch.equal(ours, theirs) for ours, theirs in pairs)


def closed_over(function: Function) -> list[str]:
    """The names of what it learns but does not take as an argument."""
    if not inspect.isfunction(function):
        return []
    try:
        variables = inspect.getclosurevars(function)
    except ValueError:  # One of them has no value yet.
        return []
    return [
        name
        for name, value in {**variables.globals, **variables.nonlocals}.items()
        if isinstance(value, Tensor | nn.Module) and any(x.requires_grad for x in held_tensors(value, "").values())
    ]


def _check_ordinary(tensors: Mapping[str, Tensor]) -> None:
    for name, x in tensors.items():
        if nn.parameter.is_lazy(x):
            raise UserError(f"{name} has no shape yet; call the module once{called_from()}")
        if x.layout != torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
            kind = "nested" if x.is_nested else x.layout
            raise UserError(f"{name} is {kind} on {x.device}; expected a dense tensor on cpu or cuda{called_from()}")
        if x.is_floating_point() and x.itemsize < 2:
            raise UserError(f"{name} is {x.dtype}; pass it in 16 bits or more, and cast it inside{called_from()}")


def _check_comparable(name: str, function: Function, reference: Function) -> None:
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}; expected a function or a module{called_from()}")
    ours, theirs = (
        {key: f"{list(x.shape)} {x.dtype} on {x.device}" for key, x in parameters_of(side).items()}
        for side in (function, reference)
    )
    problems = [f"it lacks {key}" for key in theirs if key not in ours]
    problems += [f"the reference lacks {key}" for key in ours if key not in theirs]
    problems += [f"its {key} is {ours[key]}, not {kind}" for key, kind in theirs.items() if ours.get(key, kind) != kind]
    if problems:
        listed = ", ".join(problems[:4]) + (f", and {len(problems) - 4} more" if len(problems) > 4 else "")
        raise UserError(
            f"the parameters of {name}{defined_at(function)} do not match the reference's: {listed}{called_from()}"
        )


def _case_of(tensors: Sequence[Tensor], precision: str | None) -> Case:
    """In the coarsest dtype among the tensors, and on their GPU if they have one."""
    dtypes = [x.dtype.to_real() for x in tensors if is_floating(x)] or [torch.get_default_dtype()]
    dtype = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    if precision and ROUNDOFF[precision] < torch.finfo(dtype).eps / 2:
        raise ValueError(f"precision is {precision!r}, which is finer than the inputs' {dtype}{called_from()}")
    device = next((x.device for x in tensors if x.is_cuda), torch.device("cpu"))
    sizes: dict[str, Any] = dict.fromkeys(SIZES, 1)
    tf32 = precision == "tf32" and dtype == torch.float32 and not tf32_is_overridden()
    return Case(**sizes, device=device, dtype=dtype, tf32=tf32, seed=17)


def _time_axes(creator: Creator, axis: int, case: Case) -> dict[str, int]:
    """The inputs and outputs that have the first input's length on that axis."""
    family = family_of(creator, "")
    bundle = creator(dtype=case.dtype)
    tensors = family.draw(case)
    inputs = dict(list(tensors.items())[: len(tensors) - len(bundle.params)])
    with torch.no_grad():
        tensors = inputs | named_outputs(bundle.forward(*bundle.inputs))
    lengths = {name: x.shape[axis] for name, x in tensors.items() if -x.ndim <= axis < x.ndim}
    return {
        name: axis % tensors[name].ndim for name, length in lengths.items() if length == next(iter(lengths.values()))
    }
