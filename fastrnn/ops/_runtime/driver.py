"""Loading and launching CUDA C++ kernels on PyTorch's devices and streams."""

import ctypes
import functools
from typing import Any

import torch

from . import nvrtc, private

_Pointer = ctypes.c_void_p


class Kernel:
    """A kernel that takes one structure by value. Its device must be the current one when it is used."""

    def __init__(self, source: nvrtc.Source, macros: nvrtc.Macros, name: str, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._name, self._library = driver, f"{_file(source)}:{name}", _library()
        current_stream(device)
        module = _module(source, macros, device)
        self._function = self._checked(driver.cuModuleGetFunction(module, name.encode()))
        self._address = _Pointer(int(self._function))
        self._allow("MAX_DYNAMIC_SHARED_SIZE_BYTES", shared_bytes(device))
        if architecture(device) >= 90:
            self._allow("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def launch(
        self, stream: _Pointer, arguments: bytes, blocks: int, threads: int, shared: int = 0, cooperative: bool = False
    ) -> None:
        """A cooperative launch starts only when all of its blocks can run at once."""
        shape = self._address, blocks, 1, 1, threads, 1, 1, shared, stream, ctypes.byref(ctypes.c_char_p(arguments))
        library = self._library
        if status := library.cuLaunchCooperativeKernel(*shape) if cooperative else library.cuLaunchKernel(*shape, None):
            raise _error(status, self._name)

    def registers(self) -> int:
        """That each thread starts with."""
        key = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NUM_REGS
        return int(self._checked(self._driver.cuFuncGetAttribute(key, self._function)))

    def spilled_bytes(self) -> int:
        """Of local memory, for each thread."""
        key = self._driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
        return int(self._checked(self._driver.cuFuncGetAttribute(key, self._function)))

    def resident_clusters(self, size: int, threads: int, shared: int) -> int:
        """How many clusters of `size` blocks run at once; 0 if the device refuses that size."""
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

    def _checked(self, result: tuple[Any, ...]) -> Any:
        return _checked(result, self._name)


@functools.cache
def kernel(source: nvrtc.Source, macros: nvrtc.Macros, name: str, device: torch.device) -> Kernel:
    return Kernel(source, macros, name, device)


def current_stream(device: torch.device) -> _Pointer:
    """Also binds the device's context, which a thread that has made no CUDA call yet, such as autograd's, lacks."""
    context = _Pointer()
    _library().cuCtxGetCurrent(ctypes.byref(context))
    if not context:
        from cuda.bindings import driver

        primary = _checked(driver.cuDevicePrimaryCtxRetain(device.index), str(device))
        _checked(driver.cuCtxSetCurrent(primary), str(device))
    return _Pointer(private.current_raw_stream(device.index))


def new_stream(device: torch.device) -> int:
    """One that nobody else has, and that does not wait for the default stream."""
    current_stream(device)
    stream = _Pointer()
    call("cuStreamCreate", ctypes.byref(stream), 1)
    return stream.value or 0


def is_green(stream: int) -> bool:
    """Whether it belongs to a green context, which may have only some of the multiprocessors."""
    context = _Pointer()
    if ask := getattr(_library(), "cuStreamGetGreenCtx", None):  # From CUDA 12.4 on
        ask(_Pointer(stream), ctypes.byref(context))
    return bool(context)


def call(name: str, *args: object) -> None:
    if status := getattr(_library(), name)(*args):
        raise _error(status, name)


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def shared_bytes(device: torch.device) -> int:
    """The most that one block may have."""
    properties: Any = torch.cuda.get_device_properties(device)
    return int(properties.shared_memory_per_block_optin)


@functools.cache
def _library() -> ctypes.CDLL:
    """For the calls that every launch makes, which take more host time through the bindings."""
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _module(source: nvrtc.Source, macros: nvrtc.Macros, device: torch.device) -> Any:
    from cuda.bindings import driver

    return _checked(driver.cuModuleLoadData(nvrtc.cubin(source, macros, architecture(device))), _file(source))


def _file(source: nvrtc.Source) -> str:
    return (source.path if isinstance(source, nvrtc.Generated) else source).name


def _checked(result: tuple[Any, ...], subject: str) -> Any:
    if result[0]:
        raise _error(result[0], subject)
    return result[-1]


def _error(status: int, subject: str) -> RuntimeError:
    name = ctypes.c_char_p()
    _library().cuGetErrorName(int(status), ctypes.byref(name))
    return RuntimeError(f"the CUDA driver reported {name.value.decode() if name.value else status} for {subject}")
