"""Verifies runners, then times them against their family's control in interleaved rounds."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial

import torch
from tqdm import tqdm

from . import _command_line, _sweep_flags
from .factory._family import parse_count, parse_positive
from .runners._classic import BenchResult, as_json, separated, trainbench
from .runners._environment import commit
from .runners._outcome import FAILURES
from .runners._rounds import Sampling
from .runners._saved import Record
from .runners._sweep.cases_file import read_cases
from .runners._sweep.grid import Row
from .runners._sweep.measure import frame_of, outcomes_of
from .runners._sweep.plan import Plan
from .runners._sweep.run import Run
from .runners._sweep.slurm import Refused
from .runners._sweep.task import Settings
from .runners._tables import notes, result_table

__all__ = ["BenchResult", "main", "trainbench"]

_DEFAULT_RUNNERS = [
    *("cudnn", "aten", "jit", "jit_premul", "jit_premul_bias", "jit_simple", "jit_multilayer", "py", "fused"),
    *("hgru", "gla"),
]


def _parser() -> _command_line.Parser:
    parser = _command_line.Parser("bench", __doc__, _DEFAULT_RUNNERS, sweeps=True)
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
    _sweep_flags.add_to(parser)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    flags = parser.read_flags(argv)
    with parser.refusing():
        place = _sweep_flags.place(flags)
        plan = parser.plan(flags, place.device, place.has_tf32, read_cases(flags.cases) if flags.cases else [Row()])
        _sweep_flags.check(flags, plan)
    command = shlex.join(["python", "-m", "fastrnn.bench", *(sys.argv[1:] if argv is None else argv)])
    settings = Settings(
        parser.selection(flags),
        str(place.device),
        asdict(Sampling(flags.warmup, flags.nloops, flags.budget)),
        asdict(_command_line.script_settings(flags)),
        inference=flags.inference,
        verified=not flags.no_verify,
        timeout=flags.timeout,
        threads=None if place.cluster else torch.get_num_threads(),
        cluster=place.cluster.hardware if place.cluster else None,
        provenance={"commit": commit(), "command": command} if flags.save else {},
    )

    def notice(message: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            parser.notice(message)

    with parser.refusing():
        run = Run(plan, settings, notice, flags.save, flags.gpus, place.cluster)
    for message in plan.notices:
        notice(message)
    try:
        if _sweep_flags.needs_workers(flags):
            run.in_workers()
        else:
            run.in_this_process()
    except Refused as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        # The CSV stays as it was: it may hold a whole earlier sweep.
        if run.records and not flags.print_json:
            print(result_table(frame_of(run.records.values())), flush=True)
        _tell_what_is_missing(parser, flags, plan, run)
        raise

    failed = _write_results(parser, flags, plan, run.records) if run.records else False
    _tell_what_is_missing(parser, flags, plan, run)
    return int(bool(failed or run.unfinished or run.unsaved))


def _write_results(
    parser: _command_line.Parser, flags: argparse.Namespace, plan: Plan, records: dict[str, Record]
) -> bool:
    """Returns whether a runner failed."""
    frame = frame_of(records.values())
    if flags.verbose:
        sys.stderr.writelines(trace for record in records.values() for trace in record["tracebacks"])
    if flags.print_json or flags.sep is not None:
        contests = [(plan.contests[task.family], task.label) for task in plan.tasks if task.label in records]
        results = [(contest, outcomes_of(contest, records[label])) for contest, label in contests]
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
    return bool(frame["status"].isin([*FAILURES, "timeout"]).any())


def _tell_what_is_missing(parser: _command_line.Parser, flags: argparse.Namespace, plan: Plan, run: Run) -> None:
    if run.unsaved:
        parser.notice(f"{run.unsaved} of the finished cases could not be saved to {flags.save}")
    if run.unfinished and _sweep_flags.needs_workers(flags):
        advice = "the same command runs them" if flags.save else "with --save, running again would resume"
        parser.notice(f"{run.unfinished} of the {len(plan.tasks)} cases did not finish, and have no rows; {advice}")


if __name__ == "__main__":
    _command_line.run(main)
