"""The `fastrnn` command. `fastrnn bench ...` does what `python -m fastrnn.bench ...` does."""

import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import __version__
from ._cli.parser import run
from ._values import unknown_name

# Worded here, since importing a command for its docstring would load torch.
_COMMANDS = {
    "test": "checks runners' outputs and gradients",
    "bench": "verifies runners, then times them against a control",
    "report": "turns results into tables and plots, and compares two runs",
    "profile": "shows where each runner's time goes",
}


def main(argv: Sequence[str] | None = None) -> int:
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _COMMANDS:
        return int(importlib.import_module(f".{name}", __package__).main(arguments))
    if name == "--version":
        print(f"fastrnn {__version__}")
    elif name in ("-h", "--help"):
        print("usage: fastrnn COMMAND [FLAG...] | --version\n")
        print("".join(f"  {command:9}{purpose}\n" for command, purpose in _COMMANDS.items()))
        print("`fastrnn COMMAND --help` lists a command's flags.")
    else:
        is_word = name and not name.startswith("-")
        cause = unknown_name("command", name, _COMMANDS) if is_word else "expected a command first"
        print(f"fastrnn: {cause} (of {', '.join(_COMMANDS)})", file=sys.stderr)
        return 2
    return 0


def console() -> NoReturn:
    sys.path.append(os.curdir)  # As under python -m, --rnns MODULE:CREATOR finds a module of the working directory.
    run(main)


if __name__ == "__main__":
    run(main)
