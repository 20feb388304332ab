"""Verifies runners, then times them against their family's control in interleaved rounds."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from ._cli import flags as _command_line
from ._cli import sweep_flags as _sweep_flags
from ._defaults import BUDGET_SECONDS, CNNS, WARM_CALL
from ._lazy import lazy_names
from ._values import parse_count, parse_positive

if TYPE_CHECKING:
    from .runners._compat import BenchResult, trainbench

__all__ = ["BenchResult", "main", "trainbench"]
__getattr__, __dir__ = lazy_names(globals(), {".runners._compat": ["BenchResult", "trainbench"]})

_DEFAULT_RUNNERS = [
    *("cudnn", "aten", "jit", "jit_premul", "jit_premul_bias", "jit_simple", "jit_multilayer", "py", "fused"),
    *("hgru", "gla"),
]


def _parser() -> _command_line.Parser:
    parser = _command_line.Parser("bench", __doc__, _DEFAULT_RUNNERS, sweeps=True)
    parser.choice("--group", ["rnns", "cnns"], nargs="+", help="what to run (default: rnns, and cnns with --cnns)")
    parser.choice("--cnns", CNNS, nargs="*", help="the ResNets to time (default: all)")
    parser.flag("--warmup", partial(parse_count, least=0), default=WARM_CALL, metavar="N", help="default: %(default)s")
    parser.flag("--nloops", parse_count, metavar="N", help="a fixed count of rounds, in place of --budget")
    parser.flag(
        "--budget",
        parse_positive,
        default=BUDGET_SECONDS,
        metavar="SECONDS",
        help="for a family (default: %(default)s)",
    )
    parser.flag("--inference", action="store_true", help="times forward alone, without autograd")
    parser.flag("--no-verify", action="store_true", help="skips verification; rows have status unverified")
    parser.flag("--sep", metavar="S", help="prints fastrnns' seven columns to stderr in place of the table")
    parser.choice("--print-json", ["oss", "pep"], nargs="?", const="oss", help="prints only JSON to stdout")
    _sweep_flags.add_to(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.read(argv)
    with parser.refusing():
        _sweep_flags.check(flags)
    from ._cli.benchmarking import carry_out

    return carry_out(parser, flags, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    _command_line.run(main)
