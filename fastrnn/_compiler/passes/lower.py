"""Traces a step and its backward into one graph, and refuses what such a graph would not do as the cell does."""

import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from ...ops._runtime import private
from .. import internals
from ..refusal import Refusal, frames_of, gist
from . import graphs
from .graphs import Spec
from .step import Step

Decompositions = Mapping[Any, Callable[..., Any]]
_WRITES = "updates an input, a parameter or a buffer in place"
# These pass a buffer that only the CPU's kernels fill.
_DECOMPOSED = ["log_sigmoid_forward", "log_sigmoid_backward"]
# Given mixed dtypes, the CPU's kernels for these return others than the trace says.
_NORMS = ["native_batch_norm", "native_batch_norm_backward"]
_NORMS += ["_native_batch_norm_legit", "_native_batch_norm_legit_no_training"]


@dataclass
class Joint:
    """The graph takes sizes, the step's inputs, and then a gradient for each result in `live`.

    It returns four lists: the results, the forward pass's random draws, its checks, and each input's gradient or None.
    """

    graph: Graph
    live: tuple[int, ...]
    reach: list[set[int]]  # For each result, the inputs that its gradient flows to

    def inputs(self) -> list[Node]:
        tensors = [node for node in self.graph.find_nodes(op="placeholder") if graphs.is_tensor(node)]
        return tensors[: len(tensors) - len(self.live)]

    def tangents(self) -> dict[int, Node]:
        return dict(zip(self.live[::-1], self.graph.find_nodes(op="placeholder")[::-1], strict=False))

    def outputs(self) -> Any:
        return self.graph.output_node().args[0]


def lower(step: Step, live: Sequence[int] | None = None, decomposed: Decompositions | None = None) -> Joint:
    """`live` are the results that get a gradient; by default, all that can."""
    step.check()
    if live is None:
        live = [i for i, result in enumerate(step.results) if result.requires_grad and step.has_gradients]
    try:
        return internals.in_new_thread(lambda: _lower(step, tuple(live), decomposed or {}))
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(f"the step's backward could not be traced: {gist(error)}") from error


def _lower(step: Step, live: tuple[int, ...], decomposed: Decompositions) -> Joint:
    reach: list[set[int]] = []
    forward_counts: list[int] = []

    def joint(sizes: list[Any], inputs: list[Tensor], tangents: list[Tensor]) -> Any:
        copies = [x.clone() for x in inputs]  # A leaf would raise before an update in place could be named.
        with step.as_captured():
            results = _Vetting(step.module, copies, step.device).run(*sizes, *copies)
        forward_counts.extend(sum(map(kind, _traced().nodes)) for kind in (graphs.is_random, _is_check))
        reach.extend(_reach(result, inputs) for result in results)
        pairs = [(results[i], tangent) for i, tangent in zip(live, tangents, strict=True) if reach[i]]
        wanted = [x for x in inputs if x.requires_grad]
        found: list[Tensor | None] = [None] * len(wanted)
        if pairs:
            found[:] = torch.autograd.grad([p[0] for p in pairs], wanted, [p[1] for p in pairs], allow_unused=True)
        if _writes_to(_traced().nodes, copies):
            raise Refusal(f"the step's backward {_WRITES}")
        remaining = iter(found)
        return [*results, *(next(remaining) if x.requires_grad else None for x in inputs)]

    with internals.faking(step.inputs[0]), torch.autograd.set_multithreading_enabled(False):
        inputs = [_like(x).requires_grad_(x.requires_grad and step.has_gradients) for x in step.inputs]
        arguments = [*step.sizes, *inputs, *(_like(step.results[i]) for i in live)]
        is_mixed = step.device.type == "cpu" and (step.autocast or any(x.dtype.itemsize == 2 for x in inputs))
        table = {**internals.decompositions(_DECOMPOSED + _NORMS * bool(is_mixed)), **decomposed}
        sizes, count = len(step.sizes), len(step.sizes) + len(inputs)
        module = make_fx(lambda *a: joint(list(a[:sizes]), list(a[sizes:count]), list(a[count:])), table)(*arguments)
        if any(map(_mutates, module.graph.nodes)):
            arguments = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
            module = make_fx(torch.func.functionalize(_Naming(module).run), table)(*arguments)

    graph = module.graph
    for node in graph.nodes:
        if reason := "updates a tensor in place" if _mutates(node) else _obstacle(node, step.device):
            raise Refusal(f"the step's backward {reason}")
    _describe(module, step)
    output = graph.output_node()
    flat: Any = output.args[0]
    results, gradients = flat[: len(step.results)], flat[len(step.results) :]
    draws, checks = (
        [node for node in graph.nodes if kind(node)][:count]
        for kind, count in zip((graphs.is_random, _is_check), forward_counts, strict=True)
    )
    output.args = ([results, draws, checks, gradients],)
    graphs.tidy(graph)
    return Joint(graph, live, reach)


def _like(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device=x.device)


def _traced() -> Graph:
    mode: Any = get_proxy_mode()
    graph: Graph = mode.tracer.graph
    return graph


def _reach(result: Tensor, inputs: list[Tensor]) -> set[int]:
    seen, todo = set(), [result.grad_fn]
    while todo:
        if (function := todo.pop()) is not None and function not in seen:
            seen.add(function)
            todo += [following for following, _ in function.next_functions]
    leaves = {id(getattr(function, "variable", None)) for function in seen}
    return {i for i, x in enumerate(inputs) if id(x) in leaves}


class _Naming(Interpreter):
    """Gives what it traces the cell's own lines and names, which Dynamo put in the graph that this runs."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._items: dict[object, list[Node]] = {}  # The tracer takes a tuple apart as soon as it is made.

    def run_node(self, node: Node) -> Any:
        last = next(iter(reversed(_traced().nodes)))
        result = super().run_node(node)
        made = []
        while (last := last.next).op != "root":
            made.append(last)
        named = [new for new in made if graphs.name(new) != "detach"][-1:] if isinstance(result, Tensor) else []
        if isinstance(result, tuple | list):
            self._items[node] = [new for new in made if new.target is operator.getitem][-len(result) :]
        elif node.target is operator.getitem and node.args[0] in self._items:
            named = [item for item in self._items[node.args[0]] if item.args[1] == node.args[1]]
        for new in named:
            new.meta["name"] = node.meta.get("name", node.name)
        for new in made:
            new.meta["frames"] = node.meta.get("frames") or frames_of(node)
        self.inspect(node, made)
        return result

    def inspect(self, node: Node, made: list[Node]) -> None:
        pass


class _Vetting(_Naming):
    def __init__(self, module: GraphModule, inputs: list[Tensor], device: torch.device) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._inputs, self._device = inputs, device

    def run_node(self, node: Node) -> Any:
        try:
            return super().run_node(node)
        except Refusal:
            raise
        except Exception as error:
            raise Refusal(f"the step could not be traced: {gist(error)}", frames_of(node)) from error

    def inspect(self, node: Node, made: list[Node]) -> None:
        for new in made:
            reason = _WRITES if _writes_to([new], self._inputs) else None
            if reason := reason or _obstacle(new, self._device):
                raise Refusal(f"the step {reason}", frames_of(node))


def _mutates(node: Node) -> bool:
    return hasattr(node.target, "overloadpacket") and private.mutates(node.target)


def _writes_to(nodes: Iterable[Node], inputs: list[Tensor]) -> bool:
    written = {StorageWeakRef(source.meta["val"].untyped_storage()) for node in nodes for source in _written(node)}
    return bool(written) and any(StorageWeakRef(x.untyped_storage()) in written for x in inputs)


def _written(node: Node) -> list[Node]:
    if not hasattr(node.target, "overloadpacket"):
        return []
    given = [(argument, value) for argument, value in internals.bound_arguments(node) if isinstance(value, Node)]
    # Batch norm's schema does not say that it updates its statistics.
    is_training = any(argument.name == "training" and value for argument, value in internals.bound_arguments(node))
    return [
        value
        for argument, value in given
        if (argument.alias_info and argument.alias_info.is_write) or (is_training and argument.name == "running_mean")
    ]


def _is_check(node: Node) -> bool:
    """An operation that returns nothing, and may raise."""
    return hasattr(node.target, "overloadpacket") and not internals.returns(node.target)


def _obstacle(node: Node, device: torch.device) -> str | None:
    if node.op != "call_function":
        return None
    name, values = graphs.name(node), private.tree_leaves(node.meta.get("val"))
    if internals.depends_on_values(node.meta.get("val")) or name in ("_local_scalar_dense", "item"):
        return "needs a tensor's values as a number or a size"
    if getattr(node.target, "namespace", "aten") not in ("aten", "prims", "prim"):
        return f"calls {node.target}, which is not one of PyTorch's own operations"
    if name.startswith("as_strided") or name.endswith(("rnn", "rnn_layer")):
        return f"calls {name}"
    if graphs.is_random(node) and name != "native_dropout" and (len(values) > 1 or len(_written(node)) > 1):
        return f"calls {name}, whose draws cannot be kept"
    for value in values:
        if isinstance(value, Tensor) and (
            value.layout != torch.strided or not (value.is_cpu or value.device == device)
        ):
            return "makes a sparse tensor, or one on another device"
    return None


def _describe(module: GraphModule, step: Step) -> None:
    """Puts Specs in place of the tracer's fake tensors, and makes the graph stand without its module."""
    graph = module.graph
    source: Callable[[Any], graphs.Size] = internals.size_printer(step.sizes)
    names = [node.name for node in step.module.graph.find_nodes(op="placeholder")]
    sizes, (constants, x, carries) = len(step.sizes), step.counts
    names = [f"s{i}" for i in range(sizes)] + [_short(name) for name in names[sizes : sizes + constants]]
    names += [f"x_{i}" for i in range(x)] + [f"state_{i}" for i in range(carries)]
    for node, name in zip(graph.find_nodes(op="placeholder"), names + ["grad"] * len(step.results), strict=False):
        node.meta["name"] = name
    for node in graph.nodes:
        value, name = node.meta.get("val"), node.meta.get("name")
        if node.op == "get_attr":
            value = getattr(module, node.target)
        node.meta = {"frames": node.meta.get("frames", ())} | {
            "value": value if isinstance(value, torch.SymInt) else None
        }
        if isinstance(value, Tensor):
            node.meta["spec"] = Spec(tuple(map(source, value.shape)), value.dtype, value.device)
        if name:
            node.name = name
    for node in list(graph.nodes):
        value = node.meta.pop("value", None)
        with graph.inserting_before(node):
            if node.op == "get_attr":
                values, of = getattr(module, node.target).tolist(), graphs.spec(node)
                literal = graphs.emit(graph, of, torch.tensor, values, dtype=of.dtype, device=of.device)
                node.replace_all_uses_with(literal)
            elif graphs.name(node).startswith("sym_") and any(map(graphs.is_tensor, node.all_input_nodes)):
                node.replace_all_uses_with(graphs.size_node(graph, str(source(value))))


def _short(name: str) -> str:
    """Dynamo names a parameter by its whole path."""
    return re.sub(r"^(l_cell_|getitem)|modules_|parameters_|buffers_", "", name).strip("_") or "constant"
