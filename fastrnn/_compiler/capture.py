"""Has Dynamo trace one step of a cell, and check at each call that the trace still holds."""

import itertools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from ..ops._runtime import private
from . import function, internals
from .loop import Steps
from .passes.lower import lower
from .passes.step import Step
from .programs import Chosen, Programs
from .refusal import Refusal, gist
from .trace import in_graph, noted
from .trees import Placeholder, leaves, map_tensors, outline, refill, tensors

MOST_TRACES = 32  # Of one cell: for its modes, dtypes and attributes
DYNAMO_OPTIONS = {
    "recompile_limit": MOST_TRACES,
    "suppress_errors": False,
    # Each of these saves microseconds by missing a change: of a hook, of a parameter's dtype, of a function.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "specialize_float": True,
    "specialize_int": True,
    "optimize_ddp": False,
    "automatic_dynamic_shapes": True,
    "record_runtime_overhead": False,
}
_RETRIES = {16**n for n in range(8)}
_UNRESTORED = "HOP: Non-nullified side effect"
_REASONS = {
    "Data-dependent": "the step's control flow depends on a tensor's values",
    "Could not guard on data-dependent": "the step's control flow depends on a tensor's values",
    "HOP: Unsafe side effect": "the step changes an attribute or another Python object",
    _UNRESTORED: "the step changes an attribute or another Python object",
    "ComptimeContext graph break": "the step draws from Python's random module",
}


class Captured(NamedTuple):
    chosen: Chosen | None  # None if the step changes the state's shapes, dtypes or structure
    sizes: list[int]
    own: list[Tensor]
    layout: Any  # (y, state), with a _Found for each tensor

    def run(self, steps: Steps, state: Any) -> tuple[Any, Any]:
        assert self.chosen is not None
        results = function.run(self.chosen.program, self.sizes, self.own, tensors(steps[:2]), tensors(state))
        return refill(self.layout, results)


class _Found(Placeholder):
    """What the compiled function returns in place of each tensor."""

    def __init__(self, cut: Step, programs: Programs | None, operands: tuple[Any, ...]) -> None:
        self.programs, (self.sizes, self.own, _, _) = programs, cut.arguments(operands)


def _backend(module: GraphModule, _: Any) -> Callable[..., Any]:
    (node,) = module.graph.find_nodes(op="call_function", target=internals.call_with_graph)
    body = getattr(module, node.args[1].target)
    kinds = [
        [type(x.meta["example_value"]) for x in xs] for xs in (node.args[2:], body.graph.find_nodes(op="placeholder"))
    ]
    if kinds[0] != kinds[1]:  # PyTorch 2.11 mixes them up around a tensor's hook.
        raise Refusal("torch.compile loses the order of the step's inputs")
    cut = Step(body)
    if not cut.is_settled:
        lower(cut, [])  # Refuses a step with side effects, which `backend` and `explain` must not run
    programs = Programs(cut) if cut.is_settled else None

    def found(*operands: Any) -> list[_Found]:
        return [_Found(cut, programs, operands)] * len(cut.returned)

    node.target, node.args = found, node.args[2:]
    module.recompile()
    return module.forward


def _traced(cell: nn.Module, steps: Steps, state: Any) -> Any:
    return in_graph(cell, steps, state, "auto") if torch.compiler.is_dynamo_compiling() else None


class _Traces:
    """Of one cell. Dynamo files its traces, their limit and the sizes that it saw change under a function's code."""

    _numbers = itertools.count()

    def __init__(self, methods: list[object]) -> None:
        self.methods = methods
        name = f"recurrent_{next(self._numbers)}"
        own = types.FunctionType(_traced.__code__.replace(co_name=name), {**globals()}, name)
        self.compiled = internals.compile_privately(own, _backend, DYNAMO_OPTIONS)
        # Dynamo would try again at every call.
        self.refusals: dict[object, Refusal] = {}
        self._refused = 0

    def refusal(self, situation: object) -> Refusal | None:
        """Its cause may have passed, so it is tried again, ever more rarely."""
        if situation in self.refusals:
            self._refused += 1
            if self._refused in _RETRIES:
                del self.refusals[situation]
        return self.refusals.get(situation)


_traces: weakref.WeakKeyDictionary[nn.Module, _Traces] = weakref.WeakKeyDictionary()


def capture(cell: nn.Module, steps: Steps, state: Any, backend: str) -> Captured:
    """Runs nothing of the cell. Raises Refusal."""
    modules = dict(cell.named_modules(prefix="cell"))
    for name, module in modules.items():
        if private.is_intercepted(module):
            raise Refusal(f"a hook, or a forward set on the instance, comes with each call of {name}")
    # Neither the length nor the values nor the way that they lie in memory should call for another trace.
    xs, state = map_tensors(_one_step, steps[:2]), map_tensors(_blank, state)
    with internals.compiling():
        methods, traces = _methods(modules.values()), _traces.get(cell)
        if traces is None or traces.methods != methods:
            traces = _traces[cell] = _Traces(methods)
        if traces.refusals and (refusal := traces.refusal(_situation(cell, xs, state))):
            raise refusal.with_traceback(None)
        try:
            layout = traces.compiled(cell, Steps(xs[0], xs[1], steps.reverse), state)
            found = next((leaf for leaf in leaves(layout) if isinstance(leaf, _Found)), None)
            if found is None:
                raise Refusal("torch.compile is switched off" if layout is None else "the step returns no tensor")
        except Exception as error:
            refusal = _as_refusal(error)
            if not refusal.cell_raised:
                traces.refusals[_situation(cell, xs, state)] = refusal
            raise refusal from None
    return Captured(
        found.programs.choose(found.sizes, backend) if found.programs else None, found.sizes, found.own, layout
    )


def _methods(modules: Iterable[nn.Module]) -> list[object]:
    """Dynamo would not notice a method that is replaced on its class."""
    kinds = {kind: None for module in modules for kind in type(module).__mro__[:-2]}
    return [value for kind in kinds for value in vars(kind).values() if isinstance(value, _METHOD)]


_METHOD = types.FunctionType, staticmethod, classmethod, property


def _one_step(x: Tensor) -> Tensor:
    return x.new_empty(1, *x.shape[1:]).requires_grad_(x.requires_grad and torch.is_grad_enabled())


def _blank(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _situation(cell: nn.Module, xs: Any, state: Any) -> object:
    """What decides most often whether a cell can be captured."""
    switches = [
        (type(module), *(value for value in vars(module).values() if value is None or isinstance(value, bool | str)))
        for module in cell.modules()
    ]
    inputs = [(x.ndim, x.dtype, x.device) for x in tensors((xs, state))]
    return *switches, *inputs, outline((xs, state)), torch.is_grad_enabled(), private.compiler_stance()


def _as_refusal(error: Exception) -> Refusal:
    """A new one, which keeps no frames alive."""
    cause = getattr(error, "inner_exception", error)
    if isinstance(cause, Refusal):
        return cause.alone()
    if internals.is_recompile_limit(cause):
        return Refusal(f"the cell or its inputs have changed more than {MOST_TRACES} times")
    frames = [(frame.filename, frame.lineno) for frame in getattr(cause, "real_stack", None) or ()]
    kind = gist(cause)
    if kind == _UNRESTORED:  # Dynamo finds this only when the step has ended.
        frames = [(frame.filename, frame.lineno) for frame in noted.assignment]
    if internals.is_raised_by_traced_code(cause):
        return Refusal("the step raises an error while it is traced", frames, cell_raised=True)
    reason = next((text for start, text in _REASONS.items() if kind.startswith(start)), None)
    return Refusal(reason or f"torch.compile cannot trace the step: {kind}", frames)
