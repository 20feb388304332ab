"""Runs the CUDA kernels on CPU tensors, by compiling them as C++ against an emulated hardware.cuh."""

import ctypes
import functools
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from fastrnn.ops import _driver
from fastrnn.ops._rnn import chip, costs
from fastrnn.ops._rnn.tiling import divide_up

COMPILER = shutil.which(os.environ.get("CXX", "g++"))
# Few multiprocessors, so that even a small batch fills tiles and waves.
CHIP = chip.Chip(90, 6, 227 * 1024, (0, 6, 3, 2, 1, 1, 1, *[0] * 10))
HERE = Path(__file__).parent
FAULTS = [None, "trapped", "deadlocked", "got arguments of the wrong size", "wrote past its shared memory"]
FLAGS = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]


def install(monkeypatch):
    monkeypatch.setattr(_driver, "kernel", Kernel)
    monkeypatch.setattr(chip, "describe", describe)
    monkeypatch.setattr(costs, "cudnn_step", lambda *_: float("inf"))


def describe(device):
    return CHIP if device.type == "cpu" else device.type


class Kernel:
    def __init__(self, source, macros, name, device):
        self.name, self.function = name, getattr(_library(source, macros), f"launch_{name}")
        values = dict(macros)
        self.team = divide_up(values["HIDDEN"], values["UNITS"]) if name == "recur" else 1
        self.polls = name == "recur" and values["EXCHANGE"] == "Mailbox"

    def launch(self, arguments, blocks, threads, shared=0, cooperative=False):
        assert cooperative == self.polls and blocks % self.team == 0
        size = ctypes.sizeof(arguments)
        if fault := FAULTS[self.function(ctypes.byref(arguments), size, blocks, threads, shared, self.team)]:
            raise RuntimeError(f"{self.name} {fault}")


@functools.cache
def _library(source, macros):
    with tempfile.TemporaryDirectory() as folder:
        for path in source, *source.parent.glob("*.cuh"), HERE / "hardware.cuh", HERE / "threads.h":
            shutil.copyfile(path, Path(folder, path.name))
        entries = [
            f'extern "C" int launch_{name}(void* a, int b, int c, int d, int e, int f) '
            f"{{ return launch({name}, a, b, c, d, e, f); }}"
            for name in re.findall(r"^\w*KERNEL.* (\w+)\(const", source.read_text(), re.MULTILINE)
        ]
        Path(folder, "main.cpp").write_text("\n".join([f'#include "{source.name}"', *entries]))
        defines = [f"-D{name}={value}" for name, value in macros]
        subprocess.run([COMPILER, *FLAGS, *defines, "main.cpp", "-o", "kernels.so"], cwd=folder, check=True)
        # This kind of library keeps the interpreter's lock, so two threads never share the emulator's globals.
        return ctypes.PyDLL(str(Path(folder, "kernels.so")))
