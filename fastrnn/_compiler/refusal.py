"""Why a cell runs in the plain loop, and at which of its lines."""

import linecache
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parent))


class Refusal(Exception):
    def __init__(self, reason: str, frames: Iterable[tuple[str, int]] = (), cell_raised: bool = False) -> None:
        """`frames` are files and line numbers, outermost first. With `cell_raised`, the plain loop may raise too."""
        own = [(file, line) for file, line in frames if not file.startswith(_LIBRARIES)]
        super().__init__(f"{reason}, at {os.path.basename(own[-1][0])}:{own[-1][1]}" if own else reason)
        self.source = [f'File "{file}", line {n}\n  {linecache.getline(file, n).strip()}' for file, n in own]
        self.cell_raised = cell_raised

    def alone(self) -> "Refusal":
        """Itself, keeping no frames alive."""
        self.__traceback__ = self.__cause__ = self.__context__ = None
        return self


def frames_of(node: torch.fx.Node) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', node.stack_trace or "")]


def gist(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]
