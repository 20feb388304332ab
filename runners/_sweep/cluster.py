"""A Slurm partition, the options for its jobs, and Slurm's own commands."""

import importlib.util
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..._values import unknown_name

_GPU_REQUESTS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "tres-per-task")
_SELECT_HARDWARE = (*_GPU_REQUESTS, "constraint", "nodelist", "exclude", "cpus-per-task", "cpus-per-gpu")
# A job is one process, found again by its name and its files.
_OURS = ("partition", "array", "job-name", "output", "error", "nodes", "ntasks", "ntasks-per-node", "wrap", "clusters")
_ANSWER_SECONDS = 120


class SlurmError(Exception):
    pass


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
    if missing := [name for name in ("sinfo", "sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
        raise ValueError(f"--slurm needs Slurm's commands, and {missing[0]} is not on the PATH")
    if importlib.util.find_spec("submitit") is None:
        raise ValueError("--slurm needs submitit: pip install submitit")
    try:
        listed = [line.split(maxsplit=1) for line in ask("sinfo", "--all", "--noheader", "--format=%R %G")]
    except SlurmError as error:
        raise ValueError(str(error)) from error
    names, known = partition.split(","), [name for name, _ in listed]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(unknown_name("Slurm partition", unknown[0], known))
    return Cluster(partition, parsed, jobs, any(name in names and "gpu" in resources for name, resources in listed))


def ask(*command: str) -> list[str]:
    """The lines that one of Slurm's commands prints."""
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=_ANSWER_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmError(f"{command[0]} failed: {error}") from error
    if answer.returncode:
        raise SlurmError(f"{command[0]} failed: {' '.join(answer.stderr.split())}")
    return answer.stdout.splitlines()


def _parse_option(option: str) -> tuple[str, str | bool]:
    """The options become lines of a shell script. submitit quotes the values, but a line break would end the line."""
    match = re.fullmatch(r"(?:--)?([a-z][a-z0-9_-]+)(?:=(.+))?", option)
    if not match or not option.isprintable():
        raise ValueError(f"--slurm-option {option!r} is not KEY=VALUE or KEY, with a long option of sbatch as the key")
    key = match[1].replace("_", "-")
    if key in _OURS:
        raise ValueError(f"--slurm-option cannot set {key}, as the sweep depends on its own setting")
    return key, match[2] or True
