"""What bench does with its flags: runs the cases, and writes their results."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd
import torch
from tqdm import tqdm

from .._defaults import CNNS
from ..runners._compat import as_json, separated
from ..runners._core.columns import FAILURES
from ..runners._data.environment import commit
from ..runners._data.saved import Record
from ..runners._output.results import notes, result_table
from ..runners._sweep.cases_file import read_cases
from ..runners._sweep.grid import Row
from ..runners._sweep.measure import frame_of, outcomes_of
from ..runners._sweep.plan import Plan
from ..runners._sweep.run import Run
from ..runners._sweep.slurm import Refused
from ..runners._sweep.task import Selection, Settings
from ..runners._timing.rounds import Sampling
from .flags import Parser
from .planning import place_of, plan_of, script_settings, selection_of
from .sweep_flags import needs_workers


def carry_out(parser: Parser, flags: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Returns the exit status."""
    with parser.refusing():
        place = place_of(flags)
        selection, left_out = _chosen(parser, flags)
        rows = read_cases(flags.cases) if flags.cases else [Row()]
        plan = plan_of(flags, selection, place.device, place.has_tf32, rows)
        _check(flags, plan)
    command = shlex.join(["python", "-m", "fastrnn.bench", *arguments])
    settings = Settings(
        selection,
        str(place.device),
        asdict(Sampling(flags.warmup, flags.nloops, flags.budget)),
        asdict(script_settings(flags)),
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
    for message in [*plan.notices, *left_out]:
        notice(message)
    try:
        if needs_workers(flags):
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


def _chosen(parser: Parser, flags: argparse.Namespace) -> tuple[Selection, list[str]]:
    """Also a notice for each list of names that --group leaves out."""
    groups = flags.group or ["rnns", *([] if flags.cnns is None else ["cnns"])]
    names = {"rnns": flags.rnns, "cnns": flags.cnns or []}
    defaults = {"rnns": parser.default_runners, "cnns": CNNS}
    named = [name for group in groups for name in names[group]]
    implied = [name for group in groups if not names[group] for name in defaults[group]]
    left_out = [group for group in names if names[group] and group not in groups]
    return selection_of(flags, named, implied), [
        f"--{group} is not used, as --group lacks {group}" for group in left_out
    ]


def _check(flags: argparse.Namespace, plan: Plan) -> None:
    """Raises ValueError if the flags do not suit these cases."""
    if len(plan.tasks) > len(plan.comparisons) and (flags.print_json or flags.sep is not None):
        flag = "--print-json" if flags.print_json else "--sep"
        raise ValueError(f"{flag} has no place for the sizes, so it takes one case; for a sweep use --csv or --save")
    if needs_workers(flags) and (names := plan.script_runners):
        raise ValueError(
            f"{names[0]} is in nn_runners only in this process, and sweeps, --save and --timeout run in others; "
            f"name it as --rnns {names[0]}=FILE.py:CREATOR"
        )


def _write_results(parser: Parser, flags: argparse.Namespace, plan: Plan, records: dict[str, Record]) -> bool:
    """Returns whether a runner or its verification failed."""
    frame = frame_of(records.values())
    try:
        _print_results(flags, plan, records, frame)
    finally:  # The terminal or the pipe may be gone by the end of a long run.
        if flags.csv:
            parser.save(frame, flags.csv)
    # What brought the oracle down may be a runner's stray write, so such a case must not pass for a verified one.
    return bool(frame["status"].isin(FAILURES).any()) or any("unverified" in record for record in records.values())


def _print_results(flags: argparse.Namespace, plan: Plan, records: dict[str, Record], frame: pd.DataFrame) -> None:
    if flags.verbose:
        sys.stderr.writelines(trace for record in records.values() for trace in record["tracebacks"])
    if flags.print_json or flags.sep is not None:
        comparisons = [(plan.comparisons[task.family], task.label) for task in plan.tasks if task.label in records]
        results = [(comparison, outcomes_of(comparison, records[label])) for comparison, label in comparisons]
        # Neither format has a place for a status.
        sys.stderr.writelines(f"{line}\n" for line in notes(frame))
        if flags.sep is not None:
            print(separated(results, flags.sep), file=sys.stderr)
        if flags.print_json:
            print(as_json(results, flags.print_json))
    else:
        print(result_table(frame), flush=True)


def _tell_what_is_missing(parser: Parser, flags: argparse.Namespace, plan: Plan, run: Run) -> None:
    if run.unsaved:
        parser.notice(f"{run.unsaved} of the finished cases could not be saved to {flags.save}")
    if run.unfinished and needs_workers(flags):
        advice = "the same command runs them" if flags.save else "with --save, running again would resume"
        parser.notice(f"{run.unfinished} of the {len(plan.tasks)} cases did not finish, and have no rows; {advice}")
