"""Turns saved or exported results into tables and plots, and compares them with a baseline."""

import math
import traceback
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ._cli.parser import PlainParser, run
from .runners._core.columns import CHOICES
from .runners._data.files import replace_file

__all__ = ["main"]

_OUTPUTS = {
    "csv": "writes every phase and clock",
    "markdown": "writes the table as Markdown",
    "latex": "writes the table for booktabs",
    "plot": "draws to a .pdf, .png or .svg file",
}


def _parser() -> PlainParser:
    parser = PlainParser("report", __doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="from bench --save or --csv")
    for name, purpose in _OUTPUTS.items():
        parser.flag(f"--{name}", type=Path, metavar="FILE", help=purpose)
    parser.choice("--phase", CHOICES["phase"], help="default: train, or inference if there is no train")
    parser.choice("--clock", CHOICES["clock"], help="default: wall")
    several = partial(parser.flag, nargs="+", action="extend", default=[])
    several("--where", metavar="COLUMN=VALUE", help="keeps the rows with this value, or with any of A,B")
    parser.flag("--x", metavar="COLUMN", help="goes across the plot and the table")
    figures = "time (the default), speedup, memory, throughput, or a column such as first_call_ms"
    parser.flag("--y", default="time", metavar="COLUMN", help=f"for the plot and the --x table: {figures}")
    parser.flag("--one-panel", action="store_true", help="plots all runners on one pair of axes")
    several("--label", metavar="NAME=TEXT", help="shows TEXT for a runner, family, column or hardware")
    several("--control", metavar="NAME", help="takes its family's speedups again from the saved rounds")
    parser.flag("--versus", metavar="NAME", help="takes every speedup over this runner, whatever its family")
    parser.flag("--baseline", type=Path, metavar="FILE", help="an earlier run to compare with")
    parser.flag("--fail-slower", _parse_percent, metavar="PERCENT", help="exits 1 on a regression beyond this")
    parser.choice("--judge", ["time", "speedup"], help="default: time on the baseline's machine, else speedup")
    parser.flag("--strict", action="store_true", help="with --fail-slower, fails unclear rows too")
    parser.flag("--verbose", action="store_true", help="shows tracebacks")
    return parser


def _parse_percent(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise ValueError("expected a percentage of at least 0, such as 5")
    return percent


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.parse(argv, "put the files together, before the flags")
    if not flags.files:
        parser.error("expected a FILE from bench --save or --csv, before the flags")
    if not flags.baseline and (flags.fail_slower is not None or flags.judge):
        parser.error(f"{'--judge' if flags.judge else '--fail-slower'} needs --baseline FILE")
    if flags.strict and flags.fail_slower is None:
        parser.error("--strict needs --fail-slower PERCENT")
    from .runners._report.request import make_report

    flags.outputs = outputs = {name: path for name in _OUTPUTS if (path := getattr(flags, name))}
    try:
        report = make_report(flags)
    except ValueError as error:
        if flags.verbose:
            traceback.print_exc()
        parser.error(str(error))

    print(report.text, end="", flush=True)
    has_failed = report.has_regressed
    for name, content in report.files.items():
        try:
            replace_file(outputs[name], content)
        except OSError as error:
            parser.notice(f"cannot write {outputs[name]}: {error.strerror}")
            has_failed = True
    for notice in report.notices:
        parser.notice(notice)
    return int(has_failed)


if __name__ == "__main__":
    run(main)
