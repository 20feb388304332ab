"""Times the scoreboard's rows against their peers, then writes the results, table and picture that docs/ shows."""

import itertools
import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import pandas as pd

from fastrnn._cli.parser import PlainParser
from fastrnn._values import unknown_name
from fastrnn.runners._data.files import replace_file
from fastrnn.runners._data.saved import encode
from fastrnn.runners._report.plots import as_file

from .._tuning import TUNING_ANEW
from .picture import make_figure
from .records import latest_by_row, take_in
from .rows import ROOT, ROWS, Row, with_milder
from .scores import read_scores, split_page, table_of

# These would change what a row is, or be overwritten by each call of bench.
_NOT_FOR_BENCH = {"--rnns", "--cell", "--cnns", "--group", "--variable-lstms", "--control"}
_NOT_FOR_BENCH |= {"--cases", "--option", "--inference", "--csv"}


def _parser() -> PlainParser:
    parser = PlainParser("scoreboard", __doc__)
    parser.prog = parser.command = "scripts/scoreboard"
    parser.epilog = "Other flags, such as --budget and --timeout, go to bench."
    parser.flag(
        "--only", nargs="+", action="extend", default=[], metavar="NAME", help="families, rows, cells or models"
    )
    parser.flag("--list", action="store_true", help="prints each row with its flags for bench, test and profile")
    raw = "the raw run; running again resumes (default: scoreboard.jsonl in the checkout)"
    parser.flag("--save", type=Path, default=ROOT / "scoreboard.jsonl", metavar="FILE", help=raw)
    parser.flag("--draw", type=Path, nargs="*", metavar="FILE", help="measures nothing, and takes in these raw runs")
    parser.flag("--docs", type=Path, default=ROOT / "docs", metavar="DIR", help="the folder of scoreboard.md")
    return parser


def main(argv: Sequence[str] | None = None, rows: Sequence[Row] = ROWS) -> int:
    parser = _parser()
    flags, for_bench = parser.parse_known_args(argv)
    page, folder = flags.docs / "scoreboard.md", flags.docs / "scoreboard"
    results = folder / "results.jsonl"
    try:
        chosen = _chosen(rows, flags.only)
        if flags.list:
            print("\n".join(f"{row.key:17} {shlex.join(row.flags())}" for row in chosen))
            return 0
        if flags.draw is not None and for_bench:
            raise ValueError(f"--draw measures nothing, so it takes no {for_bench[0]}")
        if refused := _NOT_FOR_BENCH & {word.partition("=")[0] for word in for_bench}:
            raise ValueError(f"the rows choose the runners and cases, so {min(refused)} cannot go to bench")
        if flags.save.resolve() == results.resolve():
            raise ValueError(f"--save {flags.save}: that is the published file, which is written from the raw run")
        split_page(page)  # A fault here should show before the run, not after it.
        records = latest_by_row(with_milder(rows), results) if results.exists() else {}

        status = _measure_and_settle(chosen, flags.save, for_bench) if flags.draw is None else 0
        for path in [flags.save] if flags.draw is None else flags.draw:
            take_in(records, with_milder(chosen), path, parser.notice)
        if not records:
            raise ValueError(f"{results} has no row yet; name a raw run after --draw")

        folder.mkdir(exist_ok=True)
        replace_file(results, b"".join(encode(records[row.key]) for row in with_milder(rows) if row.key in records))
        scores = read_scores(rows, results)
        before, after = split_page(page)
        replace_file(page, f"{before}\n\n{table_of(scores)}\n{after}".encode())
        replace_file(folder / "ratios.png", as_file(lambda: make_figure(scores), "png", dpi=150, bbox_inches="tight"))
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"{error.filename or flags.docs}: {error.strerror}")
    for score in scores:
        if score.row in chosen:
            print(f"{score.row.key:17} {score.text(score.row.runners.clock) or '-':24} {score.remarks}")
    return status


def _chosen(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    known = [name for row in rows for name in (row.runners.group, row.key)]
    if strange := [name for name in names if name not in known]:
        raise ValueError(f"--only: {unknown_name('family or row', strange[0], known)}")
    return [row for row in rows if not names or {row.runners.group, row.key} & set(names)]


def _measure_and_settle(rows: Sequence[Row], saved: Path, for_bench: Sequence[str]) -> int:
    """A cell that is inconclusive goes on to its milder cases, until one is not."""
    status = _measure(rows, saved, for_bench)
    for row in rows:
        for last, following in itertools.pairwise([row, *row.milder()]):
            record = latest_by_row([last], saved).get(last.key) if saved.exists() else None
            if not record or last.status_in(record["rows"]) != "inconclusive":
                break
            status = max(status, _measure([following], saved, for_bench))
    return status


def _measure(rows: Sequence[Row], saved: Path, for_bench: Sequence[str]) -> int:
    """One call of bench, and so one worker, for each set of runners, or each row with fla. Returns the worst status."""
    from fastrnn import bench

    # fla keeps the tiling that won at one T and B for all others, in its process and on disk. That can cost a quarter.
    groups: dict[object, list[Row]] = {}
    for row in rows:
        has_fla = any("_fla" in peer for peer in row.runners.peers)
        groups.setdefault(row.key if has_fla else row.runners, []).append(row)
    status = 0
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TUNING_ANEW):
        path = Path(folder) / "cases.csv"
        for group in groups.values():
            pd.DataFrame([row.case for row in group]).to_csv(path, index=False)
            files = "--cases", str(path), "--save", str(saved)
            status = max(status, bench.main(["--device", "cuda", *group[0].runners.flags(), *files, *for_bench]))
    return status
