"""The rows of one phase and clock that a table or plot shows, in order, and the words that describe them."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..._values import unknown_name
from .._core.columns import CHOICES, NUMBERS, SIZES, SPEEDUP, TIME
from .cases import Run
from .caveats import find_best


class Measure(NamedTuple):
    columns: list[str]  # of its value and its interval
    title: str


_NO_INTERVAL = ["_no_low", "_no_high"]
MEASURES = {
    "time": Measure(TIME, "time (ms)"),
    "speedup": Measure(SPEEDUP, "speedup"),
    "tokens_per_s": Measure(["tokens_per_s", "_tokens_low", "_tokens_high"], "tokens per second"),
    "peak_mib": Measure(["peak_mib", *_NO_INTERVAL], "peak MiB"),
    "first_call_ms": Measure(["first_call_ms", *_NO_INTERVAL], "first call (ms)"),
    "mean_ms": Measure(["mean_ms", *_NO_INTERVAL], "mean time (ms)"),
    "std_ms": Measure(["std_ms", *_NO_INTERVAL], "standard deviation (ms)"),
    "roofline": Measure(["roofline", *_NO_INTERVAL], "share of the roofline"),
    "max_error": Measure(["max_error", *_NO_INTERVAL], "largest relative error"),
}
_ALIASES = {"median_ms": "time", "memory": "peak_mib", "throughput": "tokens_per_s"}
VERSIONS = {"torch": "PyTorch", "cuda": "CUDA", "cudnn": "cuDNN", "triton": "Triton"}
_STAND_INS = {"ATen": "ATen", "oneDNN": "oneDNN", "MIOpen": "MIOpen", "pytorch (cpu)": "CPU path"}


@dataclass
class View:
    rows: pd.DataFrame  # with `_best`
    run: Run
    varying: list[str]
    labels: dict[str, str]

    def label(self, name: str) -> str:
        return self.labels.get(name, name)

    def shown(self, cells: pd.Series) -> list[str]:
        return list(map(self.label, texts(cells)))

    def runner_names(self, rows: pd.DataFrame) -> list[str]:
        """For where no backend is shown. On a CPU, "cudnn" alone would name a library that did not run."""
        stand_ins = [f" ({_STAND_INS[backend]})" if backend in _STAND_INS else "" for backend in rows["backend"]]
        return [name + stand_in for name, stand_in in zip(self.shown(rows["name"]), stand_ins, strict=True)]

    def title(self, measure: str, rows: pd.DataFrame) -> str:
        if measure != "speedup":
            return self.labels.get(MEASURES[measure].columns[0], MEASURES[measure].title)
        names = distinct_texts(rows.loc[rows["speedup"].notna(), "control"])
        return f"{self.label('speedup')} over {' or '.join(map(self.label, names)) or 'the control'}"

    @property
    def names_families(self) -> bool:
        """Runners that are all measured against one need no family to tell them apart, unless they share a name."""
        return self.rows["_group"].nunique() > 1 or share_a_name(self.rows)

    @property
    def timing(self) -> str:
        phase, clock = self.rows[["phase", "clock"]].iloc[0]
        return f"{phase.replace('train', 'forward plus backward')}, {clock} clock"

    @property
    def setting(self) -> str:
        """The hardware, the libraries, and what all rows have in common."""
        machine = self._listed("hardware", " and ") or "Unknown hardware"
        on_cpu = (self.rows["device"] == "cpu").all()
        if on_cpu and (threads := self._listed("threads", " or ")):
            machine += f", {threads} thread{'s' * (threads != '1')}"
        libraries = [
            f"{title} {versions}"
            for name, title in VERSIONS.items()
            if (versions := self._listed(name, " or ")) and (name == "torch" or not on_cpu)
        ]
        common = [
            value if name in ("dtype", "options") else f"{self.label(name)}={value}"
            for name in ["dtype", *SIZES, *self.run.options]
            if name not in self.varying and (value := self._listed(name, ""))
        ]
        return "; ".join(filter(None, [machine, ", ".join(libraries), ", ".join(common)]))

    def _listed(self, name: str, joint: str) -> str:
        return joint.join(map(self.label, distinct_texts(self.rows[name]))) if name in self.rows else ""


def where(frame: pd.DataFrame, conditions: Sequence[str]) -> pd.DataFrame:
    """Each is COLUMN=VALUE, or COLUMN=A,B for either. Naming a column again also means either."""
    allowed: dict[str, list[str]] = {}
    for condition in conditions:
        name, equals, value = condition.partition("=")
        if not equals:
            raise ValueError(f"--where {condition!r}: expected COLUMN=VALUE")
        allowed.setdefault(column_named(name, frame, "--where"), []).append(value)
    kept = pd.Series(True, frame.index)
    for name, values in allowed.items():
        cells = pd.Series(texts(frame["_own_control" if name == "control" else name]), frame.index)
        present = list(cells.unique())
        wanted = [part for value in values for part in ([value] if value in present else value.split(","))]
        kept &= cells.isin([_value_among(present, value.strip(), name) for value in wanted])
    if not kept.any():
        raise ValueError(f"no row has all of {' '.join(conditions)}")
    return frame[kept]


def column_named(name: str, frame: pd.DataFrame, flag: str) -> str:
    columns = {column.lower(): column for column in frame.columns if not column.startswith("_")}
    if name.lower() not in columns:
        raise ValueError(f"{flag}: {unknown_name('column', name, columns.values())}")
    return columns[name.lower()]


def measure_named(name: str, rows: pd.DataFrame) -> str:
    measure = _ALIASES.get(name.lower(), name.lower())
    if measure not in MEASURES:
        raise ValueError(f"--y: {unknown_name('figure', name, [*MEASURES, *_ALIASES])} (of {', '.join(MEASURES)})")
    if measure not in ("time", "speedup") and rows[measure].isna().all():
        raise ValueError(f"--y {name}: no row has a value for {measure}")
    return measure


def one_timing(frame: pd.DataFrame, phase: str | None, clock: str | None) -> pd.DataFrame:
    """By default train on the wall clock, or else the next that the rows have."""
    for name, wanted in ("phase", phase), ("clock", clock):
        present = [choice for choice in CHOICES[name] if choice in set(frame[name].unique())]
        if wanted and wanted not in present:
            raise ValueError(f"--{name} {wanted}: these results have only {', '.join(present)}")
        frame = frame[frame[name] == (wanted or present[0])]
    return frame


def read_labels(frame: pd.DataFrame, assignments: Sequence[str]) -> dict[str, str]:
    """NAME is a runner, a column, a family or a piece of hardware. It may hold = itself, and so may TEXT."""
    known = [text for name in ("name", "control", "family", "hardware") for text in dict.fromkeys(frame.get(name, ()))]
    known += [name for name in frame.columns if not name.startswith("_")]
    labels = {}
    for assignment in assignments:
        if "=" not in assignment:
            raise ValueError(f"--label {assignment!r}: expected NAME=TEXT")
        name = max((name for name in known if assignment.startswith(f"{name}=")), key=len, default="")
        if not name:
            raise ValueError(f"--label: {unknown_name('name', assignment.partition('=')[0], known)}")
        labels[name] = assignment[len(name) + 1 :]
    return labels


def make_view(run: Run, rows: pd.DataFrame, labels: dict[str, str], x: str | None) -> View:
    # Neither a size that some families ignore, nor each family's having its own control, is a difference.
    counts = {name: rows[name].nunique(dropna=name in SIZES) for name in run.keys}
    counts["control"] = rows.groupby("_group")["control"].nunique().max()
    varying = [name for name, count in counts.items() if count > 1]
    # Where only some rows have a `versus`, `control` names the runner for all, if it keeps them apart as well.
    by_control = list(dict.fromkeys("control" if name == "versus" else name for name in varying))
    if (rows["versus"] == "").any() and not rows.duplicated(["family", "name", *by_control]).any():
        varying = by_control if rows["control"].nunique() > 1 else varying
    if x and x not in varying:
        if x in [*NUMBERS, "name", "family", "phase", "clock", "status", "backend", "samples", "note", "caveats"]:
            raise ValueError(f"--x {x}: expected a size, an option, dtype or a column of the environment")
        if not distinct_texts(rows[x]):
            raise ValueError(f"--x {x}: no row has a value for it")
        varying.append(x)
    keys = [ranks(rows[name]) for name in ["_group", *varying]]
    keys += [rows["_comparison"].to_numpy(), (rows["name"] != rows["control"]).to_numpy()]
    rows = rows.iloc[np.lexsort(keys[::-1])]
    tokens = rows["tokens_per_s"] * rows["median_ms"]
    rows = rows.assign(_tokens_low=tokens / rows["high_ms"], _tokens_high=tokens / rows["low_ms"])
    # The runner that speedups are over competes even if it is not shown.
    everyone = run.frame
    rivals = everyone[everyone.index.isin(rows.index) | (everyone["name"] == everyone["control"])]
    best = find_best(rows) & find_best(rivals).loc[rows.index]
    return View(rows.assign(_best=best, **dict.fromkeys(_NO_INTERVAL, np.nan)), run, varying, labels)


def ranks(cells: pd.Series) -> np.ndarray:
    """Numbers rise, and texts keep the order in which they came."""
    return pd.factorize(cells, sort=pd.api.types.is_numeric_dtype(cells))[0]


def share_a_name(rows: pd.DataFrame) -> bool:
    return len(rows[["family", "name"]].drop_duplicates()) > rows["name"].nunique()


def sizes_equal_to(x: str, rows: pd.DataFrame, names: list[str]) -> list[str]:
    """Those that were swept along with `x`, in every family that has them."""
    others = [name for name in names if x in SIZES and name in SIZES and name != x and rows[name].notna().any()]
    return [name for name in others if (rows[name] == rows[x]).all(skipna=True)]


def texts(cells: Iterable[Any]) -> list[str]:
    """A column as it is shown, with "" for an empty cell."""
    return ["" if pd.isna(cell) else f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in cells]


def distinct_texts(cells: pd.Series) -> list[str]:
    return [text for text in texts(cells.unique()) if text]


def listed(values: Iterable[str], most: int = 6) -> str:
    distinct = list(dict.fromkeys(values))
    return ", ".join(distinct[:most]) + (f" and {len(distinct) - most} more" if len(distinct) > most else "")


def _value_among(present: list[str], value: str, column: str) -> str:
    """In any letter case, and a number in any spelling."""
    spellings = [value, *(text for text in present if text.lower() == value.lower())]
    with contextlib.suppress(ValueError):
        spellings.append(f"{float(value):.15g}")
    if found := [spelling for spelling in spellings if spelling in present]:
        return found[0]
    raise ValueError(f"--where {column}: {unknown_name('value', value, filter(None, present))}")
