"""Finds the private names of torch and Triton in source code."""

import ast
import re

import torch
from torch import nn

PRIVATE = re.compile(r"_(?!_\w+__$)\w+")
PRIVATE_PATH = re.compile(r"(torch|triton)(\.\w+)*\._(?!_)\w+(\.\w+)*")
_OWNERS = torch.Tensor, nn.LSTM(1, 1, device="meta"), torch.ops.aten.add.Tensor
ATTRIBUTES = {name for owner in _OWNERS for name in dir(owner) if PRIVATE.fullmatch(name) and not name.endswith("__")}
# Private all the same: how Triton launches a compiled kernel, and the mark that Dynamo looks for.
ATTRIBUTES |= {"packed_metadata", "_dynamo_marked_constant"}


def private_uses(source):
    """(line, name) for each use."""
    tree = ast.parse(source)
    aliases, own = _aliases(tree), _own_attributes(tree)
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [path for _, path in _imports(node) if PRIVATE_PATH.fullmatch(path)]
        elif isinstance(node, ast.Attribute):
            path = _path(node, aliases)
            names = [path] if PRIVATE_PATH.fullmatch(path) else [node.attr] * (node.attr in ATTRIBUTES)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] * bool(node.value in ATTRIBUTES or PRIVATE_PATH.fullmatch(node.value))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr") and len(node.args) > 1:
            path = f"{_path(node.args[0], aliases)}.{getattr(node.args[1], 'value', '')}"
            names = [path] * bool(PRIVATE_PATH.fullmatch(path))
        elif isinstance(node, ast.ClassDef) and _extends_torch(node, aliases):
            names = [item.name for item in node.body if isinstance(item, ast.FunctionDef) and item.name in ATTRIBUTES]
        else:
            continue
        found |= {(node.lineno, name) for name in names if node not in own}
    return sorted(found)


def _imports(node):
    """The name that each part of the statement binds, and its full path."""
    if isinstance(node, ast.Import):
        return [(item.asname or item.name, item.name) for item in node.names]
    return [] if node.level else [(item.asname or item.name, f"{node.module}.{item.name}") for item in node.names]


def _aliases(tree):
    aliases = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            aliases |= _imports(node)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            if isinstance(target, ast.Name) and (path := _path(node.value, aliases)).startswith(("torch", "triton")):
                aliases[target.id] = path
    return aliases


def _path(node, aliases):
    if isinstance(node, ast.Attribute):
        return f"{_path(node.value, aliases)}.{node.attr}"
    return aliases.get(node.id, node.id) if isinstance(node, ast.Name) else "?"


def _extends_torch(kind, aliases):
    return any(_path(base, aliases).startswith("torch.") for base in kind.bases)


def _own_attributes(tree):
    """Each `self._name` that its class defines, unless that class could be overwriting one of torch's."""
    aliases, own = _aliases(tree), set()
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef) and not _extends_torch(kind, aliases):
            uses = [n for n in ast.walk(kind) if isinstance(n, ast.Attribute) and _path(n.value, {}) == "self"]
            defined = {use.attr for use in uses if isinstance(use.ctx, ast.Store)}
            defined |= {item.name for item in kind.body if isinstance(item, ast.FunctionDef)}
            own |= {use for use in uses if use.attr in defined}
    return own
