"""x, y and the state are trees: tensors, or tuples, lists and dicts of them.

These run many times in a call, so they take the plain containers themselves, and leave other kinds to PyTorch.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops._runtime import private


class Placeholder:
    """A leaf that `map_tensors` and `refill` take for a tensor."""


def leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """`is_leaf` is never asked about a plain tuple or list at the top."""
    if type(tree) not in (tuple, list):
        return [tree] if tree is None or isinstance(tree, (Tensor, Placeholder)) else private.tree_leaves(tree, is_leaf)
    found: list[Any] = []
    for branch in tree:
        found += [branch] if isinstance(branch, Tensor) else leaves(branch, is_leaf)
    return found


def tensors(tree: Any) -> list[Tensor]:
    return [tree] if isinstance(tree, Tensor) else [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, (Tensor, Placeholder)):
        return function(tree)
    if type(tree) in (tuple, list):
        return type(tree)([map_tensors(function, branch) for branch in tree])
    if tree is None:
        return None
    return private.tree_map(lambda leaf: function(leaf) if isinstance(leaf, (Tensor, Placeholder)) else leaf, tree)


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
