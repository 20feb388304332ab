"""Every use of a private name of torch or Triton, so that a new release of either breaks one file at most.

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
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import TracingContext, tracing
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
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
in_jit_trace: Callable[[], bool] = _C._is_tracing

has_python_dispatch: Callable[[Tensor], bool] = attrgetter("_python_dispatch")
is_zero_tensor: Callable[[Tensor], bool] = Tensor._is_zerotensor
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
own_parameters: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")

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


def rnn_weights_in_force(layer: nn.RNNBase, named: list[Any]) -> list[Any]:
    """torch.nn's layer goes by its own list, which some code edits, until it sees that a named weight was replaced."""
    listed, seen = layer._flat_weights, layer._flat_weight_refs
    if all(map(is_, listed, named)) or any(not r or r() is not x for r, x in zip(seen, named, strict=False)):
        return named
    return list(listed)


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


# The rest serves the cell compiler. Dynamo and Inductor take seconds to import, so they are imported on first use.

weight_norm = torch._weight_norm
to_copy = torch.ops.aten._to_copy.default
check_linalg = torch.ops.aten._linalg_check_errors
set_grad_enabled = _C._set_grad_enabled
python_dispatcher = enable_python_dispatcher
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
call_with_graph: Any  # (wrap, body, *args) calls wrap(body)(*args). Dynamo puts body's graph and its inputs there.
while_tracing: Any  # (function): Dynamo calls it on the spot, with a context, and nothing else does.


def load_tracing() -> None:
    global call_with_graph, while_tracing
    from torch._dynamo.comptime import comptime as while_tracing
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper as call_with_graph

    # PyTorch's check of a fake LSTMCell on a GPU reads the biases' device, even where there are none.
    shapes: Any = importlib.import_module("torch._meta_registrations")
    check = shapes.rnn_cell_checkSizes

    def check_without_biases(gates: Tensor, hidden_gates: Tensor, *rest: Any) -> None:
        biases = [gates.new_empty(gates.shape[1:])] * 2 if rest[0] is None else rest[:2]
        check(gates, hidden_gates, *biases, *rest[2:])

    shapes.rnn_cell_checkSizes = check_without_biases


def below_autograd() -> Any:
    """Without autograd and autocast, and with all else, such as vmap, even inside a dispatch mode's handler."""
    return _C._ForceDispatchKeyGuard(_C._dispatch_tls_local_include_set(), _keys_of_autograd())


@functools.cache
def _keys_of_autograd() -> Any:
    def excluded() -> Any:
        with _C._DisableAutocast(), _C._AutoDispatchBelowADInplaceOrView():
            return _C._dispatch_tls_local_exclude_set()

    return in_new_thread(excluded)


def count_python_draws(context: Any) -> int:
    return len(context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.random_calls)


def last_assignment(context: Any) -> list[Any]:
    """The frames of the latest change to a Python object that was there before the trace."""
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    stacks = [stacks[-1] for item, stacks in effects.mutation_user_stacks.items() if item.source]
    return list(stacks[-1]) if stacks else []


def compiling() -> Any:
    """Dynamo's own lock. PyTorch's tracers keep global state."""
    return torch._dynamo.convert_frame.compile_lock


def compile_privately(function: Any, backend: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """torch.compile, with Dynamo's options set only during a call, and the user's own settings left as they were.

    Unless it is being traced, `function` must do nothing, and return None. No back end may be forced on it.
    """
    distribution: Any = torch.distributions.Distribution
    validates = distribution._validate_args
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    if validates and not distribution._validate_args:  # The first torch.compile switches that off for good.
        distribution._validate_args = True
        torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()
    set_options = torch._dynamo.config._make_closure_patcher(**options)  # Far quicker than config.patch
    frames, set_callback = torch._dynamo.eval_frame, _C._dynamo.eval_frame.set_eval_frame

    def run_earlier_trace(args: Sequence[Any]) -> Any:
        """Checks the guards, in a fraction of the time that torch.compile's wrapper and the options take."""
        callback = set_callback(False)  # Dynamo then runs a trace that holds, and makes none.
        try:
            return function(*args)
        finally:
            set_callback(callback)

    def call(*args: Any) -> Any:
        validates, distribution._validate_args = distribution._validate_args, False
        try:
            is_usual = frames._stance.stance == "default" and not torch.fx._symbolic_trace.is_fx_symbolic_tracing()
            if is_usual and (result := run_earlier_trace(args)) is not None:
                return result
            restore = set_options()
            try:
                return compiled(*args)
            finally:
                restore()
        finally:
            distribution._validate_args = validates

    return call


def is_backend_forced() -> bool:
    """By torch.compiler.set_stance."""
    return torch._dynamo.eval_frame._stance.backend is not None


def has_saved_tensors_hooks() -> bool:
    return bool(_C._autograd._top_saved_tensors_default_hooks(True))


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def is_last_backward() -> bool:
    """Whether autograd frees each node's saved tensors once its backward has run."""
    return not _C._autograd._get_current_graph_task_keep_graph()


def is_recompile_limit(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit)


def is_raised_by_traced_code(error: BaseException) -> bool:
    """Rather than by Dynamo, for something that it cannot trace."""
    is_observed = getattr(error, "gb_type", "") == "Observed exception"
    return is_observed or isinstance(error, torch._dynamo.exc.TorchRuntimeError)


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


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
    return in_func_transform() or in_forward_ad() or bool(_C._functorch.is_legacy_batchedtensor(x))


def transforms_are_grads() -> bool:
    """Whether each of the torch.func transforms at work is grad or vjp."""
    return all(level.key() == _C._functorch.TransformType.Grad for level in _C._functorch.get_interpreter_stack() or ())


def outside_transforms() -> Any:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def bound_arguments(node: Any) -> list[tuple[Any, Any]]:
    """Each argument of an ATen node's schema, with its value or its default."""
    return [
        (argument, node.args[i] if i < len(node.args) else node.kwargs.get(argument.name, argument.default_value))
        for i, argument in enumerate(node.target._schema.arguments)
    ]


def decompositions(names: Sequence[str]) -> Any:
    from torch._decomp import get_decompositions

    return get_decompositions([getattr(torch.ops.aten, name) for name in names if hasattr(torch.ops.aten, name)])


def returns(operator: Any) -> bool:
    return bool(operator._schema.returns)


def has_batching_rule(operator: Any) -> bool:
    """Without one, vmap loops, and warns."""
    keys = "FuncTorchBatched", "FuncTorchBatchedDecomposition", "CompositeImplicitAutograd"
    return any(_C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in keys)


def in_new_thread(work: Callable[[], _Result]) -> _Result:
    """Away from the caller's modes, hooks, autocast and traces, all of which are kept for each thread."""
    with compiling(), ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@contextmanager
def faking(like: Any) -> Iterator[FakeTensorMode]:
    """New tensors are fake, and share the sizes, and the guards on them, of this fake tensor or ShapeEnv."""
    mode = FakeTensorMode(shape_env=like.fake_mode.shape_env if isinstance(like, FakeTensor) else like)
    with tracing(TracingContext(mode)), mode, enable_python_dispatcher():
        yield mode


def hint(size: Any) -> int:
    return size if isinstance(size, int) else int(size.node.hint)


def symbols_of(size: Any) -> set[Any]:
    return set() if isinstance(size, int) else set(size.node.expr.free_symbols)


def size_printer(sizes: Sequence[Any]) -> Callable[[Any], int | str]:
    """From a size to its value if that is fixed, and else to Python source in s0, s1, ..., which stand for `sizes`."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    names = {size.node.expr: sympy.Symbol(f"s{i}", integer=True) for i, size in enumerate(sizes) if symbols_of(size)}

    def source(size: Any) -> int | str:
        if not symbols_of(size):
            return size if isinstance(size, int) else int(size.node.expr)
        expression = size.node.expr.xreplace(names)
        if not expression.free_symbols <= set(names.values()):
            raise RuntimeError(f"the size {size} is not one of the inputs'")
        return str(PythonPrinter().doprint(expression))

    return source


def depends_on_values(value: Any) -> bool:
    """Whether a traced result's size, or the result itself if it is a number, is known only when it runs."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return any(free_unbacked_symbols(x) for x in tree_leaves(value) if isinstance(x, Tensor | torch.SymInt))


def compile_with_inductor(
    function: Callable[..., Any],
    numbers: list[int],
    examples: Callable[[list[Any]], list[Tensor]],
    options: dict[str, Any],
) -> tuple[Callable[[list[int]], bool], Any]:
    """Compiles function(*numbers, *examples(numbers)) for any numbers.

    Returns a test of which numbers the code is right for, and the code, which takes its arguments as one list.
    """
    from torch._dynamo.source import ConstantSource
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    gpu = current_gpu() if torch.cuda.is_initialized() else -1

    def compile_now() -> tuple[Callable[[list[int]], bool], Any]:
        shapes = ShapeEnv()
        symbols: list[Any] = []
        for i, number in enumerate(numbers):
            source = ConstantSource(f"n{i}")
            symbol = shapes.create_symbol(number, source, DimDynamic.DYNAMIC)
            symbols.append(shapes.create_symintnode(symbol, hint=number, source=source))
        with torch.cuda.device(gpu), torch.no_grad(), config.patch(options), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "TensorFloat32")  # Advice about a switch that is the user's
            with faking(shapes) as mode:
                arguments = [*symbols, *examples(symbols)]
                module = make_fx(function, select_decomp_table())(*arguments)
            module.graph.eliminate_dead_code()
            output = module.graph.output_node()
            output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))  # type: ignore[arg-type]
            module.recompile()
            with tracing(TracingContext(mode)), V.set_fake_mode(mode), torch._dynamo.utils.get_metrics_context():
                compiled = compile_fx_inner(module, arguments, is_inference=True, cudagraphs=BoxedBool(False))
        for code in PyCodeCache.modules:
            if getattr(code, "key", None) == compiled.cache_key:  # type: ignore[attr-defined]
                vars(code)["empty_strided_cuda"] = _empty_in_sight
        guards = shapes.produce_guards_expression(symbols, ignore_static=False)
        return lambda numbers: guards is None or shapes.evaluate_guards_expression(guards, numbers), compiled

    return in_new_thread(compile_now)


def _empty_in_sight(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Inductor's own way passes the dispatch modes by."""
    if count_dispatch_modes():
        return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")
    x: Tensor = empty_on_gpu(shape, strides, dtype)
    return x
