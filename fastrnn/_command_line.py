"""What the commands share: their flags, and how they end."""

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pandas as pd
import torch

from .factory._case import DTYPES, SIZES, Case, default_device
from .factory._family import parse_count
from .runners._contexts import EXECUTORS, FUSERS, ScriptSettings
from .runners._csv import check_writable, write_csv
from .runners._registry import UnknownName
from .runners._selection import Contest, select, unreached
from .runners._tables import runner_table

_CPU_SIZES = {"seqLength": 32, "inputSize": 128, "hiddenSize": 128, "miniBatch": 8}
_VARIABLE_LSTMS = ["vl_cudnn", "vl_jit", "vl_py", "vl_fused"]


class Parser(argparse.ArgumentParser):
    """Reports a bad command line in one line, with exit status 2."""

    def __init__(self, command: str, description: str | None, default_runners: Sequence[str]) -> None:
        super().__init__(f"python -m fastrnn.{command}", description=description, allow_abbrev=False)
        self._command, self._default_runners = f"fastrnn.{command}", default_runners
        several = partial(self.flag, nargs="+", action="extend", default=[], metavar="NAME")
        several("--rnns", help=f"runners, or all (default: {' '.join(default_runners)})")
        several("--control", help="replaces the control of its own family")
        several("--option", metavar="KEY=VALUE", help="settings that only some families have")
        self.flag("--variable-lstms", action="store_true", help="adds the variable-length LSTM runners")
        self.flag("--list", action="store_true", help="lists the runners and exits")
        for size, default in SIZES.items():
            on_cpu = f", or {_CPU_SIZES[size]} on CPU" if size in _CPU_SIZES else ""
            self.flag(f"--{size}", parse_count, metavar="N", help=f"default: {default}{on_cpu}")
        self.flag("--seed", partial(parse_count, least=0), default=17, metavar="N", help="default: 17")
        self.flag("--device", _parse_device, help="default: cuda where there is one, else cpu")
        self.choice("--dtype", list(DTYPES), help="one precision for all runners (default: tf32 on CUDA, else fp32)")
        self.flag("--csv", type=Path, metavar="FILE", help="writes every row to FILE")
        self.flag("--verbose", action="store_true", help="shows tracebacks, and in test the TorchScript graph")
        self.choice("--fuser", FUSERS, default="default", help="TorchScript's fuser")
        self.choice("--executor", EXECUTORS, default="default", help="TorchScript's executor")
        for setting in "loop-level", "block-count", "block-size":
            self.flag(f"--cuda-pointwise-{setting}", parse_count, metavar="N", help="a setting of the te fuser")

    def flag(self, name: str, parse: Callable[[str], Any] | None = None, **settings: Any) -> None:
        """`parse` raises ValueError with what it expected. Hyphens may also be typed as underscores."""

        def converted(text: str) -> Any:
            assert parse is not None
            try:
                return parse(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(f"{text!r}: {error}") from error

        spellings = dict.fromkeys([name, "--" + name[2:].replace("-", "_")])
        if parse:
            settings["type"] = converted
        self.add_argument(*spellings, **settings)

    def choice(self, name: str, choices: Sequence[str], **settings: Any) -> None:
        def chosen(text: str) -> str:
            if text not in choices:
                raise argparse.ArgumentTypeError(f"{UnknownName('value', text, choices)} (of {', '.join(choices)})")
            return text

        self.flag(name, type=chosen, metavar="|".join(choices), **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self._command}: {' '.join(message.split())}\n")

    def read(self, argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Contest]]:
        """Returns only if the whole command line can work."""
        flags, unknown = self.parse_known_args(argv)
        if unknown and unknown[0].startswith("-"):
            self.error(str(UnknownName("flag", unknown[0].partition("=")[0], self._option_string_actions)))
        if unknown:
            self.error(f"unexpected argument {unknown[0]!r}; runners follow --rnns, and a size takes one value")
        if flags.list:
            print(runner_table())
            self.exit()
        implied = [*([] if flags.rnns else self._default_runners), *(_VARIABLE_LSTMS if flags.variable_lstms else [])]
        try:
            case, notices = _read_case(flags)
            contests = select(flags.rnns, implied, flags.control, flags.option, case)
            if flags.fuser == "old" and flags.executor in ("profiling", "simple"):
                raise ValueError(f"--fuser old needs --executor legacy, not {flags.executor}")
            if flags.cuda_pointwise_loop_level not in (None, 2, 3):
                raise ValueError(f"--cuda-pointwise-loop-level is {flags.cuda_pointwise_loop_level}; expected 2 or 3")
            if flags.csv:
                check_writable(flags.csv)
        except (ValueError, UnknownName) as error:
            self.error(str(error))
        for notice in notices + unreached(contests):
            print(f"{self._command}: {notice}", file=sys.stderr)
        return flags, contests

    def save(self, frame: pd.DataFrame, path: Path) -> None:
        """If the file cannot be written after all, the rows go to stderr and the exit status is 1."""
        try:
            write_csv(frame, path)
        except OSError as error:
            rows = frame.to_csv(index=False)
            self.exit(1, f"{rows}{self._command}: cannot write {path}: {error.strerror}; its rows are above\n")


def script_settings(flags: argparse.Namespace) -> ScriptSettings:
    pointwise = flags.cuda_pointwise_loop_level, flags.cuda_pointwise_block_count, flags.cuda_pointwise_block_size
    return ScriptSettings(flags.fuser, flags.executor, *pointwise)


def run(main: Callable[[], int]) -> NoReturn:
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)


def _parse_device(text: str) -> torch.device:
    match = re.fullmatch(r"cpu|cuda(?::(0|[1-9][0-9]*))?", text)
    if not match:
        raise ValueError("expected cpu, cuda or cuda:N")
    if text != "cpu" and not torch.cuda.is_available():
        raise ValueError("no CUDA GPU is available; use --device cpu")
    if match[1] and int(match[1]) >= torch.cuda.device_count():
        raise ValueError(f"the last GPU here is cuda:{torch.cuda.device_count() - 1}")
    return torch.device(text)


def _read_case(flags: argparse.Namespace) -> tuple[Case, list[str]]:
    device = flags.device or torch.device(default_device())
    on_cpu = device.type == "cpu"
    has_tf32 = not on_cpu and torch.cuda.get_device_capability(device) >= (8, 0)
    precision = flags.dtype or ("tf32" if has_tf32 else "fp32")
    if precision == "tf32" and not has_tf32:
        raise ValueError(f"--dtype tf32 needs an NVIDIA Ampere GPU or newer; on {device} use --dtype fp32")

    notices = ["no CUDA GPU is available, so this runs on the CPU"] if on_cpu and not flags.device else []
    given = {size: getattr(flags, size) for size in SIZES if getattr(flags, size)}
    smaller = {size: value for size, value in _CPU_SIZES.items() if on_cpu and size not in given}
    if smaller:
        notices.append("on CPU, sizes default to " + " ".join(f"{size}={value}" for size, value in smaller.items()))
    sizes: dict[str, Any] = SIZES | smaller | given
    return Case(**sizes, device=device, dtype=DTYPES[precision], tf32=precision == "tf32", seed=flags.seed), notices
