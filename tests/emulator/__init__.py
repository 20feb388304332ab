"""Runs the CUDA kernels on CPU tensors, by compiling them as C++ against an emulated hardware.cuh."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch

from fastrnn.ops._rnn import chip, costs
from fastrnn.ops._rnn.tiling import divide_up
from fastrnn.ops._runtime import cublas, driver, nvrtc

COMPILER = shutil.which(os.environ.get("CXX", "g++"))
# Few multiprocessors, so that even a small batch fills tiles and waves.
CHIP = chip.Chip(90, 6, 227 * 1024, (0, 6, 3, 2, 1, 1, 1, *[0] * 10))
HERE = Path(__file__).parent
FAULTS = [None, "trapped", "deadlocked", "got arguments of the wrong size", "wrote past its shared memory"]
FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]


def install(monkeypatch):
    monkeypatch.setattr(driver, "kernel", Kernel)
    monkeypatch.setattr(driver, "current_stream", lambda device: 0)
    monkeypatch.setattr(cublas, "Product", lambda *problem: functools.partial(multiply, problem))
    monkeypatch.setattr(chip, "describe", describe)
    monkeypatch.setattr(costs, "cudnn_step", lambda *_: float("inf"))


def describe(device):
    return CHIP if device.type == "cpu" else device.type


def multiply(problem, *addresses, add=False, workspace=None):
    precision, form, (m, n, k), strides, (count, *apart), *_ = *problem, (1, 0, 0, 0)
    left, right, out = zip(addresses, strides, apart, [precision[:4], precision[:4], precision[-4:]], strict=True)

    def view(matrix, rows, columns, stored="N"):
        if stored == "T":
            return view(matrix, columns, rows).mT
        address, stride, apart, name = matrix
        dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(name, torch.float32)
        size = (count - 1) * apart + (rows - 1) * stride + columns
        memory = (ctypes.c_char * (size * dtype.itemsize)).from_address(address)
        return torch.frombuffer(memory, dtype=dtype).as_strided((count, rows, columns), (apart, stride, 1))

    product = view(left, m, k, form[0]).double() @ view(right, k, n, form[1]).double()
    view(out, m, n).copy_(view(out, m, n) + product if add else product)


class Kernel:
    def __init__(self, source, macros, name, device):
        self.name, self.function = name, getattr(_library(source, macros), f"launch_{name}")
        values = dict(macros)
        self.team, self.polls, self.warps = 1, False, values.get("WARPS", 0) + values.get("CELL_WARPS", 0)
        if name == "recur" and isinstance(source, nvrtc.Generated):
            self.team = int(re.search(r"TEAM = (\d+)", source.text)[1])
            self.polls = self.team > 1 and "CLUSTERED = false" in source.text
        elif name == "recur":
            self.team, self.polls = divide_up(values["HIDDEN"], values["UNITS"]), values["EXCHANGE"] == "Mailbox"

    def registers(self):
        return 2048 // self.warps // 8 * 8

    def spilled_bytes(self):
        return 0

    def launch(self, stream, arguments, blocks, threads, shared=0, cooperative=False):
        assert cooperative == self.polls and blocks % self.team == 0
        if fault := FAULTS[self.function(arguments, len(arguments), blocks, threads, shared, self.team)]:
            raise RuntimeError(f"{self.name} {fault}")


@functools.cache
def _library(source, macros):
    with tempfile.TemporaryDirectory() as folder:
        source, text, headers = nvrtc.read(source)
        own = {name: (HERE / name).read_bytes() for name in ("hardware.cuh", "threads.h")}
        for name, contents in {source.name: text, **headers, **own}.items():
            Path(folder, name).write_bytes(contents)
        included = [headers.get(name, b"") for name in re.findall(r'#include "(.*)"', text.decode())]
        entries = [
            f'extern "C" int launch_{name}(void* a, int b, int c, int d, int e, int f) '
            f"{{ return launch({name}, a, b, c, d, e, f); }}"
            for name in re.findall(r"^\w*KERNEL.* (\w+)\(const", b"".join([text, *included]).decode(), re.MULTILINE)
        ]
        Path(folder, "main.cpp").write_text("\n".join([f'#include "{source.name}"', *entries]))
        defines = [f"-D{name}={value}" for name, value in macros]
        subprocess.run([COMPILER, *FLAGS, *defines, "main.cpp", "-o", "kernels.so"], cwd=folder, check=True)
        # This kind of library keeps the interpreter's lock, so two threads never share the emulator's globals.
        return ctypes.PyDLL(str(Path(folder, "kernels.so")))
