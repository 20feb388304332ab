"""Lets launches on one stream overlap in a CUDA graph, ours or the caller's.

Outside a graph the host is slower than such short kernels, so a second stream would only cost it more time.
"""

import ctypes
from collections.abc import Callable
from typing import TypeVar

from .. import driver, private

_ADD, _SET = 0, 1  # CUstreamUpdateCaptureDependencies_flags
_Nodes = ctypes.Array[ctypes.c_void_p]
_Result = TypeVar("_Result")


def side_by_side(stream: ctypes.c_void_p, first: Callable[[], object], second: Callable[[], _Result]) -> _Result:
    """Calls both, and returns the second's result. In a graph neither waits for the other, and later work for both.

    So `first` must free no memory, which `second` could be given, and its products need a `cublas.workspace`.
    """
    if not stream or not private.is_capturing():  # The default stream cannot be captured.
        first()
        return second()
    fork = _last_nodes(stream)
    first()
    branch = _last_nodes(stream)
    _follow(stream, fork, _SET)
    try:
        return second()
    finally:
        _follow(stream, branch, _ADD)


def _last_nodes(stream: ctypes.c_void_p) -> _Nodes:
    """A copy, since the driver's list lasts only until the next launch."""
    status, nodes, count = ctypes.c_int(), ctypes.POINTER(ctypes.c_void_p)(), ctypes.c_size_t()
    answers = ctypes.byref(status), None, None, ctypes.byref(nodes), ctypes.byref(count)
    driver.call("cuStreamGetCaptureInfo_v2", stream, *answers)
    return (ctypes.c_void_p * count.value)(*(nodes[i] for i in range(count.value)))


def _follow(stream: ctypes.c_void_p, nodes: _Nodes, how: int) -> None:
    driver.call("cuStreamUpdateCaptureDependencies", stream, nodes, ctypes.c_size_t(len(nodes)), how)
