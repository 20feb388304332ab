"""The flags that choose runners and cases, which the commands that run them share. Nothing here imports torch."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._defaults import DTYPE_NAMES, SIZES, WARM_CALL
from .._values import parse_count
from ..runners._data.files import check_not_saved_run, check_writable
from .parser import PlainParser

if TYPE_CHECKING:
    import pandas as pd

CPU_SIZES = {"seqLength": 32, "inputSize": 128, "hiddenSize": 128, "miniBatch": 8}
CNNS = ("resnet18", "resnet50", "resnet18_jit", "resnet50_jit")
POINTWISE_FLAGS = ("cuda-pointwise-loop-level", "cuda-pointwise-block-count", "cuda-pointwise-block-size")
SLURM_JOBS = 8


class Parser(PlainParser):
    def __init__(self, command: str, description: str | None, default_runners: Sequence[str]) -> None:
        super().__init__(command, description)
        self.default_runners = default_runners
        self._sweeps = command == "bench"  # There the sizes, the dtype and the options take several values.
        self.several("--rnns", f"runners, FILE.py:CREATOR, or all (default: {' '.join(default_runners)})", nargs="*")
        self.several("--cell", "a cell of yours, in Recurrent, a plain loop and torch.compile", "[LABEL=]FILE.py:NAME")
        self.several("--control", "replaces the control of its own family; several of yours pair with your runners")
        crossed = "; KEY=A,B sweeps one" if self._sweeps else ""
        self.several("--option", f"for some families, and your creators and cells{crossed}", "KEY=VALUE")
        self.flag("--variable-lstms", action="store_true", help="adds the variable-length LSTM runners")
        self.flag("--list", action="store_true", help="lists the runners and exits")
        values = "+" if self._sweeps else 1
        for size, default in SIZES.items():
            on_cpu = f", or {CPU_SIZES[size]} on CPU" if size in CPU_SIZES else ""
            self.flag(f"--{size}", parse_count, nargs=values, metavar="N", help=f"default: {default}{on_cpu}")
        whole_number = partial(self.flag, parse=partial(parse_count, least=0), metavar="N", help="default: %(default)s")
        whole_number("--seed", default=17)
        self.flag("--device", parse_device, help="default: cuda where there is one, else cpu")
        self.choice("--dtype", list(DTYPE_NAMES), nargs=values, help="default: tf32 on CUDA, else fp32")
        self.flag("--inference", action="store_true", help="runs forward alone, without autograd and in eval mode")
        if command != "test":
            whole_number("--warmup", default=WARM_CALL)
        self.flag("--csv", type=Path, metavar="FILE", help="writes every row to FILE")
        self.flag(
            "--verbose", action="store_true", help="shows tracebacks; in test, every tensor and the script's graph"
        )
        self.choice("--fuser", ["te", "old", "none", "default"], default="default", help="TorchScript's")
        self.choice("--executor", ["profiling", "simple", "legacy", "default"], default="default", help="TorchScript's")
        for name in POINTWISE_FLAGS:
            self.flag(f"--{name}", parse_count, metavar="N", help="a setting of the te fuser")

    def read(self, argv: Sequence[str] | None) -> argparse.Namespace:
        """Checks those that have no bearing on the cases."""
        hint = "only bench takes several values for a size or for --dtype"
        if self._sweeps:
            hint = "the sizes and --dtype take several values, while several seeds go in a --cases file"
        flags = self.parse(argv, f"runners follow --rnns, and {hint}")
        if flags.list:
            from ..runners._output.results import runner_table

            print(runner_table())
            self.exit()
        with self.usage_errors():
            if flags.fuser == "old" and flags.executor in ("profiling", "simple"):
                raise ValueError(f"--fuser old needs --executor legacy, not {flags.executor}")
            if flags.cuda_pointwise_loop_level not in (None, 2, 3):
                raise ValueError(f"--cuda-pointwise-loop-level is {flags.cuda_pointwise_loop_level}; expected 2 or 3")
            if not self._sweeps and (swept := [option for option in flags.option if "," in option]):
                raise ValueError(f"--option {swept[0]}: only bench takes several values")
            if flags.csv:
                check_writable(flags.csv)
                check_not_saved_run("--csv", flags.csv)
        return flags

    def save(self, frame: "pd.DataFrame", path: Path) -> None:
        """If the file cannot be written after all, the rows go to stderr and the exit status is 1."""
        from ..runners._data.csv import write_csv

        try:
            write_csv(frame, path)
        except OSError as error:
            rows = frame.to_csv(index=False)
            self.exit(1, f"{rows}{self.command}: cannot write {path}: {error.strerror}; its rows are above\n")


def needs_workers(flags: argparse.Namespace) -> bool:
    """From bench's flags."""
    is_crossed = any(len(set(getattr(flags, name) or [])) > 1 for name in ("dtype", *SIZES))
    is_crossed = is_crossed or any("," in option for option in flags.option)
    return is_crossed or any([flags.cases, flags.save, flags.timeout, flags.gpus, flags.slurm])


def parse_device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]*))?", text):
        raise ValueError("expected cpu, cuda or cuda:N")
    return text
