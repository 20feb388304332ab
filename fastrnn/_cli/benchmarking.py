"""What bench does with its flags: runs the cases, and writes their results."""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict

import pandas as pd
import torch
from tqdm import tqdm

from ..ops._runtime.tf32 import has_tf32, tf32_is_overridden
from ..runners._compat import as_json, separated
from ..runners._core.columns import FAILURES
from ..runners._core.outcome import Outcome
from ..runners._data.environment import commit
from ..runners._data.saved import Record
from ..runners._output.results import notes, result_table
from ..runners._sweep.cases import read_cases
from ..runners._sweep.measure import frame_of
from ..runners._sweep.plan import Plan
from ..runners._sweep.run import Run
from ..runners._sweep.save_file import SaveFile
from ..runners._sweep.slurm import Cluster, JobArray, SlurmError, find_cluster
from ..runners._sweep.task import Selection, Settings
from ..runners._timing.rounds import Sampling
from .flags import CNNS, SLURM_JOBS, Parser, needs_workers
from .planning import local_device, plan_of, script_settings, selection_of


def run_bench(parser: Parser, flags: argparse.Namespace, arguments: Sequence[str]) -> int:
    """Returns the exit status."""

    def notice(message: str) -> None:
        with tqdm.external_write_mode(sys.stderr):
            parser.notice(message)

    with contextlib.ExitStack() as open_files:
        with parser.usage_errors():
            device, tf32, cluster = _hardware(flags)
            selection, left_out = _selection(parser, flags)
            plan = plan_of(flags, selection, device, tf32, read_cases(flags.cases, selection) if flags.cases else ())
            _check(flags, plan)
            command = shlex.join(["python", "-m", "fastrnn.bench", *arguments])
            settings = Settings(
                selection,
                str(device),
                asdict(Sampling(flags.warmup, flags.nloops, flags.budget)),
                asdict(script_settings(flags)),
                inference=flags.inference,
                verified=not flags.no_verify,
                timeout=flags.timeout,
                threads=None if cluster else torch.get_num_threads(),
                cluster=cluster.hardware if cluster else None,
                provenance={"commit": commit(), "command": command} if flags.save else {},
            )
            run = Run(plan, settings, notice, flags.gpus, JobArray(cluster, flags.save, notice) if cluster else None)
            if flags.save:
                run.resume(open_files.enter_context(contextlib.closing(SaveFile(flags.save, notice))))
        for message in [*plan.notices, *left_out]:
            notice(message)
        try:
            if needs_workers(flags):
                run.in_workers(run.unfinished)
            else:
                run.in_this_process()
        except SlurmError as error:
            parser.error(str(error))
        except KeyboardInterrupt:
            if run.records and not flags.print_json:  # The CSV stays as it was: it may hold a whole earlier sweep.
                print(result_table(frame_of(run.records.values())), flush=True)
            _tell_what_is_missing(parser, flags, plan, run)
            raise

    failed = _write_results(parser, flags, plan, run.records) if run.records else False
    _tell_what_is_missing(parser, flags, plan, run)
    return int(bool(failed or run.unfinished or run.unsaved))


def _hardware(flags: argparse.Namespace) -> tuple[torch.device, bool, Cluster | None]:
    """The device, whether it has tf32, and its cluster. Raises ValueError if the cases cannot run there."""
    if flags.slurm is not None:
        if not flags.slurm.strip():  # as from an unset shell variable
            raise ValueError("--slurm is empty; expected the name of a partition")
        if flags.gpus:
            raise ValueError("--gpus is for this machine; with --slurm each job gets one GPU")
        if flags.device not in (None, "cpu", "cuda"):
            raise ValueError(f"Slurm chooses each job's GPU, so use --device cuda in place of {flags.device}")
        cluster = find_cluster(flags.slurm, flags.slurm_option, flags.slurm_jobs or SLURM_JOBS)
        device = torch.device(flags.device or ("cuda" if cluster.has_gpus else "cpu"))
        # This machine may have no GPU to ask. A worker on one that lacks tf32 says so. Jobs inherit our variables.
        return device, device.type == "cuda" and not tf32_is_overridden(), cluster
    if flags.slurm_option or flags.slurm_jobs:
        raise ValueError(f"--slurm-{'option' if flags.slurm_option else 'jobs'} needs --slurm PARTITION")
    if flags.gpus and flags.device not in (None, "cuda"):
        raise ValueError(f"--gpus chooses the devices, so it cannot go with --device {flags.device}")
    if len(set(flags.gpus)) < len(flags.gpus):
        raise ValueError("--gpus names a GPU twice; two workers on one GPU would slow each other")
    devices = [local_device(f"cuda:{gpu}", "--gpus") for gpu in flags.gpus] or [local_device(flags.device)]
    return torch.device("cuda") if flags.gpus else devices[0], all(map(has_tf32, devices)), None


def _selection(parser: Parser, flags: argparse.Namespace) -> tuple[Selection, list[str]]:
    """Also a notice for each list of names that --group leaves out."""
    groups = flags.group or ["rnns", *([] if flags.cnns is None else ["cnns"])]
    names, defaults = {"rnns": flags.rnns, "cnns": flags.cnns or []}, {"rnns": parser.default_runners, "cnns": CNNS}
    named = [name for group in groups for name in names[group]]
    if flags.cell:
        defaults["rnns"] = ()
    implied = [name for group in groups if not names[group] for name in defaults[group]]
    unused = [f"--{name} is not used, as --group lacks {name}" for name in names if names[name] and name not in groups]
    return selection_of(flags, named, implied)._replace(versus=flags.versus), unused


def _check(flags: argparse.Namespace, plan: Plan) -> None:
    """Raises ValueError if the flags do not suit these cases."""
    if len(plan.tasks) > len({task.families for task in plan.tasks}) and (flags.print_json or flags.sep is not None):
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
    for row in frame[(frame["name"] == frame["versus"]) & (frame["status"] == "skipped")].head(1).itertuples():
        parser.notice(f"there are no speedups where {row.name}, the runner of --versus, is skipped: {row.note}")
    # What brought the oracle down may be a runner's stray write, so such a case must not pass for a verified one.
    return bool(frame["status"].isin(FAILURES).any()) or any("unverified" in record for record in records.values())


def _print_results(flags: argparse.Namespace, plan: Plan, records: dict[str, Record], frame: pd.DataFrame) -> None:
    if flags.verbose:
        sys.stderr.writelines(trace for record in records.values() for trace in record["tracebacks"])
    if not flags.print_json and flags.sep is None:
        return print(result_table(frame), flush=True)
    samples = {name: taken for record in records.values() for name, taken in record["samples"].items()}
    results = [
        (comparison, [Outcome(runner, samples=samples[runner.name]) for runner in comparison.runners])
        for comparison in plan.comparisons.values()
        if comparison.control.name in samples
    ]
    sys.stderr.writelines(f"{line}\n" for line in notes(frame))  # Neither format has a place for a status.
    if flags.sep is not None:
        print(separated(results, flags.sep), file=sys.stderr)
    if flags.print_json:
        print(as_json(results, flags.print_json))


def _tell_what_is_missing(parser: Parser, flags: argparse.Namespace, plan: Plan, run: Run) -> None:
    if run.unsaved:
        parser.notice(f"{run.unsaved} of the finished cases could not be saved to {flags.save}")
    if (missing := len(run.unfinished)) and needs_workers(flags):
        advice = "the same command runs them" if flags.save else "with --save, running again would resume"
        parser.notice(f"{missing} of the {len(plan.tasks)} cases did not finish, and have no rows; {advice}")
