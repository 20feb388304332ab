"""The private names of torch and Triton, kept here and in _compiler/internals.py, where a new release may break them.

Much of this runs at every call of an operation, so an entry is an alias where it can be.
"""

import ctypes
import functools
import importlib
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator as HigherOrderOperator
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
_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])

disable_dispatch_modes = _disable_current_modes
count_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
in_func_transform: Callable[[], bool] = _C._are_functorch_transforms_active
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled
in_jit_trace: Callable[[], bool] = _C._is_tracing

has_python_dispatch: Callable[[Tensor], bool] = attrgetter("_python_dispatch")
is_func_wrapper: Callable[[Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
_is_legacy_batched: Callable[[Tensor], bool] = _C._functorch.is_legacy_batchedtensor
unwrap_if_dead: Callable[[Tensor], Tensor] = _C._functorch.unwrap_if_dead

# A build without CUDA lacks these, or raises in them.
is_capturing: Any = getattr(_C, "_cuda_isCurrentStreamCapturing", None)
empty_on_gpu = _C._dynamo.guards._empty_strided_cuda  # (shape, strides, dtype), in half the time of torch.empty
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
current_raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # of a GPU's index
current_blas_handle: Any = getattr(_C, "_cuda_getCurrentBlasHandle", None)
EXTENSION_PATH: str = _C.__file__

# (backend, operator) to what torch.backends gives as its fp32_precision, in a tenth of the time.
fp32_precision: Callable[[str, str], str] = _C._get_fp32_precision_getter
# What stands in for an ordinary tensor while torch.export or AOTAutograd runs a model.
TRACING_TENSORS = FakeTensor, FunctionalTensor
UNTAGGED_POINTWISE = ("_conj_physical",)  # Operators that lack that tag in torch 2.11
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


def is_plain_eager() -> bool:
    """Whether no compiler, export, trace, dispatch mode or transform is at work. One test, for the usual case."""
    return not (
        torch.compiler.is_compiling()
        or torch.compiler._is_exporting_flag
        or forward_ad._current_level >= 0
        or count_dispatch_modes()
        or in_func_transform()
        or in_jit_trace()
    )


def launch_compiled(
    compiled: Any, programs: int, stream: int, pointers: Sequence[int | None], scalars: Sequence[object]
) -> None:
    """Runs the kernel that a launch by Triton returned, without Triton's launch hooks."""
    no_hooks = None, None, None
    compiled.run(programs, 1, 1, stream, compiled.function, compiled.packed_metadata, *no_hooks, *pointers, *scalars)


def assembler_refuses(capability: int) -> bool:
    """Whether the ptxas that Triton would call does not know this GPU."""
    compiler = importlib.import_module("triton.backends.nvidia.compiler")
    try:
        command = [compiler.get_ptxas(capability).path, f"--gpu-name={compiler.sm_arch_from_capability(capability)}"]
    except (AttributeError, TypeError):  # A Triton that finds it another way gets the benefit of the doubt.
        return False
    return subprocess.run([*command, "--version"], capture_output=True, check=False).returncode != 0


def rnn_weight_names(layer: nn.RNNBase) -> list[str]:
    """In the order in which torch.lstm and torch.gru take the weights."""
    return layer._flat_weights_names


class TraceableRNN(nn.RNNBase):
    """Dynamo refuses any instance of torch.nn's LSTM, GRU and RNN. It traces those that are of this class too."""

    def _real_class(self) -> type:
        _admit_traceable_rnns()
        return type(self)

    # Dynamo takes seconds to import, so we wait for it. Its isinstance tests read this before it comes to refuse.
    __class__ = property(_real_class, vars(object)["__class__"].__set__)


@assume_constant_result
def _admit_traceable_rnns() -> None:
    """Sets allow_rnn for these layers alone. Set for all, it would have Dynamo unroll torch.nn's own."""
    builder: Any = getattr(sys.modules.get("torch._dynamo.variables.builder"), "VariableBuilder", None)
    # A Dynamo that lacks the method must not break `__class__` for eager code.
    if not hasattr(builder, "wrap_module") or hasattr(builder, "_wrap_any_module"):
        return

    def wrap_module(self: Any, module: nn.Module) -> Any:
        if not isinstance(module, TraceableRNN):
            return wrap(self, module)
        with torch._dynamo.config.patch(allow_rnn=True):
            return wrap(self, module)

    wrap = builder._wrap_any_module = builder.wrap_module
    builder.wrap_module = wrap_module


def plain_rnn_weights(layer: nn.RNNBase) -> list[Any] | None:
    """If they are simply its parameters."""
    listed, names = layer._flat_weights, layer._flat_weights_names
    is_plain = len(listed) == len(names) and all(map(is_, listed, map(layer._parameters.get, names)))
    return listed if is_plain and vars(layer).keys().isdisjoint(names) else None


def rnn_weights_in_force(layer: nn.RNNBase, named: list[Any]) -> list[Any]:
    """torch.nn's layer goes by its own list, which some code edits, until it sees that a named weight was replaced."""
    listed, seen = layer._flat_weights, layer._flat_weight_refs
    if all(map(is_, listed, named)) or any(not r or r() is not x for r, x in zip(seen, named, strict=False)):
        return named
    return list(listed)


def parameter_devices(root: nn.Module) -> set[torch.device]:
    """In a fraction of the time that `parameters` takes."""
    modules = [root]
    for module in modules:
        modules += [child for child in module._modules.values() if child is not None and child not in modules]
    return {x.device for module in modules for x in module._parameters.values() if x is not None}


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
def allocating_to(pool: tuple[int, int]) -> Iterator[None]:
    """This thread, on the current GPU. The pool then keeps its memory for good."""
    gpu = current_gpu()
    _C._cuda_beginAllocateCurrentThreadToPool(gpu, pool)
    try:
        yield
    finally:
        _C._cuda_endAllocateToPool(gpu, pool)


@contextmanager
def holding_back_synchronize() -> Iterator[Callable[[], bool]]:
    """Other threads that start to synchronise a device wait until the end. Gives a test that none had started."""
    ended, owner = threading.Event(), threading.get_ident()
    codes = torch.cuda.synchronize.__code__, torch.accelerator.synchronize.__code__
    originals = {name: getattr(_C, name) for name in _SYNCHRONIZERS if hasattr(_C, name)}

    def held(name: str, *args: Any) -> None:
        if threading.get_ident() == owner:
            originals[name](*args)
        else:
            ended.wait()
            getattr(_C, name)(*args)  # Another hold may have begun meanwhile.

    def is_clear() -> bool:
        return not any(frame.f_code in (*codes, held.__code__) for frame in sys._current_frames().values())

    try:
        vars(_C).update({name: functools.partial(held, name) for name in originals})
        yield is_clear
    finally:
        vars(_C).update(originals)
        ended.set()


_SYNCHRONIZERS = "_cuda_synchronize", "_accelerator_synchronizeDevice"


def dispatch_keys(x: Tensor) -> int:
    """They tell its kind of device, and whether it is negated, conjugate, without memory or wrapped."""
    keys: int = _C._dispatch_keys(x).raw_repr()
    return keys


def tensor_guards(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Tests distinct tensors for these ones' types, dispatch, dtypes, devices, requires_grad, shapes and strides.

    The guards would abort the process over a nested tensor, which has no shape.
    """
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    check = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    is_nested = attrgetter("is_nested")
    return lambda others: not any(map(is_nested, others)) and check(*others)


def apply_to_plain(function: Any) -> Any:
    """An autograd.Function's `apply`, for tensors that torch.func has never wrapped."""
    return super(torch.autograd.Function, function).apply


@contextmanager
def dispatching_to(handler: object) -> Iterator[None]:
    """As a TorchDispatchMode, which would import the compiler, and set flags that all threads share."""
    _C._push_on_torch_dispatch_stack(handler)
    try:
        yield
    finally:
        _C._pop_torch_dispatch_stack(None)


def is_left_alone() -> bool:
    """Whether neither Dynamo nor a mode would see what this thread does next."""
    return not (_C._dynamo.eval_frame.get_eval_frame_callback() or has_function_modes() or has_dispatch_modes())


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether it only calls other operators. Autograd takes those apart, so a mode sees them only below that."""
    has = functools.partial(_C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return bool(_C._dispatch_has_kernel(operator.name()) and has("CompositeImplicitAutograd") and not has("CUDA"))


def call_composite(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return operator._op_dk(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def with_out(operator: Any) -> Any:
    """The overload that writes the result straight to a given tensor, and that argument's name; or None."""
    own = [(x.name, x.type) for x in operator._schema.arguments]
    for name in operator.overloadpacket.overloads():
        overload = getattr(operator.overloadpacket, name)
        arguments = overload._schema.arguments
        is_like = arguments and arguments[-1].is_out and [(x.name, x.type) for x in arguments[:-1]] == own
        if is_like and torch.Tag.generated not in overload.tags:
            return overload, arguments[-1].name
    return None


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


def compiler_stance() -> str:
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
    "compiler stance": (compiler_stance, torch.compiler.set_stance),
    "function modes": (_function_modes, _set_function_modes),
    "default device": (_default_device, _set_default_device),
    "dispatch modes": (_dispatch_modes, _set_dispatch_modes),
    "saved tensors hooks": (_saved_tensors_hooks, _swap_saved_tensors_hooks),
    "module hooks": (lambda: [dict(hooks) for hooks in _MODULE_HOOKS], _set_module_hooks),
    "nnpack": (_C._get_nnpack_enabled, _C._set_nnpack_enabled),
    "TorchScript optimization": (_C._get_graph_executor_optimize, _C._set_graph_executor_optimize),
    **{name: (getattr(_C, get), getattr(_C, put)) for name, (get, put) in _SCRIPT_SWITCHES.items() if get},
}


# Each reads one of torch.backends' switches that choose among a GPU's kernels.
KERNEL_SWITCHES: tuple[Callable[[], object], ...] = (
    functools.partial(fp32_precision, "cuda", "matmul"),
    functools.partial(fp32_precision, "cuda", "conv"),
    _C._get_cublas_allow_fp16_reduced_precision_reduction,
    _C._get_cublas_allow_bf16_reduced_precision_reduction,
    _C._get_cublas_allow_fp16_accumulation,
    _C._get_cudnn_enabled,
    _C._get_cudnn_deterministic,
    _C._get_deterministic_algorithms,
)


def has_saved_tensors_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def has_function_modes() -> bool:
    """Other than the default device's."""
    return bool(_C._len_torch_function_stack()) and any(
        not isinstance(mode, _device.DeviceContext) for mode in _function_modes()
    )


def has_dispatch_modes() -> bool:
    """Including those that come before autograd."""
    return bool(count_dispatch_modes() or torch._ops._len_torch_dispatch_stack_pre_dispatch())


def is_transformed(x: Tensor) -> bool:
    """By torch.func, by the vmap of is_grads_batched, or by forward-mode autograd."""
    return in_func_transform() or forward_ad._current_level >= 0 or _is_legacy_batched(x)


def transforms_are_grads() -> bool:
    """Whether each of the torch.func transforms at work is grad or vjp."""
    return all(level.key() == _C._functorch.TransformType.Grad for level in _C._functorch.get_interpreter_stack() or ())


def outside_transforms() -> Any:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()
