"""Reading what a runner raised."""

import traceback
from pathlib import Path

import torch

from ..._unsupported import Unsupported
from .user_code import is_users, shown

_LONG_LINE = 240


class UserError(ValueError):
    """Its message is complete, and names the user's line."""


class ReferenceFailed(UserError):
    """The fault is not the runner's."""


class Unverifiable(Unsupported):
    """There is no oracle to judge by."""


def is_out_of_memory(error: BaseException) -> bool:
    # TorchScript and the CPU allocator raise plain RuntimeErrors.
    signs = (
        "CUDA out of memory",
        "CUDA error: out of memory",
        "_ALLOC_FAILED",
        "can't allocate memory",
        "not enough memory",
    )
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(sign in str(error) for sign in signs)


def is_from_triton(error: BaseException) -> bool:
    """Its compiler's errors, for a size that it cannot take or a kernel too large for the chip."""
    return any(kind.__name__ == "TritonError" for kind in type(error).__mro__)


def gist(error: BaseException) -> str:
    if is_from_triton(error) and error.__cause__:
        return gist(error.__cause__)
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if "TorchScript interpreter" in lines[0] or is_from_triton(error) else lines[0]
    return line.partition(". ")[0] if len(line) > _LONG_LINE else line


def describe(error: BaseException, source: Path | None = None) -> str:
    """One line: the error, and the innermost line of the user's on the way to it. `source` is known to be theirs."""
    if isinstance(error, UserError):
        return str(error)
    kind = type(error).__name__
    if isinstance(error, SyntaxError) and error.filename:
        return f"{kind}: {error.msg} (at {shown(error.filename)}:{error.lineno}: {(error.text or '').strip()})"
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename) == source or is_users(frame.filename)]
    place = f" (at {shown(theirs[-1].filename)}:{theirs[-1].lineno}: {theirs[-1].line})" if theirs else ""
    return f"{kind}: {gist(error)}".removesuffix(": ") + place
