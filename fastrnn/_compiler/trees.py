"""x, y and the state are trees: tensors, or tuples, lists and dicts of them.

These run many times in a call, so they take the plain containers themselves, and leave other kinds to PyTorch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops._runtime import private


def leaves(tree: Any) -> list[Any]:
    if type(tree) in (tuple, list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree] if tree is None or isinstance(tree, Tensor) else private.tree_leaves(tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, branch) for branch in tree])
    return function(tree) if tree is None or isinstance(tree, Tensor) else private.tree_map(function, tree)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def refill(tree: Any, values: list[Any]) -> Any:
    """The tree with `values` in place of its tensors."""
    remaining = iter(values)
    return map_tensors(lambda _: next(remaining), tree)


def holds_only_tensors(tree: Any) -> bool:
    return all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves(tree))


def outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return "{" + ", ".join([f"{key}: {outline(value)}" for key, value in tree.items()]) + "}"
    if isinstance(tree, (tuple, list)):
        return "(" + ", ".join([outline(value) for value in tree]) + ")"
    return "tensor" if isinstance(tree, Tensor) else "None" if tree is None else type(tree).__name__
