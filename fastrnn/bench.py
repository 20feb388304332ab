"""Verifies runners, then times them against their family's control in interleaved rounds."""

import itertools
import sys
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from . import _command_line
from .factory._family import parse_count, parse_positive
from .runners._benchmark import benchmark_contest, steps
from .runners._classic import BenchResult, as_json, separated, trainbench
from .runners._frames import result_frame
from .runners._outcome import FAILURES
from .runners._rounds import Sampling
from .runners._tables import notes, result_table

__all__ = ["BenchResult", "main", "trainbench"]

_DEFAULT_RUNNERS = [
    *("cudnn", "aten", "jit", "jit_premul", "jit_premul_bias", "jit_simple", "jit_multilayer", "py", "fused"),
    *("hgru", "gla"),
]


def _parser() -> _command_line.Parser:
    parser = _command_line.Parser("bench", __doc__, _DEFAULT_RUNNERS)
    defaults = Sampling()
    parser.flag(
        "--warmup", partial(parse_count, least=0), default=defaults.warmup, metavar="N", help="default: %(default)s"
    )
    parser.flag("--nloops", parse_count, metavar="N", help="a fixed count of rounds, in place of --budget")
    parser.flag(
        "--budget",
        parse_positive,
        default=defaults.budget,
        metavar="SECONDS",
        help="for a family (default: %(default)s)",
    )
    parser.flag("--inference", action="store_true", help="times forward alone, without autograd")
    parser.flag("--no-verify", action="store_true", help="skips verification; rows have status unverified")
    parser.flag("--sep", metavar="S", help="prints fastrnns' seven columns to stderr in place of the table")
    parser.choice("--print-json", ["oss", "pep"], nargs="?", const="oss", help="prints only JSON to stdout")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags, contests = parser.read(argv)
    sampling = Sampling(flags.warmup, flags.nloops, flags.budget)

    look = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
    bar = tqdm(total=sum(map(steps, contests)), leave=False, disable=None, bar_format=look)
    started = itertools.count()

    def progress(activity: str) -> None:
        bar.n = next(started)
        bar.set_description_str(activity)

    with bar, _command_line.script_settings(flags).applied():
        results = [
            (contest, benchmark_contest(contest, sampling, flags.inference, not flags.no_verify, progress))
            for contest in contests
        ]
    outcomes = [outcome for _, outcomes in results for outcome in outcomes]
    frame = result_frame(results, flags.inference)

    if flags.verbose:
        sys.stderr.writelines(outcome.traceback for outcome in outcomes)
    if flags.print_json or flags.sep is not None:
        # Neither format has a place for a status.
        sys.stderr.writelines(f"{line}\n" for line in notes(frame))
        if flags.sep is not None:
            print(separated(results, flags.sep), file=sys.stderr)
        if flags.print_json:
            print(as_json(results, flags.print_json))
    else:
        print(result_table(frame), flush=True)
    if flags.csv:
        parser.save(frame, flags.csv)
    return int(any(outcome.status in FAILURES for outcome in outcomes))


if __name__ == "__main__":
    _command_line.run(main)
