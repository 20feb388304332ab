"""The scoreboard as Markdown, and its place in the docs page."""

import math
import statistics
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fastrnn.runners._report.columns import VERSIONS
from fastrnn.runners._report.tables import Column, Table, numbered
from fastrnn.runners._report.text import as_markdown

from .scores import BELOW_FLOOR, FLOOR, GOAL, LOSES, Score

_START, _END = "<!-- scripts/scoreboard writes from here -->", "<!-- to here -->"
_LIBRARIES = VERSIONS | {name: name for name in ("driver", "fla-core", "liger-kernel", "accelerated-scan")}


def split_page(path: Path) -> tuple[str, str]:
    """The text up to and including the first marker, and from the second on."""
    before, start, rest = path.read_text(encoding="utf-8").partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"{path} needs the lines {_START} and {_END}, between which the table goes")
    return before + start, end + after


def table_of(scores: Sequence[Score]) -> str:
    lines = [_cells(score) for score in scores]
    columns = [Column(header, [line[header] for line in lines]) for header in lines[0]]
    marks, notes = numbered(["; ".join(score.notes) for score in scores])
    for column in columns:
        column.is_figure = column.to_right = column.header not in ("row", "peer", "backend", "status", "card")
        column.marks = marks if column.header == "status" else ()
    table = Table(" ".join([summary(scores), *_means(scores)]), columns, [], notes, _machines(scores))
    return "".join(f"{_wrapped(line)}\n" for line in as_markdown(table).splitlines())


def summary(scores: Sequence[Score]) -> str:
    marks = Counter(score.mark for score in scores)
    counts = {
        "Goal met": marks[GOAL],
        "floor met": marks[FLOOR],
        "below the floor": marks[BELOW_FLOOR],
        "slower than the peer": marks[LOSES],
        "no ratio": marks[""],
    }
    text = ", ".join(f"{words}: {count}" for words, count in counts.items())
    doubtful = sum(bool(score.doubts and score.mark) for score in scores)
    slower = sum(score.loses_on_wall for score in scores)
    return f"{text}, of {len(scores)} rows. Ratios in doubt: {doubtful}. Slower on the wall clock: {slower}."


def card_of(score: Score) -> str:
    return str(score.ratios["wall"].ours.get("hardware", "")).removeprefix("NVIDIA ")


def _cells(score: Score) -> dict[str, str]:
    row, judged, wall = score.row, score.judged, score.ratios["wall"]
    peaks = [_number(side.get("peak_mib"), ".0f") for side in (judged.peer, judged.ours)]
    return {
        "row": f"{row.title}, {row.dtype}" + " (wall clock)" * (row.match.clock == "wall"),
        "peer": judged.peer.get("name", row.match.peers[0]),
        "peer ms": _number(judged.peer.get("median_ms"), ".3f"),
        "ours ms": _number(judged.ours.get("median_ms"), ".3f"),
        "device ratio": score.ratios["device"].text,
        "wall ratio": wall.text,
        "floor": f"{row.floor:g}",
        "goal": f"{row.goal:g}",
        "status": ", ".join(score.verdicts),
        "peer MiB": peaks[0],
        "ours MiB": peaks[1],
        "backend": wall.ours.get("backend", ""),
        "card": card_of(score),
    }


def _means(scores: Sequence[Score]) -> list[str]:
    recurrent = [score for score in scores if score.row.match.family in ("lstm", "gru")]
    timed = [score for score in recurrent if all(ratio.median > 0 for ratio in score.ratios.values())]
    if not timed:
        return []
    device, wall, floor, goal = (
        statistics.geometric_mean(values)
        for values in zip(
            *((s.ratios["device"].median, s.ratios["wall"].median, s.row.floor, s.row.goal) for s in timed), strict=True
        )
    )
    return [
        f"The geometric mean over {len(timed)} of the {len(recurrent)} fixed-length LSTM and GRU rows is {device:.2f} "
        f"on the device clock (floor {floor:.2f}, goal {goal:.2f}) and {wall:.2f} on the wall clock."
    ]


def _machines(scores: Sequence[Score]) -> list[str]:
    """Each card with the software that ran on it."""
    lines = []
    for card in filter(None, dict.fromkeys(map(card_of, scores))):
        results = [score.ratios["wall"].ours for score in scores if card_of(score) == card]
        versions = [
            f"{title} {' or '.join(found)}"
            for name, title in _LIBRARIES.items()
            if (found := sorted({result.get(name, "") for result in results} - {""}))
        ]
        lines.append(f"{card}: {', '.join(versions)}.")
    return lines


def _number(value: float | None, form: str) -> str:
    return "" if value is None or math.isnan(value) else format(value, form)


def _wrapped(line: str) -> str:
    if line.startswith("|"):
        return line
    indent = "  " * line.startswith("- ")
    return textwrap.fill(line, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
