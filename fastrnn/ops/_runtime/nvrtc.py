"""CUDA C++ to machine code through NVRTC, which needs neither a toolkit nor a GPU. Results are kept on disk."""

import contextlib
import functools
import hashlib
import os
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

Macros = tuple[tuple[str, int | str], ...]
_DIGEST_BYTES = hashlib.sha256().digest_size
# 12.3 brought 128-bit loads and stores that cannot tear.
_OLDEST = 12, 3


class Generated(NamedTuple):
    """Source that is compiled as if it were this file."""

    path: Path
    text: str


Source = Path | Generated


@functools.cache
def obstacle(architecture: int) -> str | None:
    """Why nothing can be compiled for a GPU, such as 90 for sm_90."""
    try:
        version, supported = _version(), _call("nvrtcGetSupportedArchs")
    except ImportError:
        return "cuda-bindings is not installed"
    except Exception as error:  # The bindings' class for a missing library changes between their releases.
        return f"NVRTC did not load: {str(error).partition(chr(10))[0]}"
    if version < _OLDEST or architecture not in supported:
        return f"NVRTC {version[0]}.{version[1]} is too old"
    return None


def read(source: Source) -> tuple[Path, bytes, dict[str, bytes]]:
    """Its path and text, and what it may include by name: the .cuh files beside it and in folders there."""
    path, text = (source.path, source.text.encode()) if isinstance(source, Generated) else (source, source.read_bytes())
    return path, text, {header.name: header.read_bytes() for header in sorted(path.parent.rglob("*.cuh"))}


def cubin(source: Source, macros: Macros, architecture: int) -> bytes:
    # The "a" allows the instructions that Hopper alone has.
    options = [f"-arch=sm_{architecture}{'a' if architecture == 90 else ''}", "-std=c++17", "-default-device"]
    options += [f"-D{name}={value}" for name, value in macros]
    path, text, headers = read(source)
    key = hashlib.sha256(repr((_version(), options, text, headers)).encode()).hexdigest()
    name = f"{path.stem}-{key[:32]}.bin"
    code = _read(name)
    if code is None:
        code = _compile(path.name, text, headers, options)
        _write(name, code)
    return code


def _directory() -> Path:
    if chosen := os.environ.get("FASTRNN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastrnn"


def _read(name: str) -> bytes | None:
    """The driver may crash on damaged code, so a file starts with a digest of the rest."""
    try:
        stored = (_directory() / name).read_bytes()
    except (OSError, RuntimeError):  # The second is for a user with no home.
        return None
    code = stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == stored[:_DIGEST_BYTES] else None


def _write(name: str, code: bytes) -> None:
    """Renames a finished file into place, so processes that start together need no lock."""
    try:
        directory = _directory()
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory) as scratch:
            draft = Path(scratch, name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(directory / name)
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or error
        warnings.warn(f"compiled kernels cannot be cached ({cause}); set FASTRNN_CACHE_DIR", stacklevel=1)


def _compile(name: str, text: bytes, headers: dict[str, bytes], options: list[str]) -> bytes:
    names = [header.encode() for header in headers]
    program = _call("nvrtcCreateProgram", text, name.encode(), len(headers), list(headers.values()), names)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(_call, "nvrtcDestroyProgram", program)
        try:
            _call("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        except RuntimeError:
            log = _fetch("nvrtcGetProgramLog", program).decode().rstrip("\0")
            raise RuntimeError(f"{name} did not compile with {' '.join(options)}:\n{log}") from None
        return _fetch("nvrtcGetCUBIN", program)


def _fetch(function: str, program: object) -> bytes:
    buffer = bytes(_call(f"{function}Size", program))
    _call(function, program, buffer)
    return buffer


def _version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import nvrtc

    status, *values = getattr(nvrtc, function)(*arguments)
    if status:
        raise RuntimeError(f"{function} failed: {status.name}")
    return values[0] if len(values) == 1 else values
