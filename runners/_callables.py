"""Turns functions and modules, with their inputs, into runners. The caller's objects are only ever copied."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..factory._bundle import Creator, ModelDef, tensors_in
from ..factory._case import DTYPES, SIZES, Case
from ._buffers import Rewinder, buffers_of, changing_buffers, returning_buffers
from ._contents import held_tensors, named_outputs
from ._errors import UserError, called_from, defined_at
from ._own_family import BY_PATH, family_of, reference_of
from ._runner import RNNRunner, is_floating
from ._score import ROUNDOFF
from ._selection import Contest

Function = Callable[..., Any]


def contests_of(
    functions: Mapping[str, Function],
    inputs: object,
    precision: str | None,
    yardsticks: Iterable[Function],
    time_axis: int | None = None,
) -> tuple[Contest, Contest | None]:
    """The first function is the reference. Raises ValueError or TypeError for what cannot be compared.

    The second contest is for the buffers that all of them have, if a call changes any.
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
        _check_ordinary({f"{key} of {name}": x for key, x in _parameters(function).items()})
    for name, function in everything.items():
        _check_comparable(name, function, reference)

    case = _case_of([*given.values(), *_parameters(reference).values()], precision)
    rewinder = Rewinder()
    creator_for = partial(_creator, reference=reference, inputs=inputs, dtype=case.dtype, rewinder=rewinder)
    if buffers := buffers_of(_module_of(reference)):
        bundle = creator_for(reference)(dtype=case.dtype)
        changing = changing_buffers(_module_of(bundle.forward), partial(bundle.forward, *bundle.inputs))
        rewinder.start = {name: buffers[name] for name in changing if name in buffers}

    def contest(creator_for: Callable[[Function], Creator], time_axis: int | None) -> Contest:
        family = replace(
            family_of(creator_for(reference), control),
            name="custom",
            reference=reference_of(creator_for(reference)),  # This one may close over tensors that learn.
            sizes=(),
            regimes=(),  # Only the caller knows which values and sizes make sense.
            small=lambda case: case,
            time_axes={} if time_axis is None else partial(_time_axes, creator_for(reference), time_axis),
            yardsticks=tuple(reference_of(creator_for(function)) for function in named_yardsticks.values()),
        )
        declare = partial(RNNRunner, family=family, layout=BY_PATH, precision=precision, truncates=True)
        return Contest([declare(name, creator_for(function), rewinder) for name, function in functions.items()], case)

    shared = [name for name in rewinder.start if all(name in _state(function) for function in everything.values())]
    return contest(creator_for, time_axis), contest(partial(creator_for, returns=shared), None) if shared else None


def has_other_values(function: Function, reference: Function) -> bool:
    pairs = ((x, _parameters(reference)[name]) for name, x in _parameters(function).items())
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


def _module_of(function: object) -> nn.Module | None:
    if isinstance(function, partial):
        return _module_of(function.func)
    module = function.__self__ if inspect.ismethod(function) else function
    return module if isinstance(module, nn.Module) else None


def _unwrapped(named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    return {name.replace("_orig_mod.", ""): x for name, x in named}  # torch.compile's wrapper


def _parameters(function: object) -> dict[str, Tensor]:
    module = _module_of(function)
    return {} if module is None else _unwrapped(module.named_parameters())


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
        {key: f"{list(x.shape)} {x.dtype} on {x.device}" for key, x in _parameters(side).items()}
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
    return Case(**sizes, device=device, dtype=dtype, tf32=precision == "tf32" and dtype == torch.float32, seed=17)


def _creator(
    function: Function,
    *,
    reference: Function,
    inputs: Sequence[Any],
    dtype: torch.dtype,
    rewinder: Rewinder,
    returns: Sequence[str] = (),
) -> Creator:
    """`returns` names buffers that take the place of the outputs."""
    given_dtype = dtype

    def creator(dtype: torch.dtype, training: bool = True, **_: Any) -> ModelDef:
        def copied(x: Tensor) -> Tensor:
            return _copy(x, dtype if x.dtype == given_dtype else x.dtype)

        forward, own = _copy_of(function)
        for name, value in _state(reference).items():
            if name in own and own[name].shape == value.shape:
                own[name].detach().copy_(value.detach())
        for x in own.values():
            if x.dtype == given_dtype != dtype:
                x.data = x.data.to(dtype)
        _prepare_for_cudnn(forward, training)
        params = [own[name] for name in _parameters(reference)]
        copies = {id(x): copied(x) for x in held_tensors(inputs, "").values()}
        arguments = _deep_copy(list(inputs), dict(copies))
        # A bundle lists only what lies in lists, tuples and dicts. The rest goes with its parameters.
        listed = {id(x) for x in tensors_in(arguments)}
        params += [x for x in copies.values() if id(x) not in listed]
        if (module := _module_of(forward)) is not None:
            rewinder.modules.add(module)
        if returns:
            return ModelDef(arguments, params, returning_buffers(forward, module, returns), None, None)
        leaves = [x for x in tensors_in([arguments, params]) if is_floating(x)]
        # Naming the leaves keeps gradients out of whatever else a function closes over.
        backward = partial(torch.autograd.backward, inputs=leaves)
        return ModelDef(arguments, params, forward, _backward_setup, backward if leaves else None)

    return creator


def _state(function: object) -> dict[str, Tensor]:
    return buffers_of(_module_of(function)) | _parameters(function)


def _copy_of(function: Function) -> tuple[Function, dict[str, Tensor]]:
    module = _module_of(function)
    if module is None:
        return function, {}
    if isinstance(function, partial):
        inner, state = _copy_of(function.func)
        return partial(inner, *function.args, **function.keywords), state
    # weight_norm and pruning keep a computed weight, which deepcopy refuses.
    attributes = (x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor))
    twin = _deep_copy(module, {id(x): x.detach().clone() for x in attributes if not x.is_leaf})
    twin.zero_grad()
    return function.__func__.__get__(twin) if inspect.ismethod(function) else twin, _state(twin)


@torch.no_grad()
def _deep_copy(value: Any, known: dict[int, Any]) -> Any:
    """TorchScript clones its parameters, which under autograd would tie them to the caller's."""
    return copy.deepcopy(value, known)


def _prepare_for_cudnn(function: Function, has_backward: bool) -> None:
    module = _module_of(function)
    for layer in () if module is None else module.modules():
        if isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()  # Or cuDNN would gather the copied weights in every call.
            if has_backward and type(layer) in (nn.RNN, nn.LSTM, nn.GRU) and not layer.training:
                layer.training, layer.dropout = True, 0.0  # The same function; cuDNN has no backward in eval mode.


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With the same strides, unless elements share memory."""
    reach, overlaps = 0, False
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        overlaps |= size > 1 and stride <= reach
        reach += stride * (size - 1)
    if overlaps or x.numel() == 0:
        return x.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return x.new_zeros(reach + 1, dtype=dtype).as_strided(x.shape, x.stride()).copy_(x.detach())


def _backward_setup(out: object, seed: int | None = None) -> tuple[list[Tensor], list[Tensor]]:
    outputs = [y for y in held_tensors(out, "").values() if y.requires_grad]
    return outputs, [torch.randn_like(y) for y in outputs]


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
