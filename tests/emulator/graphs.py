"""Stands in for CUDA graphs on a CPU. A launch runs the function in the planned memory, which starts as NaN."""

import contextlib
import functools
from types import SimpleNamespace

import torch

from fastrnn.ops._runtime import graphs, private
from fastrnn.ops._runtime.graphs import capture, observer

from .. import emulator


def install(monkeypatch):
    def once(work, *place):
        pending = [work]
        return SimpleNamespace(launch=lambda: pending.pop()())

    def add(table, key, value, most):
        return value if table is graphs._graphs else table.setdefault(key, value)

    monkeypatch.setattr(graphs, "_place", lambda x: None if private.count_dispatch_modes() else (-1, 0))
    monkeypatch.setattr(graphs, "_add", add)
    monkeypatch.setattr(graphs._Case, "may_capture", lambda *_: True)
    monkeypatch.setattr(observer, "is_on_gpu", lambda x: True)
    monkeypatch.setattr(capture, "capture", once)
    monkeypatch.setattr(capture, "counting_allocations", lambda gpu: contextlib.nullcontext(lambda sizes: None))
    monkeypatch.setattr(private, "empty_on_gpu", _poisoned)
    monkeypatch.setattr(emulator, "multiply", _unseen(emulator.multiply))
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import GridExecutor

        monkeypatch.setattr(GridExecutor, "__call__", _unseen(GridExecutor.__call__))


def _poisoned(shape, strides, dtype):
    x = torch.empty_strided(shape, strides, dtype=dtype)
    x.untyped_storage().fill_(255)
    return x


def _unseen(function):
    """As a kernel's work is."""

    @functools.wraps(function)
    def call(*args, **options):
        with private.disable_dispatch_modes():
            return function(*args, **options)

    return call
