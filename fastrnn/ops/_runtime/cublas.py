"""Matrix products on raw addresses, through the cuBLAS that PyTorch has loaded.

Unlike torch.mm, this takes the precision with each call instead of from a global switch, and needs no tensor views,
which cost host time.
"""

import ctypes
import functools

import torch

from . import private

# cudaDataType and cublasComputeType_t.
_TYPES = {"fp32": (0, 68), "tf32": (0, 77), "fp16": (2, 68), "bf16": (14, 68)}
# cublasMath_t: no TF32 unless the compute type asks for it, and partial sums in fp32.
_MATH_MODE = 16
_ANY_ALGORITHM = -1
_ZERO, _ONE = ctypes.byref(ctypes.c_float(0)), ctypes.byref(ctypes.c_float(1))
_Pointer = ctypes.c_void_p
_HANDLE_HAS_WORKSPACE = torch.__version__ < "2.15.0.dev0"
_WORKSPACE_BYTES = 32 << 20  # What cuBLAS advises for Hopper


def obstacle() -> str | None:
    try:
        _library()
    except (OSError, AttributeError):
        return "this build of PyTorch does not expose cuBLAS"
    return None


class Product:
    """out [m, n] = left [m, k] · right [k, n], in row-major order, with sizes below 2³¹.

    `form` has "T" for an operand that is stored transposed, and else "N". `strides` has the elements from one stored
    row to the next, for left, right and out.
    """

    def __init__(self, precision: str, form: str, shape: tuple[int, int, int], strides: tuple[int, int, int]) -> None:
        (data, compute), (m, n, k), library = _TYPES[precision], shape, _library()
        self._set_math_mode, self._multiply = library.cublasSetMathMode, library.cublasGemmEx
        # cuBLAS is column-major, so it gets the transposed equation.
        self._problem = int(form[1] == "T"), int(form[0] == "T"), n, m, k, _ONE
        self._left, self._right = (data, strides[0]), (data, strides[1])
        self._out = data, strides[2], compute, _ANY_ALGORITHM

    def __call__(self, left: int, right: int, out: int, add: bool = False) -> None:
        """Takes addresses, and runs on the current stream."""
        # PyTorch resets the handle's stream, workspace and math mode each time that it hands it out.
        handle, beta = _Pointer(private.current_blas_handle()), _ONE if add else _ZERO
        if not _HANDLE_HAS_WORKSPACE:  # cuBLAS would allocate its own, also in a graph. It is freed in stream order.
            workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
            size = ctypes.c_size_t(_WORKSPACE_BYTES)
            _check(_library().cublasSetWorkspace_v2(handle, _Pointer(workspace.data_ptr()), size))
        operands = _Pointer(right), *self._right, _Pointer(left), *self._left, beta, _Pointer(out), *self._out
        _check(self._set_math_mode(handle, _MATH_MODE) or self._multiply(handle, *self._problem, *operands))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLAS reported {_library().cublasGetStatusName(status).decode()}")


@functools.cache
def _library() -> ctypes.CDLL:
    # Names are also looked up in the libraries that this one needs.
    library = ctypes.CDLL(private.EXTENSION_PATH)
    library.cublasGetStatusName.restype = ctypes.c_char_p
    return library
