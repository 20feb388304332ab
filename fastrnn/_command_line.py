"""The flags that choose runners and cases, which the commands that run them share."""

import argparse
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from ._parser import PlainParser, run
from .factory._case import DTYPES, SIZES, default_device
from .factory._family import parse_count
from .runners._contexts import EXECUTORS, FUSERS, ScriptSettings
from .runners._csv import check_writable, write_csv
from .runners._selection import Contest
from .runners._sweep.grid import Row, cross
from .runners._sweep.plan import Plan, has_tf32, make_plan
from .runners._sweep.task import Selection
from .runners._tables import runner_table

__all__ = ["Parser", "local_device", "run", "script_settings"]

_CPU_SIZES = {"seqLength": 32, "inputSize": 128, "hiddenSize": 128, "miniBatch": 8}
_VARIABLE_LSTMS = ["vl_cudnn", "vl_jit", "vl_py", "vl_fused"]


class Parser(PlainParser):
    """With `sweeps`, the sizes, the dtype and the options take several values."""

    def __init__(
        self, command: str, description: str | None, default_runners: Sequence[str], sweeps: bool = False
    ) -> None:
        super().__init__(command, description)
        self._default_runners, self._sweeps = default_runners, sweeps
        several = partial(self.flag, nargs="+", action="extend", default=[], metavar="NAME")
        several("--rnns", help=f"runners, or all (default: {' '.join(default_runners)})")
        several("--control", help="replaces the control of its own family")
        crossed = "; KEY=A,B sweeps one" if sweeps else ""
        several("--option", metavar="KEY=VALUE", help=f"settings that only some families have{crossed}")
        self.flag("--variable-lstms", action="store_true", help="adds the variable-length LSTM runners")
        self.flag("--list", action="store_true", help="lists the runners and exits")
        values = "+" if sweeps else 1
        for size, default in SIZES.items():
            on_cpu = f", or {_CPU_SIZES[size]} on CPU" if size in _CPU_SIZES else ""
            self.flag(f"--{size}", parse_count, nargs=values, metavar="N", help=f"default: {default}{on_cpu}")
        self.flag("--seed", partial(parse_count, least=0), default=17, metavar="N", help="default: 17")
        self.flag("--device", _parse_device, help="default: cuda where there is one, else cpu")
        self.choice("--dtype", list(DTYPES), nargs=values, help="for all runners (default: tf32 on CUDA, else fp32)")
        self.flag("--csv", type=Path, metavar="FILE", help="writes every row to FILE")
        self.flag("--verbose", action="store_true", help="shows tracebacks, and in test the TorchScript graph")
        self.choice("--fuser", FUSERS, default="default", help="TorchScript's fuser")
        self.choice("--executor", EXECUTORS, default="default", help="TorchScript's executor")
        for setting in "loop-level", "block-count", "block-size":
            self.flag(f"--cuda-pointwise-{setting}", parse_count, metavar="N", help="a setting of the te fuser")

    def read(self, argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[Contest]]:
        """For a single case. Returns only if the whole command line can work."""
        flags = self.read_flags(argv)
        with self.refusing():
            if swept := [option for option in flags.option if "," in option]:
                raise ValueError(f"--option {swept[0]}: only bench takes several values")
            device = local_device(flags.device)
            plan = self.plan(flags, device, has_tf32(device), [Row()])
        for notice in plan.notices:
            self.notice(notice)
        return flags, list(plan.contests.values())

    def read_flags(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Checks those that have no bearing on the cases."""
        hint = "" if self._sweeps else ", and only bench takes several values for a size or for --dtype"
        flags = self.parse(argv, f"runners follow --rnns{hint}")
        if flags.list:
            print(runner_table())
            self.exit()
        with self.refusing():
            if flags.fuser == "old" and flags.executor in ("profiling", "simple"):
                raise ValueError(f"--fuser old needs --executor legacy, not {flags.executor}")
            if flags.cuda_pointwise_loop_level not in (None, 2, 3):
                raise ValueError(f"--cuda-pointwise-loop-level is {flags.cuda_pointwise_loop_level}; expected 2 or 3")
            if flags.csv:
                check_writable(flags.csv)
        return flags

    def selection(self, flags: argparse.Namespace) -> Selection:
        implied = [*([] if flags.rnns else self._default_runners), *(_VARIABLE_LSTMS if flags.variable_lstms else [])]
        return Selection(tuple(flags.rnns), tuple(implied), tuple(flags.control))

    def plan(self, flags: argparse.Namespace, device: torch.device, tf32: bool, rows: Sequence[Row]) -> Plan:
        """Raises ValueError. `tf32` says whether the device has it."""
        on_cpu = device.type == "cpu"
        given = {name: getattr(flags, name) for name in ("dtype", *SIZES) if getattr(flags, name)}
        defaults = {"dtype": "tf32" if tf32 else "fp32", **SIZES, **(_CPU_SIZES if on_cpu else {}), "seed": flags.seed}
        points = cross({name: [value] for name, value in defaults.items()} | given, flags.option, rows)
        for point in points:
            if point.dtype == "tf32" and not tf32:
                raise ValueError(
                    f"{point.origin}--dtype tf32 needs an NVIDIA Ampere GPU or newer; on {device} use fp32"
                )
        plan = make_plan(points, self.selection(flags), device)

        notices = ["no CUDA GPU is available, so this runs on the CPU"] if on_cpu and not flags.device else []
        in_every_row = set.intersection(*({*row.values, *row.options} for row in rows))
        smaller = [f"{size}={value}" for size, value in _CPU_SIZES.items() if size not in {*given, *in_every_row}]
        if on_cpu and smaller:
            notices.append(f"on CPU, sizes default to {' '.join(smaller)}")
        for name in [*given, *(option.partition("=")[0] for option in flags.option)]:
            if name in in_every_row:
                notices.append(f"every row of the cases file sets {name}, so its value on the command line is not used")
        plan.notices[:0] = notices
        return plan

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turns a ValueError into a bad command line."""
        try:
            yield
        except ValueError as error:
            self.error(str(error))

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


def local_device(name: str | None) -> torch.device:
    """Raises ValueError if this machine lacks it."""
    name = name or default_device()
    if name != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"argument --device: {name!r}: no CUDA GPU is available; use --device cpu")
    if name != "cpu" and int(name.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise ValueError(f"argument --device: {name!r}: the last GPU here is cuda:{torch.cuda.device_count() - 1}")
    return torch.device(name)


def _parse_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", text):
        raise ValueError("expected cpu, cuda or cuda:N")
    return text
