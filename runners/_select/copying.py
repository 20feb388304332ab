"""A creator for a function or module and its inputs. The caller's objects are only ever copied."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...factory._bundle import Creator, ModelDef, is_floating, tensors_in, widened
from ...factory._family import Tensors
from .._core.contents import buffers_of, held_tensors, module_of, parameters_of, state_of
from .._core.gradients import Backward

Function = Callable[..., Any]


class BufferReset:
    """A runner's context that gives every call the same start, outside the timed region."""

    def __init__(self) -> None:
        self.start: Tensors = {}
        self.modules: WeakKeyDictionary[nn.Module, Tensors] = WeakKeyDictionary()  # each with its own start

    @contextmanager
    def __call__(self) -> Iterator[None]:
        for module, start in self.modules.items():
            for name, buffer in buffers_of(module).items() if start else ():
                if name in start and buffer.shape == start[name].shape:
                    with torch.inference_mode(buffer.is_inference()):  # A call in that mode may have replaced it.
                        buffer.data.copy_(start[name].detach())
        torch.clear_autocast_cache()  # The caller's autocast would keep the weights' casts from call to call.
        yield


def creator_of(
    function: Function,
    *,
    reference: Function,
    inputs: Sequence[Any],
    dtype: torch.dtype,
    reset: BufferReset,
    returns: Sequence[str] = (),
) -> Creator:
    """`returns` names buffers that take the place of the outputs."""
    given_dtype = dtype

    def creator(dtype: torch.dtype, training: bool = True, **_: Any) -> ModelDef:
        def copied(x: Tensor) -> Tensor:
            return _copy(x, dtype if x.dtype == given_dtype else x.dtype)

        forward, own = _copy_of(function)
        for name, value in state_of(reference).items():
            if name in own and own[name].shape == value.shape:
                own[name].detach().copy_(value.detach())
        for x in own.values():
            if x.dtype == given_dtype != dtype:
                x.data = x.data.to(dtype)
        _prepare_for_cudnn(forward, training)
        params = [own[name] for name in parameters_of(reference)]
        copies = {id(x): copied(x) for x in held_tensors(inputs, "").values()}
        arguments = _deep_copy(list(inputs), dict(copies))
        # A bundle lists only what lies in lists, tuples and dicts. The rest goes with its parameters.
        listed = {id(x) for x in tensors_in(arguments)}
        params += [x for x in copies.values() if id(x) not in listed]
        if (module := module_of(forward)) is not None:
            reset.modules[module] = reset.start
        if returns:
            return ModelDef(arguments, params, returning_buffers(forward, module, returns), None, None)
        leaves = [x for x in tensors_in([arguments, params]) if is_floating(x)]
        return ModelDef(arguments, params, forward, _backward_setup, Backward(leaves) if leaves else None)

    return creator


def _copy_of(function: Function) -> tuple[Function, dict[str, Tensor]]:
    module = module_of(function)
    if module is None:
        return function, {}
    if isinstance(function, partial):
        inner, state = _copy_of(function.func)
        return partial(inner, *function.args, **function.keywords), state
    # weight_norm and pruning keep a computed weight, which deepcopy refuses.
    attributes = (x for layer in module.modules() for x in vars(layer).values() if isinstance(x, Tensor))
    twin = _deep_copy(module, {id(x): x.detach().clone() for x in attributes if not x.is_leaf})
    twin.zero_grad()
    return function.__func__.__get__(twin) if inspect.ismethod(function) else twin, state_of(twin)


@torch.no_grad()
def _deep_copy(value: Any, known: dict[int, Any]) -> Any:
    """TorchScript clones its parameters, which under autograd would tie them to the caller's."""
    return copy.deepcopy(value, known)


def _prepare_for_cudnn(function: Function, has_backward: bool) -> None:
    module = module_of(function)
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


def changing_buffers(module: nn.Module | None, call: Callable[[], object]) -> list[str]:
    """A first call may only fill a cache, so it is the second that tells."""
    try:
        with torch.no_grad():
            call()
            before = {name: x.clone() for name, x in buffers_of(module).items()}
            call()
    except Exception:  # The oracle will report it.
        return []
    after = buffers_of(module)
    return [name for name, x in before.items() if x.shape == after[name].shape and not torch.equal(x, after[name])]


def returning_buffers(
    forward: Callable[..., Any], module: nn.Module | None, names: Sequence[str]
) -> Callable[..., Tensors]:
    """The function from the inputs to what one call leaves in these buffers."""

    def after(*inputs: Any) -> Tensors:
        if torch.get_default_dtype() == torch.float64:  # This is the oracle's call.
            for buffer in filter(is_floating, buffers_of(module).values()):
                buffer.data = widened(buffer)
        forward(*inputs)
        return {name: buffers_of(module)[name].detach().clone() for name in names}

    return after
