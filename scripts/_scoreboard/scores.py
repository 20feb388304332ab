"""Each row's ratios, and their table in the docs page."""

import math
import re
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fastrnn.runners._core.columns import SPEEDUP, Caveat
from fastrnn.runners._data.results import Results, load
from fastrnn.runners._report.cases import find_cases
from fastrnn.runners._report.caveats import full_status, wording
from fastrnn.runners._report.controls import with_controls
from fastrnn.runners._report.formats import as_markdown
from fastrnn.runners._report.tables import Cell, Column, Table, digits
from fastrnn.runners._report.view import VERSIONS

from .rows import PHASES, Row, with_milder

_START, _END = "<!-- scripts/scoreboard writes from here -->", "<!-- to here -->"
_PEERS = "fla-core", "liger-kernel", "accelerated-scan", "nvidia-cudnn-frontend"
_LIBRARIES = VERSIONS | {name: name for name in ("driver", *_PEERS)}
CLOCKS = ("device", "wall")
NOT_MEASURED = "not measured"
_OF_THE_MACHINE = {wording(code).words for code in (Caveat.SHARED_GPU, Caveat.THROTTLED)}  # Said once for a row


@dataclass
class Score:
    row: Row
    ours: dict[str, dict] = field(default_factory=dict)  # our result on each clock, against the faster peer there
    caveats: list[str] = field(default_factory=list)

    def cell(self, column: str, clock: str | None = None) -> float:
        return self.ours.get(clock or self.row.runners.clock, {}).get(column, math.nan)

    def text(self, clock: str) -> str:
        return " ".join(digits(*(self.cell(column, clock) for column in SPEEDUP))).strip()

    @property
    def losses(self) -> list[str]:
        """The clocks on which the peer is faster."""
        return [clock for clock in CLOCKS if self.cell("speedup", clock) < 1]

    @property
    def remarks(self) -> str:
        return ", ".join([*(f"loses on the {clock} clock" for clock in self.losses), *self.caveats])

    @property
    def card(self) -> str:
        return self.ours.get("wall", {}).get("hardware", "").removeprefix("NVIDIA ")


def read_scores(rows: Sequence[Row], path: Path) -> list[Score]:
    results = load([path])
    scores = {row.key: Score(row, caveats=[NOT_MEASURED]) for row in rows}
    statuses: dict[str, str] = {}
    for _, case in results.frame[results.frame["phase"].isin(PHASES)].groupby("_record"):
        cells = case.to_dict("records")
        scores |= {row.key: _score(row, Results(case, results.samples)) for row in rows if row.is_measured_by(cells)}
        statuses |= {row.key: row.status_in(cells) for row in with_milder(rows) if row.is_measured_by(cells)}
    for key, score in scores.items():
        if statuses.get(key) == "inconclusive":
            _add_milder_verdict(score, statuses)
    return list(scores.values())


def split_page(path: Path) -> tuple[str, str]:
    """The text up to and including the first marker, and from the second on."""
    before, start, rest = path.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{path} needs the lines {_START} and {_END}, between which the table goes")
    return before + start, end + after


def table_of(scores: Sequence[Score]) -> str:
    cards = list(filter(None, dict.fromkeys(score.card for score in scores)))
    times = [score.cell("median_ms") for score in scores]
    cells = {
        "row": [score.row.label for score in scores],
        "peer": [score.ours.get(score.row.runners.clock, {}).get("control", "") for score in scores],
        "ours ms": ["" if math.isnan(time) else f"{time:.3f}" for time in times],
        **{f"{clock} ratio": [score.text(clock) for score in scores] for clock in CLOCKS},
        "card": [score.card * (len(cards) > 1) for score in scores],
        "remarks": [score.remarks for score in scores],
    }
    columns = [
        Column(header, list(map(Cell, texts)), is_figure, is_figure)
        for header, texts in cells.items()
        for is_figure in [header.endswith(("ms", "ratio"))]
    ]
    text = as_markdown(Table(_summary(scores), columns, [], remarks=[_software(scores, card) for card in cards]))
    return re.sub(r"(?m)^[^|\n].*", lambda line: textwrap.fill(line[0], 120, break_on_hyphens=False), text)


def _score(row: Row, results: Results) -> Score:
    runners, score = row.runners, Score(row)
    for clock, timed in find_cases(results).frame.groupby("clock"):
        peer = timed[timed["name"].isin(runners.peers)].sort_values("median_ms", kind="stable")["name"].iloc[0]
        frame = with_controls(Results(timed, results.samples), {runners.family: peer}).frame
        by_name = {result["name"]: result for result in frame.to_dict("records")}
        score.ours[str(clock)] = by_name[runners.ours]
        for name in [runners.ours, *runners.peers] if clock == runners.clock else []:
            status = full_status(by_name[name], "time") if name in by_name else "not run"
            for words in status.split(", "):
                if words != "ok" and not (words in _OF_THE_MACHINE and words in score.caveats):
                    score.caveats.append(words if name == runners.ours else f"{name} {words}")
    return score if runners.clock in score.ours else Score(row, score.ours, [f"no {runners.clock} clock"])


def _add_milder_verdict(score: Score, statuses: Mapping[str, str]) -> None:
    row = score.row
    of_peers = [f"{peer} inconclusive" for peer in row.runners.peers]
    if row.runners.is_cell and {"inconclusive", of_peers[0]} <= set(score.caveats):
        others = [caveat for caveat in score.caveats if caveat not in ("inconclusive", *of_peers)]
        score.caveats = ["inconclusive like the plain loop", *others]
    for milder in row.milder():
        if (status := statuses.get(milder.key)) in ("ok", "wrong"):
            where = f"T{milder.sizes['seqLength']}" + f" in {milder.dtype}" * (milder.dtype != row.dtype)
            return score.caveats.append(f"{'passes' if status == 'ok' else 'wrong'} at {where}")


def _summary(scores: Sequence[Score]) -> str:
    measured = [score for score in scores if score.cell("speedup") > 0]
    losses = sum(bool(score.losses) for score in scores)
    text = f"The peer is faster in {losses} of the {len(measured)} rows with a ratio."
    for title, groups in {"public models": ("models",), "plain LSTM and GRU rows": ("lstm", "gru")}.items():
        own = [score for score in measured if score.row.runners.group in groups and score.text("wall")]
        if ratios := [[score.cell("speedup", clock) for clock in CLOCKS] for score in own]:
            device, wall = map(statistics.geometric_mean, zip(*ratios, strict=True))
            text += (
                f" The geometric mean over {len(ratios)} {title} is {device:.2f} on the device clock"
                f" and {wall:.2f} on the wall clock."
            )
    return text


def _software(scores: Sequence[Score], card: str) -> str:
    results = [score.ours["wall"] for score in scores if score.card == card]
    found = {title: sorted({result.get(name, "") for result in results} - {""}) for name, title in _LIBRARIES.items()}
    return f"{card}: " + ", ".join(f"{title} {' or '.join(texts)}" for title, texts in found.items() if texts) + "."
