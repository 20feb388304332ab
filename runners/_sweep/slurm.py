"""Runs tasks as a Slurm job array, and collects the results from a folder that the nodes share.

Jobs are followed through squeue, since submitit asks sacct, which a cluster without accounting lacks.
"""

import contextlib
import io
import json
import math
import os
import secrets
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .._data.saved import Record, read_records
from .cluster import Cluster, SlurmError, ask
from .slurm_job import run_share
from .supervisor import import_path
from .task import Settings, Task, Tell

_NAME_FILE = "job-name"
_POLL_SECONDS = 0.5
_LONGEST_QUEUE_POLL = 30
_PATIENCE_SECONDS = 600  # with a controller that does not answer, or a job that does not end


class Refused(Exception):
    """Slurm did not take the jobs."""


class JobArray:
    def __init__(self, cluster: Cluster, saved: Path | None, notice: Tell) -> None:
        self._cluster, self._notice = cluster, notice
        self._name = f"fastrnn-{secrets.token_hex(6)}"
        # Beside the saved file, the next run finds it if this one is killed.
        self.folder = Path(f"{saved}.slurm" if saved else f"{self._name}.slurm").absolute()
        if "%" in str(self.folder) or not str(self.folder).isprintable():
            raise ValueError(
                f"Slurm cannot write its logs to {str(self.folder)!r}; use a path without % or line breaks"
            )
        self._offsets: dict[Path, int] = {}

    def leftovers(self) -> list[Record]:
        """Ends the jobs of an earlier run that was killed, and returns all that they finished. Raises ValueError."""
        try:
            if not self.folder.exists() or not any(self.folder.iterdir()):
                return []
            if not (self.folder / _NAME_FILE).is_file():
                raise ValueError(f"{self.folder} is in the way: the sweep needs that name for a folder of its own")
            name = (self.folder / _NAME_FILE).read_text()
            if name and _queued(name):
                self._notice("cancelling the jobs that an earlier run left behind")
                _cancel(name)
        except (SlurmError, OSError) as error:
            raise ValueError(f"cannot take over {self.folder}: {error}") from error
        return [record for path in sorted(self.folder.glob("*.jsonl")) for record in read_records(path)]

    def run(
        self, tasks: Sequence[Task], settings: Settings, finished: Callable[[Record], None], progress: Tell
    ) -> None:
        """Returns when no job is left. Raises Refused."""
        try:
            self._submit(tasks, settings)
            self._follow(len(tasks), finished, progress)
        except KeyboardInterrupt:
            self._notice("cancelling the jobs")
            try:
                _cancel(self._name)
            except SlurmError as error:
                self._notice(f"{error}; cancel them with: scancel --name {self._name}")
            raise
        except SlurmError as error:
            self._notice(f"{error}; the jobs named {self._name} may still be running")
        finally:
            for record in self._news():
                finished(record)

    def remove_folder(self) -> None:
        if (self.folder / _NAME_FILE).is_file():
            # The name goes last: a folder that has lost it would no longer be known as ours.
            shutil.rmtree(self.folder / "logs", ignore_errors=True)
            for path in self.folder.glob("*.jsonl"):
                path.unlink()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _submit(self, tasks: Sequence[Task], settings: Settings) -> None:
        import submitit

        count = min(self._cluster.jobs, len(tasks))
        paths = [self.folder / f"{self._name}-{job}.jsonl" for job in range(count)]
        try:
            self.folder.mkdir(exist_ok=True)
            (self.folder / _NAME_FILE).write_text(self._name)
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
                additional_parameters=self._cluster.sbatch_options(settings.device != "cpu"),
            )
            # Jobs sent from inside an allocation must not inherit its shape, but they need the user's own settings.
            own = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
            # submitit prints a refusal as well as raising it.
            with submitit.helpers.clean_env(), contextlib.redirect_stderr(io.StringIO()) as said:
                os.environ.update(own)
                jobs = executor.map_array(run_share, _deal(tasks, count), [settings] * count, paths)
        except (submitit.core.utils.FailedJobError, OSError) as error:
            if not any(self.folder.glob("*.jsonl")):
                self.remove_folder()
            cause = "; ".join(line for line in str(error).splitlines() if line.strip() and not line.startswith("Try "))
            raise Refused(f"cannot submit the jobs: {cause}") from error
        self._offsets = dict.fromkeys(paths, 0)
        for line in said.getvalue().splitlines():
            self._notice(line)
        self._notice(f"submitted Slurm job {jobs[0].job_id.partition('_')[0]}, an array of {count}; see {self.folder}")

    def _follow(self, expected: int, finished: Callable[[Record], None], progress: Tell) -> None:
        start = answered = time.monotonic()
        asked = -math.inf
        while True:
            for record in self._news():
                finished(record)
                expected -= 1
            now = time.monotonic()
            # The controller serves everyone, so a long sweep asks it seldom.
            if now - asked > (min((now - start) / 10, _LONGEST_QUEUE_POLL) if expected else 1):
                asked = now
                try:
                    states, answered = _queued(self._name), now
                except SlurmError:
                    if now - answered > _PATIENCE_SECONDS:
                        raise
                    progress("Slurm does not answer")
                else:
                    if not states:
                        return
                    progress(", ".join(f"{states.count(state)} {state.lower()}" for state in sorted(set(states))))
            time.sleep(_POLL_SECONDS)

    def _news(self) -> Iterator[Record]:
        """The whole lines that the jobs have added."""
        for path in self._offsets:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
                lines.seek(self._offsets[path])
                for line in lines:
                    try:
                        record = json.loads(line[: line.rindex(b"\n")])
                    except ValueError:  # not yet written, or not yet visible over the network
                        break
                    yield record
                    self._offsets[path] += len(line)


def _deal(tasks: Sequence[Task], count: int) -> list[list[Task]]:
    """In turn, family by family, so that each job gets cheap and costly ones."""
    ordered = sorted(tasks, key=lambda task: task.family)
    return [ordered[job::count] for job in range(count)]


def _queued(name: str) -> list[str]:
    """The state of each job that has not ended."""
    return ask("squeue", "--all", "--noheader", "--array", "--format=%T", f"--name={name}", f"--user={os.getuid()}")


def _cancel(name: str) -> None:
    ask("scancel", f"--name={name}", f"--user={os.getuid()}")
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _queued(name):
        if time.monotonic() > deadline:
            raise SlurmError(f"the jobs named {name} were cancelled, but do not end")
        time.sleep(_POLL_SECONDS)
