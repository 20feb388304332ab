"""Which files a report may write."""

from collections.abc import Sequence
from pathlib import Path

from ..._defaults import PLOT_FORMATS
from .._data.files import check_not_saved_run, check_writable, is_stream


def plot_kind(path: Path) -> str:
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"--plot {path}: expected a name that ends in .pdf, .png or .svg")
    return path.suffix.lower().removeprefix(".")


def check_outputs(outputs: dict[str, Path], inputs: Sequence[Path]) -> None:
    """`outputs` is by flag. Raises ValueError if one cannot be written, or would replace results or another output."""
    taken = [(path, "is an input") for path in inputs]
    for flag, path in outputs.items():
        if flag == "plot":
            plot_kind(path)
        check_writable(path)
        if is_stream(path):
            continue
        for other, use in taken:
            if path.resolve() == other.resolve() or (path.exists() and other.exists() and path.samefile(other)):
                raise ValueError(f"--{flag} {path}: that file {use}; choose another name")
        check_not_saved_run(f"--{flag}", path)
        taken.append((path, f"is also written by --{flag}"))
