"""The compiler's graphs: FX graphs of functional ATen operations on one step, whose tensors each have a Spec."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

aten: Any = torch.ops.aten
Size = int | str  # A str is Python source in s0, s1, ..., the sizes that may change from call to call.


class Spec(NamedTuple):
    shape: tuple[Size, ...]
    dtype: torch.dtype
    device: torch.device

    def sized(self, sizes: Sequence[int]) -> list[int]:
        return [size if isinstance(size, int) else evaluate(size, *sizes) for size in self.shape]

    def bytes(self, sizes: Sequence[int]) -> int:
        return math.prod(self.sized(sizes)) * self.dtype.itemsize

    def resized(self, axis: int, size: Size) -> "Spec":
        return self._replace(shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


def evaluate(source: str, *sizes: int) -> Any:
    return eval(_code(source), {"math": math}, {f"s{i}": size for i, size in enumerate(sizes)})


@functools.cache
def _code(source: str) -> CodeType:
    return compile(source, "<size>", "eval")


def spec(node: Node) -> Spec:
    result: Spec = node.meta["spec"]
    return result


def is_tensor(node: object) -> bool:
    return isinstance(node, Node) and "spec" in node.meta


def is_tuple(node: Node) -> bool:
    return hasattr(node.target, "overloadpacket") and not is_tensor(node)


def name(node: object) -> str:
    """The operation, without its overload."""
    if not isinstance(node, Node) or node.op != "call_function":
        return ""
    return str(getattr(node.target, "overloadpacket", node.target).__name__)  # type: ignore[union-attr]


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()) or node.target is dropout_mask


def is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) and is_tensor(node) and not is_random(node)


def is_free(node: Node) -> bool:
    """It launches nothing, so each part that needs it computes it again: a view, or arithmetic on sizes."""
    if node.op != "call_function" or is_tuple(node):
        return False
    return not is_tensor(node) or getattr(node.target, "is_view", False) or name(node) == "empty"


def dropout_mask(like: torch.Tensor, p: float) -> torch.Tensor:
    return torch.native_dropout(like, p, True)[1]


def dropout_scale(p: float, is_training: bool | None) -> float:
    return 1.0 if is_training is False else 0.0 if p == 1 else 1 / (1 - p)


def signature(node: Node, identify: Callable[[Node], object]) -> object:
    """Equal for two nodes that compute the same from the same. Python's own equality would confuse 1, 1.0 and True."""
    return node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda source: f"%{identify(source)}"))


def size_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.find_nodes(op="placeholder") if not is_tensor(node)]


def shape_of(graph: Graph, of: Spec) -> list[Any]:
    """A shape as an argument."""
    return [size if isinstance(size, int) else size_node(graph, size) for size in of.shape]


def size_node(graph: Graph, source: str) -> Node:
    sizes = {f"s{i}": node for i, node in enumerate(size_nodes(graph))}
    return sizes.get(source) or graph.call_function(evaluate, (source, *sizes.values()))


def emit(graph: Graph, result: Spec, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(target, args, kwargs)
    node.meta["spec"] = result
    return node


def ancestors(nodes: Iterable[Node], stop: Collection[Node] = ()) -> list[Node]:
    """With `nodes` themselves, each after its inputs. Those in `stop` are included, but not their inputs."""
    found: dict[Node, None] = {}
    todo = [(node, False) for node in reversed(list(nodes))]
    while todo:
        node, is_ready = todo.pop()
        if is_ready or node in stop:
            found[node] = None
        elif node not in found:
            todo += [(node, True), *((source, False) for source in reversed(node.all_input_nodes))]
    return list(found)


def descendants(nodes: Iterable[Node]) -> set[Node]:
    found, todo = set(), list(nodes)
    while todo:
        if (node := todo.pop()) not in found and node.op != "output":
            found.add(node)
            todo += node.users
    return found


def sources(nodes: Iterable[Node], is_inside: Callable[[Node], bool]) -> list[Node]:
    """The nearest of `nodes` and their ancestors that are not inside."""
    nodes = list(nodes)
    outside = {node for node in ancestors(nodes) if node.op == "placeholder" or not is_inside(node)}
    return [node for node in ancestors(nodes, outside) if node in outside]


def tidy(graph: Graph) -> None:
    """Drops what no output needs, and puts the rest in order."""
    output = graph.output_node()
    needed = set(ancestors([output]))
    for node in ancestors([node for node in graph.nodes if node in needed and node.op == "call_function"]):
        if node.op == "call_function":
            output.prepend(node)
    dead = [node for node in graph.nodes if node not in needed and node.op != "placeholder"]
    for node in reversed(ancestors(dead, needed)):
        if node not in needed and node.op != "placeholder":
            graph.erase_node(node)


def extract(inputs: Sequence[Node], outputs: Any) -> Graph:
    """A new graph from `inputs` to `outputs`, which are nodes in nested lists."""
    graph, copies = Graph(), {}
    for node in inputs:
        copies[node] = graph.placeholder(node.name)
        copies[node].target, copies[node].meta = copies[node].name, dict(node.meta)
    roots: list[Node] = []
    torch.fx.map_arg(outputs, roots.append)
    for node in sorted(set(ancestors(roots, copies)) - set(copies)):
        assert node.op == "call_function", f"{node} is not among the inputs"
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(torch.fx.map_arg(outputs, copies.__getitem__))
    return graph


def listing(graph: Graph) -> list[str]:
    lines = []
    for node in graph.nodes:
        target = f"{node.name}: {spec(node)}" if is_tensor(node) else node.name
        if node.op == "placeholder":
            lines.append(f"given {target}")
        elif node.op == "output":
            lines.append(f"return {node.args[0]}")
        elif node.target is operator.getitem:
            lines.append(f"{target} = {node.args[0]}[{node.args[1]}]")
        else:
            arguments = [*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())]
            lines.append(f"{target} = {node.target.__name__.removesuffix('.default')}({', '.join(arguments)})")
    return lines
