"""Reading what a runner raised, and finding the user's own line for a message."""

import inspect
import re
import site
import sysconfig
import traceback
from pathlib import Path

import torch

from ... import _defaults
from ..._unsupported import Unsupported

_LONG_LINE = 240
_RUNNERS = Path(__file__).resolve().parents[1]
# In a checkout these three lie beside the user's own files. Once installed, the first holds the others.
OWN_FOLDERS = Path(_defaults.__file__).resolve().parent, _RUNNERS.with_name("factory"), _RUNNERS
_SITES = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_LIBRARIES = *(Path(folder).resolve() for folder in _SITES), *OWN_FOLDERS


class UserError(ValueError):
    """Its message is complete, and names the user's line."""


class ReferenceFailed(UserError):
    """The fault is not the runner's."""


class Unverifiable(Unsupported):
    """There is no oracle to judge by."""


def is_out_of_memory(error: BaseException) -> bool:
    # TorchScript, Triton, NVIDIA's libraries and the CPU allocator raise plain RuntimeErrors.
    signs = r"(CUDA|CUDA.*:) out of memory|_OUT_OF_MEMORY|_ALLOC(ATION)?_FAILED|can't allocate memory|not enough memory"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or bool(re.search(signs, str(error)))


def is_from_triton(error: BaseException) -> bool:
    """Its compiler's errors, for a size that it cannot take or a kernel too large for the chip."""
    return any(kind.__name__ == "TritonError" for kind in type(error).__mro__)


def is_from_torchscript(error: BaseException) -> bool:
    return "TorchScript interpreter" in str(error)


def gist(error: BaseException) -> str:
    if is_from_triton(error) and error.__cause__:
        return gist(error.__cause__)
    lines = str(error).strip().splitlines() or [""]
    line = lines[-1] if is_from_torchscript(error) or is_from_triton(error) else lines[0]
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


def defined_at(target: object) -> str:
    """For a message: where a function or a module's forward is written, if it is the user's."""
    target = getattr(target, "func", getattr(target, "__func__", target))
    function = target if inspect.isfunction(target) else getattr(type(target), "forward", type(target).__call__)
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f" (at {shown(code.co_filename)}:{code.co_firstlineno})" if code and is_users(code.co_filename) else ""


def called_from() -> str:
    """For a message: the innermost line of the user's that is running."""
    theirs = [frame for frame in traceback.extract_stack() if is_users(frame.filename)]
    return f" (called at {shown(theirs[-1].filename)}:{theirs[-1].lineno})" if theirs else ""


def is_users(filename: str) -> bool:
    return not filename.startswith("<") and not any(map(Path(filename).resolve().is_relative_to, _LIBRARIES))


def shown(filename: str) -> Path:
    path = Path(filename)
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
