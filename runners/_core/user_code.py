"""Tells the user's code from the libraries', so that a message can point to their line. Nothing here imports torch."""

import inspect
import site
import sysconfig
import traceback
from pathlib import Path

from ... import _defaults

_RUNNERS = Path(__file__).resolve().parents[1]
# In a checkout these three lie beside the user's own files. Once installed, the first holds the others.
OWN_FOLDERS = Path(_defaults.__file__).resolve().parent, _RUNNERS.with_name("factory"), _RUNNERS
_SITES = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_LIBRARIES = *(Path(folder).resolve() for folder in _SITES), *OWN_FOLDERS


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
