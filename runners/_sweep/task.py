"""The plain data that passes between a sweep's processes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Log = Callable[[str], None]


class CaseSpec(NamedTuple):
    """A case as the user gave it, before each family takes the sizes and options that it uses."""

    values: Mapping[str, Any]  # sizes, dtype and seed
    options: tuple[str, ...] = ()  # KEY=VALUE
    origin: str = ""  # its line of a cases file, as the start of a message


class Failure(NamedTuple):
    """Why a process could not finish a task."""

    runner: str | None  # None if no runner was at work
    status: str
    note: str
    traceback: str = ""

    @classmethod
    def timeout(cls, runner: str | None, seconds: float | None) -> "Failure":
        return cls(runner, "timeout", f"ran past --timeout {seconds:g}")


@dataclass(frozen=True)
class Task:
    """What is timed in the same rounds, and saved on one line."""

    label: str  # tells it from every other case, also in a saved file
    families: tuple[str, ...]  # several only with --versus
    runners: tuple[str, ...]
    spec: CaseSpec
    # What earlier attempts at it have shown.
    failed: Mapping[str, Failure] = field(default_factory=dict)  # by runner; these are left out
    unverified: str = ""  # why verification had to be given up, if so
    is_retry: bool = False


class Selection(NamedTuple):
    """The names that `select` takes. Runners do not pickle, so each worker looks them up again."""

    names: tuple[str, ...]
    implied: tuple[str, ...]
    controls: tuple[str, ...]
    versus: str | None = None
    cells: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    """What all the tasks of a run share."""

    selection: Selection
    device: str
    sampling: Mapping[str, Any]  # the fields of Sampling
    script: Mapping[str, Any]  # and of ScriptSettings
    inference: bool = False
    verified: bool = True
    timeout: float | None = None
    threads: int | None = None  # None leaves the choice to the worker's torch
    cluster: Mapping[str, str] | None = None  # under Slurm, what selects the hardware
    provenance: Mapping[str, str | None] = field(default_factory=dict)
