"""Times the scoreboard's rows against their peers, then writes the results, table and picture that docs/ shows."""

import csv
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fastrnn._cli.parser import PlainParser
from fastrnn._values import unknown_name
from fastrnn.runners._data.files import replace_file
from fastrnn.runners._data.saved import encode, read_records

from .picture import as_picture
from .records import latest_by_row, published, why_empty
from .rows import ROWS, Row
from .scores import read_scores
from .table import split_page, table_of

_ROOT = Path(__file__).resolve().parents[2]
# These would change what a row is, or be overwritten by each call of bench.
_NOT_FOR_BENCH = {
    *("--rnns", "--cnns", "--group", "--variable-lstms", "--control"),
    *("--cases", "--option", "--inference", "--csv"),
}


def _parser() -> PlainParser:
    parser = PlainParser("scoreboard", __doc__)
    parser.prog = parser.command = "scripts/scoreboard"
    parser.epilog = "Other flags, such as --budget and --timeout, go to bench."
    parser.flag(
        "--only", nargs="+", action="extend", default=[], metavar="NAME", help="families or rows (default: all)"
    )
    parser.flag("--list", action="store_true", help="prints each row with its flags for bench, test and profile")
    parser.flag(
        "--save",
        type=Path,
        default=_ROOT / "scoreboard.jsonl",
        metavar="FILE",
        help="the raw run; running again resumes (default: scoreboard.jsonl in the checkout)",
    )
    parser.flag("--draw", type=Path, nargs="*", metavar="FILE", help="measures nothing, and takes in these raw runs")
    parser.flag("--docs", type=Path, default=_ROOT / "docs", metavar="DIR", help="the folder of scoreboard.md")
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
        records = latest_by_row(rows, read_records(results)) if results.exists() else {}

        status = _measure(chosen, flags.save, for_bench) if flags.draw is None else 0
        for path in [flags.save] if flags.draw is None else flags.draw:
            if not (found := latest_by_row(chosen, read_records(path))):
                raise ValueError(f"{path} has none of these rows")
            for row in (row for row in chosen if row.key in found):
                if (
                    (gap := why_empty(row, found[row.key]))
                    and row.key in records
                    and not why_empty(row, records[row.key])
                ):
                    parser.notice(f"{row.key} keeps its published result, since {gap}")
                else:
                    records[row.key] = published(found[row.key])
        if not records:
            raise ValueError(f"{results} has no row yet; name a raw run after --draw")

        folder.mkdir(exist_ok=True)
        replace_file(results, b"".join(encode(records[row.key]) for row in rows if row.key in records))
        scores = read_scores(rows, results)
        before, after = split_page(page)
        replace_file(page, f"{before}\n\n{table_of(scores)}\n{after}".encode())
        replace_file(folder / "ratios.png", as_picture(scores))
    except ValueError as error:
        parser.error(str(error))
    except OSError as error:
        parser.error(f"{error.filename or flags.docs}: {error.strerror}")
    for score in scores:
        if score.row in chosen:
            print(f"{score.row.key:17} {score.judged.text or '-':24} {', '.join(score.verdicts)}")
    return status


def _chosen(rows: Sequence[Row], names: Sequence[str]) -> list[Row]:
    known = [name for row in rows for name in (row.match.family, row.key)]
    if strange := [name for name in names if name not in known]:
        raise ValueError(f"--only: {unknown_name('family or row', strange[0], known)}")
    return [row for row in rows if not names or {row.match.family, row.key} & set(names)]


def _measure(rows: Sequence[Row], saved: Path, for_bench: Sequence[str]) -> int:
    """One call of bench, and so one worker, for each set of runners. Returns the worst exit status."""
    from fastrnn import bench

    status = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cases.csv"
        for match in dict.fromkeys(row.match for row in rows):
            cases = [row.case for row in rows if row.match == match]
            with path.open("w", newline="") as file:
                writer = csv.DictWriter(file, list(cases[0]))
                writer.writeheader()
                writer.writerows(cases)
            arguments = ["--device", "cuda", *match.flags(), "--cases", str(path), "--save", str(saved), *for_bench]
            status = max(status, bench.main(arguments))
    return status
