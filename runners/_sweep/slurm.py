"""Runs tasks as a Slurm job array, and collects the results from a folder that the nodes share.

Jobs are followed through squeue, since submitit asks sacct, which a cluster without accounting lacks.
"""

import contextlib
import importlib.util
import io
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..._values import unknown_name
from .._data.files import replace_file
from .._data.saved import Record, encode, read_records
from .supervisor import Supervisor, import_path
from .task import Log, Settings, Task

_GPU_REQUESTS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "tres-per-task")
_SELECT_HARDWARE = (*_GPU_REQUESTS, "constraint", "nodelist", "exclude", "cpus-per-task", "cpus-per-gpu")
# A job is one process, found again by its name and its files.
_OURS = ("partition", "array", "job-name", "output", "error", "nodes", "ntasks", "ntasks-per-node", "wrap", "clusters")
# sbatch's variables beat a script's options. Each is named for its option, but for these.
_VARIABLES = {"array": "ARRAY_INX", "time": "TIMELIMIT", "mem": "MEM_PER_NODE", "switches": "REQ_SWITCH"}
_VARIABLES |= {"bb": "BURST_BUFFER", "cpu-freq": "CPU_FREQ_REQ"}
_MEMORY_REQUESTS = ("mem", "mem-per-cpu", "mem-per-gpu")
# A job needs our environment, must outlive its warning, and is followed while it runs.
_NOT_INHERITED = (*_OURS, "export", "open-mode", "signal", "wait")
# These filter or redirect what the other commands list and cancel.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_", "SLURM_CLUSTERS")
_NAME_FILE = "job-name"
_SHORTEST_POLL, _LONGEST_POLL = 0.5, 30  # seconds
_PATIENCE_SECONDS = 600  # with a controller that does not answer, or a job that does not end


class SlurmError(ValueError):
    """Slurm refused, or did not answer."""


@dataclass(frozen=True)
class Cluster:
    partition: str
    options: Mapping[str, str | bool]  # sbatch's long options; True is one without a value
    jobs: int
    has_gpus: bool

    @property
    def hardware(self) -> dict[str, str]:
        chosen = {key: str(value) for key, value in self.options.items() if key in _SELECT_HARDWARE}
        return {"partition": self.partition, **chosen}

    def sbatch_options(self, on_gpu: bool) -> dict[str, str | bool]:
        lacks_gpu = on_gpu and not self.options.keys() & _GPU_REQUESTS
        return {**({"gres": "gpu:1"} if lacks_gpu else {}), **self.options}


def find_cluster(partition: str, options: Sequence[str], jobs: int) -> Cluster:
    """Raises ValueError if jobs cannot be sent there."""
    parsed = dict(map(_parse_option, options))
    # As options, these count toward the hardware that a saved case ran on, and toward the request for a GPU.
    inherited = _inherited(parsed)
    parsed |= {key: value for key in _SELECT_HARDWARE if (value := inherited.get(_variable(key)))}
    if missing := [name for name in ("sinfo", "sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
        raise ValueError(f"--slurm needs Slurm's commands, and {missing[0]} is not on the PATH")
    if importlib.util.find_spec("submitit") is None:
        raise ValueError("--slurm needs submitit: pip install submitit")
    listed = [line.split(maxsplit=1) for line in _ask("sinfo", "--all", "--noheader", "--format=%R %G")]
    names, known = partition.split(","), [name for name, _ in listed]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(unknown_name("Slurm partition", unknown[0], known))
    return Cluster(partition, parsed, jobs, any(name in names and "gpu" in resources for name, resources in listed))


def _parse_option(option: str) -> tuple[str, str | bool]:
    """The options become lines of a shell script. submitit quotes the values, but a line break would end the line."""
    match = re.fullmatch(r"(?:--)?([a-z][a-z0-9_-]+)(?:=(.+))?", option)
    if not match or not option.isprintable():
        raise ValueError(f"--slurm-option {option!r} is not KEY=VALUE or KEY, with a long option of sbatch as the key")
    if (key := match[1].replace("_", "-")) in _OURS:
        raise ValueError(f"--slurm-option cannot set {key}, as the sweep depends on its own setting")
    return key, match[2] or True


def _variable(option: str) -> str:
    return "SBATCH_" + _VARIABLES.get(option, option.upper().replace("-", "_"))


def _inherited(options: Collection[str]) -> dict[str, str]:
    """The user's own defaults for sbatch, such as an account, less those that would overrule us or these options."""
    rivals = [key for group in (_GPU_REQUESTS, _MEMORY_REQUESTS) if set(group) & set(options) for key in group]
    overruled = set(map(_variable, (*_NOT_INHERITED, *options, *rivals)))
    own = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
    return {name: value for name, value in own.items() if name not in overruled}


class JobArray:
    def __init__(self, cluster: Cluster, saved: Path | None, notice: Log) -> None:
        self._cluster, self._notice, self._name = cluster, notice, f"fastrnn-{secrets.token_hex(6)}"
        # Beside the saved file, the next run finds it if this one is killed.
        self.folder = Path(f"{saved or self._name}.slurm").absolute()
        if "%" in (text := str(self.folder)) or not text.isprintable():
            raise ValueError(f"Slurm cannot write its logs to {text!r}; use a path without % or line breaks")

    def leftovers(self) -> list[Record]:
        """Ends the jobs of an earlier run that was killed, and returns all that they finished. Raises ValueError."""
        try:
            if not self.folder.exists() or not any(self.folder.iterdir()):
                return []
            if not (self.folder / _NAME_FILE).is_file():
                raise ValueError(f"{self.folder} is in the way: the sweep needs that name for a folder of its own")
            if (name := (self.folder / _NAME_FILE).read_text()) and _queued(name):
                self._notice("cancelling the jobs that an earlier run left behind")
                _cancel(name)
        except (SlurmError, OSError) as error:
            raise ValueError(f"cannot take over {self.folder}: {error}") from error
        return [record for path in sorted(self.folder.rglob("*.jsonl")) for record in read_records(path)]

    def run(self, tasks: Sequence[Task], settings: Settings, finished: Callable[[Record], None], progress: Log) -> None:
        """Returns when no job is left. Raises SlurmError if the jobs are refused."""
        collected: set[Path] = set()

        def collect() -> bool:
            for path in sorted(set(self.folder.glob(f"{self._name}-*/*.jsonl")) - collected):
                with contextlib.suppress(ValueError):  # It may not yet be visible over the network.
                    (record,) = read_records(path)
                    collected.add(path)
                    finished(record)
            return len(collected) == len(tasks)

        try:
            self._submit(tasks, settings)
            self._follow(collect, progress)
        except KeyboardInterrupt:
            self._notice("cancelling the jobs")
            try:
                _cancel(self._name)
            except SlurmError as error:
                self._notice(f"{error}; cancel them with: scancel --name {self._name}")
            raise
        finally:
            collect()

    def remove_folder(self) -> None:
        if (self.folder / _NAME_FILE).is_file():
            for ours in self.folder / "logs", *self.folder.glob("fastrnn-*/"):
                shutil.rmtree(ours, ignore_errors=True)
            with contextlib.suppress(OSError):
                if len(list(self.folder.iterdir())) == 1:  # Anything else there is the user's.
                    (self.folder / _NAME_FILE).unlink()
                    self.folder.rmdir()

    def _claim_folder(self) -> None:
        """By the name, the next run knows the folder as ours, and finds the jobs."""
        self.folder.mkdir(exist_ok=True)
        replace_file(self.folder / _NAME_FILE, self._name.encode())

    def _submit(self, tasks: Sequence[Task], settings: Settings) -> None:
        import submitit

        # Dealt in turn, family by family, so that each job gets cheap and costly ones.
        count, ordered = min(self._cluster.jobs, len(tasks)), sorted(tasks, key=lambda task: task.families)
        shares = [ordered[job::count] for job in range(count)]
        folders = [self.folder / f"{self._name}-{job}" for job in range(count)]
        options = self._cluster.sbatch_options(settings.device != "cpu")
        try:
            self._claim_folder()
            executor = submitit.SlurmExecutor(self.folder / "logs")
            executor.update_parameters(
                job_name=self._name,
                partition=self._cluster.partition,
                ntasks_per_node=1,
                time=None,  # the partition's own limit, in place of submitit's five minutes
                wckey=None,
                signal_delay_s=0,
                stderr_to_stdout=True,
                setup=[f"export PYTHONPATH={shlex.quote(import_path())}"],
                additional_parameters=options,
            )
            # Jobs sent from inside an allocation must not inherit its shape, but they need the user's own settings.
            own = _inherited(options)
            # submitit prints a refusal as well as raising it.
            with submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()) as said:
                os.environ.update(own)
                jobs = executor.map_array(run_job, shares, [settings] * count, folders)
        except (submitit.core.utils.FailedJobError, OSError) as error:
            if not any(self.folder.rglob("*.jsonl")):
                self.remove_folder()
            cause = "; ".join(line for line in str(error).splitlines() if line.strip() and not line.startswith("Try "))
            raise SlurmError(f"cannot submit the jobs: {cause}") from error
        for line in said.getvalue().splitlines():
            self._notice(line)
        self._notice(f"submitted Slurm job {jobs[0].job_id.partition('_')[0]}, an array of {count}; see {self.folder}")

    def _follow(self, collect: Callable[[], bool], progress: Log) -> None:
        start = answered = time.monotonic()
        while True:
            try:
                states, answered = _queued(self._name), time.monotonic()
            except SlurmError as error:
                if time.monotonic() - answered > _PATIENCE_SECONDS:
                    return self._notice(f"{error}; the jobs named {self._name} may still be running")
                states = ["unknown, as Slurm does not answer"]
            if not states:
                return
            if not (self.folder / _NAME_FILE).exists():
                with contextlib.suppress(OSError):
                    self._claim_folder()
            progress(", ".join(f"{states.count(state)} {state.lower()}" for state in sorted(set(states))))
            # The controller serves everyone, so a long sweep asks it seldom.
            time.sleep(_SHORTEST_POLL + (0 if collect() else min((time.monotonic() - start) / 10, _LONGEST_POLL)))


def run_job(tasks: Sequence[Task], settings: Settings, folder: Path) -> None:
    """Each case gets a file as it ends, so that a cancelled job keeps those, and one that is requeued skips them."""
    # Slurm signals the worker too. If this process lived on, as submitit has it, it would blame a runner for that.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # the warning before the time limit; workers inherit this
    log = partial(print, file=sys.stderr)
    lines: dict[Path, bytes] = {}
    with contextlib.closing(Supervisor(settings, log, log)) as worker:
        for index, task in enumerate(tasks):
            if not (path := folder / f"{index:06}.jsonl").exists():
                lines[path] = encode(worker.measure(task))
            try:  # Also those that a full disk refused earlier, or that were deleted since.
                folder.mkdir(parents=True, exist_ok=True)
                for path in lines.keys() - folder.iterdir():
                    replace_file(path, lines[path])
            except OSError as error:
                log(f"cannot save to {folder}: {error.strerror}; trying again after each case")


def _ask(*command: str) -> list[str]:
    """The lines that one of Slurm's commands prints."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=120, env=unfiltered)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from error
    if answer.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(answer.stderr.split())}")
    return answer.stdout.splitlines()


def _queued(name: str) -> list[str]:
    """The state of each job that has not ended."""
    return _ask("squeue", "--all", "--noheader", "--array", "--format=%T", f"--name={name}", f"--user={os.getuid()}")


def _cancel(name: str) -> None:
    _ask("scancel", f"--name={name}", f"--user={os.getuid()}")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _queued(name):
        if time.monotonic() > deadline:
            raise SlurmError(f"the jobs named {name} were cancelled, but do not end")
        time.sleep(_SHORTEST_POLL)
