"""Every use of a private name of torch or Triton, so that a new release of either breaks one file at most.

Much of this runs at every call of an operation, so an entry is an alias where it can be.
"""

import ctypes
import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.nn.modules import module as _module
from torch.utils import _device, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_C: Any = torch._C
_Function = TypeVar("_Function", bound=Callable[..., Any])

disable_dispatch_modes = _disable_current_modes
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
in_jit_trace: Callable[[], bool] = _C._is_tracing

has_python_dispatch: Callable[[Tensor], bool] = attrgetter("_python_dispatch")
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")

# A build without CUDA lacks these three.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # of a GPU's index
current_blas_handle: Any = getattr(_C, "_cuda_getCurrentBlasHandle", None)
EXTENSION_PATH: str = _C.__file__

# (backend, operator) to what torch.backends gives as its fp32_precision, in a tenth of the time.
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
# What stands in for an ordinary tensor while torch.export or AOTAutograd runs a model.
TRACING_TENSORS = FakeTensor, FunctionalTensor
# Where PyTorch defines what `call_methods` gives. The last is there during a trace, and only notes which module runs.
CALL_DEFINITIONS = (
    "torch.nn.modules.module.Module._wrapped_call_impl",
    "torch.nn.modules.module.Module._call_impl",
    "torch.fx._symbolic_trace.Tracer.trace.<locals>.module_call_wrapper",
)
assert_on_device = torch._assert_async  # (condition, message), without waiting for the GPU
linear = _C._nn.linear  # F.linear, unless somebody has replaced that


def assume_constant_result(function: _Function) -> _Function:
    """As torch.compiler's, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Older compilers take torch.compiler.is_exporting() to be true whenever they run."""
    return torch.compiler._is_exporting_flag


def launch_compiled(
    compiled: Any, programs: int, stream: int, pointers: Sequence[int | None], scalars: Sequence[object]
) -> None:
    """Runs the kernel that a launch by Triton returned, without Triton's launch hooks."""
    no_hooks = None, None, None
    compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, *no_hooks, *pointers, *scalars)


def rnn_weight_names(layer: nn.RNNBase) -> list[str]:
    """In the order in which torch.lstm and torch.gru take the weights."""
    return layer._flat_weights_names


def call_methods(kind: type[nn.Module]) -> tuple[object, object]:
    """What runs between a call of such a module and its `forward`."""
    return kind.__call__, kind._call_impl


def is_intercepted(module: nn.Module) -> bool:
    """Whether a hook, Module.compile or a method set on the instance comes between a call and the class's `forward`."""
    _ = module.forward  # Makes the compiler guard against a later assignment, as the look in __dict__ does not.
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
        or module._compiled_call_impl is not None
        or "forward" in module.__dict__
        or "_call_impl" in module.__dict__
    )


def import_compiler() -> None:
    importlib.import_module("torch._dynamo")


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def mutates(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def end_allocating_to(pool: Any) -> None:
    """After a graph capture that failed. Raises RuntimeError if the allocator has already stopped."""
    _C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


@contextmanager
def filling_new_cpu_memory() -> Iterator[None]:
    """With bits that are NaN in fp32, through the allocator's own flag."""
    flag = _junk_flag()
    before, flag.value = flag.value, True
    try:
        yield
    finally:
        flag.value = before


@functools.cache
def _junk_flag() -> ctypes.c_bool:
    try:
        return ctypes.c_bool.in_dll(ctypes.CDLL(EXTENSION_PATH), "FLAGS_caffe2_cpu_allocator_do_junk_fill")
    except ValueError:
        warnings.warn("this build of PyTorch cannot fill new CPU memory, so unwritten results may pass", stacklevel=1)
        return ctypes.c_bool()


def set_script_switch(name: str, value: object) -> object:
    """Sets one of TorchScript's switches, and returns its old value."""
    getter, setter = _SCRIPT_SWITCHES[name]
    put: Callable[[object], object] = getattr(_C, setter)
    if getter is None:
        return put(value)
    before = getattr(_C, getter)()
    put(value)
    return before


# Without a getter, the setter returns the old value.
_SCRIPT_SWITCHES = {
    "te_fuser": ("_jit_texpr_fuser_enabled", "_jit_set_texpr_fuser_enabled"),
    "fuse_on_gpu": ("_jit_can_fuse_on_gpu", "_jit_override_can_fuse_on_gpu"),
    "profiling_executor": (None, "_jit_set_profiling_executor"),
    "profiling_mode": (None, "_jit_set_profiling_mode"),
    **{
        name: (f"_jit_get_te_cuda_pointwise_{name}", f"_jit_set_te_cuda_pointwise_{name}")
        for name in ("loop_levels", "block_count", "block_size")
    },
}


def _compiler_stance() -> str:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return str(frames._stance.stance) if frames else "default"


def _function_modes() -> list[Any]:
    return [_C._get_function_stack_at(place) for place in range(_C._len_torch_function_stack())]


def _set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def _default_device() -> tuple[Any, Any]:
    """What PyTorch remembers of it. It acts through one of the function modes, even if it is the CPU."""
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), _device.CURRENT_DEVICE


def _set_default_device(state: tuple[Any, Any]) -> None:
    torch._GLOBAL_DEVICE_CONTEXT.device_context, _device.CURRENT_DEVICE = state


# Entering a dispatch mode sets these, and torch.compile reads them.
_DISPATCH_FLAGS = [name for name, x in vars(_python_dispatch).items() if name.startswith("_is_in_") and type(x) is bool]


def _dispatch_modes() -> tuple[list[Any], dict[str, bool]]:
    modes = [_C._get_dispatch_stack_at(place) for place in range(count_dispatch_modes())]
    return modes, {name: getattr(_python_dispatch, name) for name in _DISPATCH_FLAGS}


def _set_dispatch_modes(state: tuple[list[Any], dict[str, bool]]) -> None:
    modes, flags = state
    for _ in range(count_dispatch_modes()):
        _C._pop_torch_dispatch_stack(None)
    for mode in modes:
        _C._push_on_torch_dispatch_stack(mode)
    vars(_python_dispatch).update(flags)
    if tell_guards := getattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals", None):
        tell_guards(flags["_is_in_any_mode_without_ignore_compile_internals"])


def _saved_tensors_hooks() -> list[Any]:
    """Only the innermost pair can be read, so all are taken off and put on again."""
    pairs = _swap_saved_tensors_hooks([])
    _swap_saved_tensors_hooks(pairs)
    return pairs


def _swap_saved_tensors_hooks(pairs: Sequence[Any]) -> list[Any]:
    before: list[Any] = []
    while pair := _C._autograd._top_saved_tensors_default_hooks(True):
        before.insert(0, pair)
        _C._autograd._pop_saved_tensors_default_hooks()
    for pair in pairs:
        _C._autograd._push_saved_tensors_default_hooks(*pair)
    return before


_MODULE_HOOKS = [x for name, x in vars(_module).items() if name.startswith("_global_") and isinstance(x, dict)]


def _set_module_hooks(copies: Sequence[Any]) -> None:
    for hooks, copy in zip(_MODULE_HOOKS, copies, strict=True):
        hooks.clear()
        hooks.update(copy)


# Global switches that have no public getter: how to read each, and how to set it.
PRIVATE_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "compiler stance": (_compiler_stance, torch.compiler.set_stance),
    "function modes": (_function_modes, _set_function_modes),
    "default device": (_default_device, _set_default_device),
    "dispatch modes": (_dispatch_modes, _set_dispatch_modes),
    "saved tensors hooks": (_saved_tensors_hooks, _swap_saved_tensors_hooks),
    "module hooks": (lambda: [dict(hooks) for hooks in _MODULE_HOOKS], _set_module_hooks),
    "nnpack": (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    "TorchScript optimization": (_C._get_graph_executor_optimize, _C._set_graph_executor_optimize),
    **{name: (getattr(_C, get), getattr(_C, put)) for name, (get, put) in _SCRIPT_SWITCHES.items() if get},
}
