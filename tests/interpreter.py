"""Loads the kernels for Triton's interpreter, leaving the vectorised paths as the default."""

import importlib
import importlib.util
import os
from unittest import mock

LAUNCHERS = [
    "_scan.launch",
    "_rnn.stepwise.passes",
    "_hgru.launch",
    "_gla.recurrent",
    "_gla.chunk",
    "_delta.recurrent",
    "_delta.chunk",
    "_poly_norm.launch",
    "_relative_shift.launch",
]


def load_kernels():
    if importlib.util.find_spec("triton") is None:
        return False
    # Triton reads the variable when a kernel is defined; fastrnn reads it at every call.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        for launcher in LAUNCHERS:
            importlib.import_module(f"fastrnn.ops.{launcher}")
        importlib.import_module("fastrnn._compiler.stepped.product_kernels")
    import triton
    from triton.runtime import interpreter

    if triton.__version__.startswith("3.6."):
        _allow_run_time_ranges(interpreter)
        _patch_once_a_launch(interpreter)
    return True


def _patch_once_a_launch(interpreter):
    """Triton patches its whole language again at every call of a device function: a third of the tests' time."""
    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_if_new(function):
        if id(function.__globals__) not in patched:
            patched.add(id(function.__globals__))
            return patch_language(function)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh


def _allow_run_time_ranges(interpreter):
    """Triton 3.6 calls int() on one-element arrays, which NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched
