"""Matrix products on raw addresses, through the cuBLAS that PyTorch has loaded.

Unlike torch.mm, this takes the precision with each call instead of from a global switch, and needs no tensor views,
which cost host time.
"""

import ctypes
import functools

import torch

from . import private

# The operands' and the result's cudaDataType, and the cublasComputeType_t.
_TYPES = {"fp32": (0, 0, 68), "tf32": (0, 0, 77), "fp16": (2, 2, 68), "bf16": (14, 14, 68)}
_TYPES |= {f"{name} to fp32": (operands, 0, compute) for name, (operands, _, compute) in _TYPES.items()}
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


def workspace(like: torch.Tensor) -> torch.Tensor:
    """For products that may run beside others of their stream, which have the handle's.

    With less, cuBLAS leaves a long sum whole, however small its result.
    """
    return like.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)


class Product:
    """out [m, n] = left [m, k] · right [k, n], in row-major order, with sizes below 2³¹.

    `form` has "T" for an operand that is stored transposed, and else "N". `strides` has the elements from one stored
    row to the next, for left, right and out. `batch` has a number of such products, and then the elements from one
    matrix to the next. A precision such as "fp16 to fp32" has a wider out.
    """

    def __init__(
        self,
        precision: str,
        form: str,
        shape: tuple[int, int, int],
        strides: tuple[int, int, int],
        batch: tuple[int, int, int, int] = (1, 0, 0, 0),
    ) -> None:
        (data, result, compute), (m, n, k), library = _TYPES[precision], shape, _library()
        self._set_math_mode, self._multiply = library.cublasSetMathMode, library.cublasGemmEx
        # cuBLAS is column-major, so it gets the transposed equation.
        self._problem = int(form[1] == "T"), int(form[0] == "T"), n, m, k, _ONE
        self._left: list[object] = [data, strides[0]]
        self._right: list[object] = [data, strides[1]]
        self._out: list[object] = [result, strides[2]]
        if batch[0] > 1:
            self._multiply = library.cublasGemmStridedBatchedEx
            for matrix, apart in zip((self._left, self._right, self._out), batch[1:], strict=True):
                matrix.append(ctypes.c_longlong(apart))
            self._out.append(batch[0])
        self._out += compute, _ANY_ALGORITHM

    def __call__(
        self, left: int, right: int, out: int, add: bool = False, workspace: torch.Tensor | None = None
    ) -> None:
        """Takes addresses, and runs on the current stream."""
        # PyTorch resets the handle's stream, workspace and math mode each time that it hands it out.
        handle, beta = _Pointer(private.current_blas_handle()), _ONE if add else _ZERO
        if workspace is None and not _HANDLE_HAS_WORKSPACE:
            # cuBLAS would allocate its own, also in a graph. This is freed in stream order.
            workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")
        if workspace is not None:
            size = ctypes.c_size_t(workspace.numel())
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
