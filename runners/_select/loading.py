"""Loads `[label=]file.py:creator` and `[label=]package.module:creator`."""

import codecs
import functools
import hashlib
import importlib
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from torch import nn

from ..._values import nearest_hint
from .._core.errors import describe
from .._core.runner import RNNRunner
from .._core.switches import Switches, isolated, set_switches
from .registry import nn_runners

REGISTERED_BY_FILES: set[str] = set()  # which a worker gets by loading the same files
_SET_AT_IMPORT: dict[ModuleType, Switches] = {}


def load_runner(spec: str) -> RNNRunner:
    """The name may be a creator's, or an RNNRunner's that declares more. Raises ValueError with the cause."""
    return _load(spec, "CREATOR", "a creator function", lambda found: isinstance(found, RNNRunner) or callable(found))


def load_cell(spec: str) -> RNNRunner:
    """As a runner whose creator is what makes the cell. Raises ValueError with the cause."""
    kind = "a class or function that makes a cell"
    return _load(spec, "NAME", kind, lambda found: callable(found) and not isinstance(found, nn.Module))


def _load(spec: str, word: str, kind: str, fits: Callable[[object], bool]) -> RNNRunner:
    place, _, attribute = spec.rpartition(":")
    label, place = _split_label(place)
    if not place or not attribute:
        raise ValueError(f"cannot load {spec!r}: expected FILE.py:{word} or MODULE:{word}")
    registered = dict(nn_runners)
    with isolated() as changed:
        module = _from_file(place) if place.endswith(".py") or "/" in place else _from_package(place)
    REGISTERED_BY_FILES.update(name for name, runner in nn_runners.items() if runner is not registered.get(name))
    # The thread count is the whole run's, and has a column. The other switches hold for this file's runners alone.
    set_switches({"threads": changed.pop("threads")} if "threads" in changed else {})
    switches = _SET_AT_IMPORT.setdefault(module, changed)
    source = Path(file) if (file := getattr(module, "__file__", None)) else None
    if not hasattr(module, attribute):
        offered = [name for name, value in vars(module).items() if _is_offered(value, module)]
        raise ValueError(f"{place} has no {attribute!r}{nearest_hint(attribute, offered)}")
    found = getattr(module, attribute)
    if not fits(found):
        raise ValueError(f"{attribute} in {place} is a {type(found).__name__}, not {kind}")
    runner = found if isinstance(found, RNNRunner) else RNNRunner(attribute, found)
    return replace(runner, name=label or runner.name, source=source, spec=spec, switches=switches)


def _split_label(place: str) -> tuple[str, str]:
    """Both a label and a path may hold "="."""
    cuts = [-1, *(index for index, character in enumerate(place) if character == "=")]
    cut = next((cut for cut in cuts if Path(place[cut + 1 :]).expanduser().is_file()), cuts[-1])
    return place[: max(cut, 0)], place[cut + 1 :]


def _from_file(place: str) -> ModuleType:
    path = Path(place).expanduser()
    try:
        code = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {place}: {error.strerror}") from error
    with _importing(place, path.resolve()):
        return _execute(path.resolve(), code)


@functools.cache
def _execute(path: Path, code: bytes) -> ModuleType:
    """As Python runs a script: it may import its neighbours. Its own name cannot hide a library's."""
    if code.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is saved as UTF-16, which Python cannot read; save it as UTF-8")
    module = ModuleType(f"_fastrnn_user_{hashlib.sha256(bytes(path) + code).hexdigest()[:12]}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    linecache.checkcache(str(path))
    exec(compile(code, str(path), "exec", dont_inherit=True), vars(module))
    return module


def _from_package(name: str) -> ModuleType:
    with _importing(name, None):
        return importlib.import_module(name)


@contextmanager
def _importing(place: str, source: Path | None) -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # --print-json promises stdout to JSON alone.
            yield
    except (Exception, SystemExit) as error:
        raise ValueError(f"cannot import {place}: {describe(error, source)}") from error


def _is_offered(value: object, module: ModuleType) -> bool:
    return isinstance(value, RNNRunner) or (callable(value) and getattr(value, "__module__", "") == module.__name__)
