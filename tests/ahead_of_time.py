"""Runs the real launchers on empty tensors, compiling each kernel for a GPU in place of launching it."""

import contextlib
import importlib
import re
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastrnn.ops._runtime.backend import Backend


@contextlib.contextmanager
def compiling_for(capability, processors=132):
    """Yields the compiled kernels by hash."""
    compiled = {}
    launch = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = launch(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(triton.runtime.driver, "_active", driver))
        stack.enter_context(mock.patch.object(JITFunction, "run", compile_only))
        for name in "ops._runtime.backend", "ops._gla", "ops._gla.choice", "nn._hgru":
            module = importlib.import_module(f"fastrnn.{name}")
            stack.enter_context(mock.patch.object(module, "choose_backend", lambda *_: Backend(True, "triton")))
        for name in "_scan.launch", "_hgru.launch", "_gla.recurrent", "_gla.chunk", "_delta.recurrent", "_delta.chunk":
            module = importlib.import_module(f"fastrnn.ops.{name}")
            stack.enter_context(mock.patch.object(module, "multiprocessors", lambda _: processors))
        for name in "_gla", "_delta":
            stack.enter_context(mock.patch(f"fastrnn.ops.{name}.chunk.is_hopper", lambda _: capability == 90))
        yield compiled


def refills_too_early(kernel):
    """Whether a loop copies into a buffer while a product may still read it: one with fewer slots than stages."""
    events = r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x|(scf.for)|pendings = (\d+)|(async_copy_global)"
    allocated, slots, pending = [], [], 0
    for count, loop, waits, copy in re.findall(events, kernel.asm["ttgir"]):
        if loop and allocated:
            slots, allocated = allocated, []
        allocated += [int(count)] if count else []
        pending = int(waits) if waits else pending
        if copy and pending and min(slots) < kernel.metadata.num_stages:
            return True
    return False


def has_narrow_operands(kernel):
    """Of a wgmma, with rows of under 128 bytes. ptxas 12.8 may build their descriptors from unset registers."""
    return "warp_group_dot" in kernel.asm["ttgir"] and re.search("swizzlingByteWidth = (32|64)", kernel.asm["ttgir"])
