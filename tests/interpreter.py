"""Loads the kernels for Triton's interpreter, leaving the vectorised paths as the default."""

import importlib
import importlib.util
import os
from unittest import mock

LAUNCHERS = [
    "_scan.launch",
    "_hgru.launch",
    "_gla.recurrent",
    "_gla.chunk",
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
    _allow_run_time_ranges()
    return True


def _allow_run_time_ranges():
    """Triton 3.6 calls int() on one-element arrays, which NumPy 2.4 refuses."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched
