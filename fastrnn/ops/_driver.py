"""Loading and launching CUDA C++ kernels on PyTorch's devices and streams."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

from . import _nvrtc


class Kernel:
    """A kernel that takes one structure by value. Its device must be the current one when it is used."""

    def __init__(self, source: Path, macros: _nvrtc.Macros, name: str, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._index, self._name = driver, device.index, f"{source.name}:{name}"
        self._bind_context()
        module = _module(source, macros, device)
        self._function = self._checked(driver.cuModuleGetFunction(module, name.encode()))
        self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes(device))
        if architecture(device) >= 90:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def launch(
        self, arguments: ctypes.Structure, blocks: int, threads: int, shared: int = 0, cooperative: bool = False
    ) -> None:
        """A cooperative launch starts only when all of its blocks can run at once."""
        self._bind_context()
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        shape = self._function, blocks, 1, 1, threads, 1, 1, shared, stream, ((arguments,), (None,))
        if cooperative:
            self._checked(self._driver.cuLaunchCooperativeKernel(*shape))
        else:
            self._checked(self._driver.cuLaunchKernel(*shape, 0))

    def resident_clusters(self, size: int, threads: int, shared: int) -> int:
        """How many clusters of `size` blocks run at once; 0 if the device refuses that size."""
        self._bind_context()
        attribute = self._driver.CUlaunchAttribute()
        attribute.id = self._driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        dimensions = attribute.value.clusterDim
        dimensions.x, dimensions.y, dimensions.z = size, 1, 1
        config = self._driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = size, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.attrs, config.numAttrs = shared, [attribute], 1
        status, count = self._driver.cuOccupancyMaxActiveClusters(self._function, config)
        return 0 if status else int(count)

    def _allow(self, attribute: str, value: int) -> None:
        key = getattr(self._driver.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}")
        self._checked(self._driver.cuFuncSetAttribute(self._function, key, value))

    def _bind_context(self) -> None:
        """A thread that has made no CUDA call yet, such as autograd's, has no context."""
        if not int(self._checked(self._driver.cuCtxGetCurrent())):
            context = self._checked(self._driver.cuDevicePrimaryCtxRetain(self._index))
            self._checked(self._driver.cuCtxSetCurrent(context))

    def _checked(self, result: tuple[Any, ...]) -> Any:
        return _checked(result, self._name)


@functools.cache
def kernel(source: Path, macros: _nvrtc.Macros, name: str, device: torch.device) -> Kernel:
    return Kernel(source, macros, name, device)


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def shared_bytes(device: torch.device) -> int:
    """The most that one block may have."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def _module(source: Path, macros: _nvrtc.Macros, device: torch.device) -> Any:
    from cuda.bindings import driver

    return _checked(driver.cuModuleLoadData(_nvrtc.cubin(source, macros, architecture(device))), source.name)


def _checked(result: tuple[Any, ...], subject: str) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver reported {result[0].name} for {subject}")
    return result[-1]
