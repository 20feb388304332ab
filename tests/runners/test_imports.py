"""Imports run one way: commands, runners, factory, nn, ops."""

import ast
from importlib.util import resolve_name

from ..helpers import ROOT

# From the bottom up. A module of the top level that is not listed is part of the commands.
LAYERS = [
    {"__version__", "_defaults", "_torchscript", "_unsupported", "_values"},
    {"ops"},
    {"nn", "cells", "custom_lstms"},
    {"factory"},
    {"runners"},
]


def layer_of(name):
    part = name.split(".")[1]
    return next((place for place, parts in enumerate(LAYERS) if part in parts), len(LAYERS))


def imports_of(path, module):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            yield from (f"{source}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_a_layer_above_its_own():
    edges = set()
    for folder in "fastrnn", "factory", "runners":
        for path in (ROOT / folder).rglob("*.py"):
            module = "fastrnn." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("fastrnn.")
            edges |= {(module, name) for name in imports_of(path, module) if name.startswith("fastrnn.")}
    assert ("fastrnn.factory.gru", "fastrnn.nn.GRU") in edges
    assert not {(module, name) for module, name in edges if layer_of(name) > layer_of(module)}
