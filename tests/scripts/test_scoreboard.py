import os
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from fastrnn import bench, read_results, report
from fastrnn.factory._case import DTYPES, Case
from fastrnn.runners._core.outcome import Outcome
from fastrnn.runners._data.frames import result_frame
from fastrnn.runners._data.saved import read_records
from fastrnn.runners._select.selection import select
from scripts._scoreboard import command as scoreboard_command
from scripts._scoreboard.picture import make_figure
from scripts._scoreboard.records import published
from scripts._scoreboard.rows import ROWS, Row, Runners, shape
from scripts._scoreboard.scores import read_scores, split_page, table_of

from ..runners.report.made_up import record, save

DOCS = Path(__file__).parents[2] / "docs"
BY_KEY = {row.key: row for row in ROWS}
PUBLISHED = Path("scoreboard/results.jsonl")


def timed(key, *runners, **cells):
    """`runners` are the peers and then ours."""
    row = BY_KEY[key]
    names = [*row.runners.peers, row.runners.ours]
    return record(dict(zip(names, runners, strict=True)), noise=0, family=row.runners.family, **row.case, **cells)


@pytest.fixture
def scoreboard(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DOCS / "scoreboard.md", tmp_path)

    def scoreboard(*arguments, rows=ROWS, draws=False):
        with monkeypatch.context() as patch:
            if not draws:
                patch.setattr(scoreboard_command, "as_file", lambda *_, **__: b"")
            try:
                status = scoreboard_command.main(["--docs", ".", "--save", "raw.jsonl", *map(str, arguments)], rows)
            except SystemExit as exit:
                status = exit.code
        page = Path("scoreboard.md").read_text("utf-8")
        table = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line[:1] == "|"]
        lines = {row.key: dict(zip(table[0], line, strict=False)) for row, line in zip(rows, table[2:], strict=False)}
        return SimpleNamespace(status=status, err=capsys.readouterr().err, page=" ".join(page.split()), lines=lines)

    return scoreboard


def test_every_outcome_is_spelled_out(scoreboard):
    expected = {
        "lstm-tf32": ((8, 1), "8.000 [8.000, 8.000]", ""),
        "lstm-fp16": ((4, 1), "4.000 [4.000, 4.000]", ""),
        "lstm-bf16": ((2, 1), "2.000 [2.000, 2.000]", ""),
        "lstm-single": ((1, 2), "0.5000 [0.5000, 0.5000]", "loses on the device clock, loses on the wall clock"),
        "gla-large": ((8, {"ms": 1, "backend": "pytorch (no room)"}), "8.000 [8.000, 8.000]", "fell back"),
        "gla-gates": ((8, {"ms": 1, "status": "unverified"}), "8.000 [8.000, 8.000]", "unverified"),
        "gla-long": ((8, {"ms": 1, "status": "wrong"}), "", "wrong"),
        "gla-short": (({"ms": 8, "status": "wrong"}, 1), "8.000 [8.000, 8.000]", "gla_fla wrong"),
        "scan-long": (({"status": "skipped"}, 1), "", "scan_accelerated skipped"),
        "relshift": ((1, {"status": "oom"}), "", "oom"),
    }
    raw = save(Path("a.jsonl"), *(timed(key, *runners) for key, (runners, *_) in expected.items()))
    result = scoreboard("--draw", raw, draws=True)
    for key, line in result.lines.items():
        assert (line["device ratio"], line["remarks"]) == expected.get(key, (None, "", "not measured"))[1:]
    assert "over 4 plain LSTM and GRU rows is 2.38 on the device clock" in result.page
    assert "The peer is faster in 1 of the 7 rows" in result.page
    assert Path("scoreboard/ratios.png").read_bytes().startswith(b"\x89PNG")

    panels = make_figure(read_scores(ROWS, PUBLISHED)).axes
    labels = [text.get_text().replace("\n", " ") for axes in panels for text in axes.texts]
    assert labels[:4] == ["8.00×", "4.00×", "2.00×", "0.50×, wall 0.50×"] and len(labels) == len(expected)
    assert {"8.00×, fell back", "0.50×, wall 0.50×", "oom"} < set(labels)
    assert [bool(bar.get_hatch()) for axes in panels for bar in axes.patches] == [False] * 3 + [True] * 4


def test_polynorm_meets_the_faster_peer_and_variable_lengths_the_wall_clock(scoreboard):
    packed = timed("vl_lstm", 4, 1)
    for result in packed["rows"]:
        if result["clock"] == "device":
            result |= {name: None for name in result if name.endswith("_ms") or name.startswith("speedup")}
    raw = save(Path("a.jsonl"), timed("polynorm-2k-8k", 4, 6, 2), timed("polynorm-2k-16k", 4, 3, 2), packed)
    lines = scoreboard("--draw", raw).lines
    keys = "polynorm-2k-8k", "polynorm-2k-16k", "vl_lstm"
    assert [[lines[key][name] for name in ("peer", "ours ms", "wall ratio")] for key in keys] == [
        ["polynorm_liger", "1.000", "2.000 [2.000, 2.000]"],
        ["polynorm_compile", "1.000", "1.500 [1.496, 1.504]"],
        ["vl_cudnn", "1.000", "4.000 [4.000, 4.000]"],
    ]


def test_a_cell_meets_the_faster_loop_and_says_where_it_passes(scoreboard):
    unsure = [{"ms": ms, "status": "inconclusive"} for ms in (9, 4, 1)]

    def milder(key, place, status):
        row = BY_KEY[key].milder()[place]
        runners = {row.runners.peers[0]: 2, row.runners.ours: {"ms": 1, "status": status}}
        return record(runners, family=row.runners.family, **row.case)

    expected = {
        "cell-lstm": ("Lstm_compile", ""),
        "cell-attention": ("AttentionDecoder_py", ""),
        "cell-layernorm": ("LayerNormLstm_compile", "inconclusive like the plain loop, passes at T8"),
        "cell-wide": ("LayerNormLstm_compile", "inconclusive like the plain loop"),
        "cell-spiking": ("Spiking_compile", "inconclusive like the plain loop, passes at T8 in fp32"),
        "cell-ligru": ("LiGru_compile", "inconclusive, wrong at T8"),
        "cell-lstm-fp32": ("", "not measured"),
    }
    cases = [timed("cell-lstm", 9, 4, 1), timed("cell-attention", 4, 9, 1), timed("cell-ligru", 9, 4, unsure[2])]
    cases += [timed(key, *unsure) for key in ("cell-layernorm", "cell-wide", "cell-spiking")]
    cases += [milder("cell-layernorm", 0, "ok"), milder("cell-ligru", 0, "wrong")]
    cases += [milder("cell-spiking", 0, "inconclusive"), milder("cell-spiking", 1, "ok")]
    result = scoreboard("--only", "cells", "--draw", save(Path("a.jsonl"), *cases, timed("gru-tf32", 4, 1)))
    assert {key: (result.lines[key]["peer"], result.lines[key]["remarks"]) for key in expected} == expected
    assert result.lines["cell-lstm"]["device ratio"].startswith("4.0")
    assert result.lines["gru-tf32"]["remarks"] == "not measured"
    assert scoreboard("--draw").page == result.page


def test_an_inconclusive_cell_is_run_at_milder_cases_until_one_decides(scoreboard, monkeypatch):
    ran, records = [], []

    def main(arguments):
        flags = bench._parser().read(arguments)
        path, _, name = flags.cell[0].rpartition(":")
        assert Path(path).samefile(DOCS.parent / "examples/cells.py")
        for case in pd.read_csv(flags.cases).drop(columns="options").to_dict("records"):
            ran.append((name, case["seqLength"], case["dtype"]))
            is_decided = name == "NormGru" or (case["seqLength"] == 8 and (name == "LiGru" or case["dtype"] == "fp32"))
            ours = {"ms": 1, "status": "ok" if is_decided else "inconclusive"}
            records.append(record({f"{name}_py": 2, name: ours}, family=name, options="", **case))
        save(flags.save, *records)
        return 0

    monkeypatch.setattr(bench, "main", main)
    result = scoreboard("--only", "cell-normgru", "cell-ligru", "cell-spiking")
    assert ran[3:] == [("LiGru", 8, "tf32"), ("Spiking", 8, "tf32"), ("Spiking", 8, "fp32")]
    assert result.lines["cell-spiking"]["remarks"].endswith("passes at T8 in fp32")


def test_fla_is_tuned_anew_for_each_row(scoreboard, monkeypatch):
    calls = []

    def main(arguments):
        flags = bench._parser().read(arguments)
        calls.append((list(pd.read_csv(flags.cases).seqLength), os.environ["FLA_CACHE_RESULTS"]))
        save(flags.save, timed("gru-tf32", 3, 1))
        return 0

    monkeypatch.setenv("FLA_CACHE_RESULTS", "1")
    monkeypatch.setattr(bench, "main", main)
    scoreboard("--only", "gru", "gla-long", "gla-short", "delta-large", "delta-long")
    assert calls == [(lengths, "0") for lengths in ([100, 100], [32768], [512], [4096], [32768])]
    assert os.environ["FLA_CACHE_RESULTS"] == "1"


def test_public_models_have_a_mean_of_their_own_with_inference_in_it(scoreboard):
    decoding = timed("rnn-t-decoding", 2, 1)
    decoding["rows"] = [row | {"phase": "inference"} for row in decoding["rows"] if row["phase"] == "train"]
    for clocks in decoding["samples"].values():
        clocks |= {clock: {"inference": phases["train"]} for clock, phases in clocks.items()}
    result = scoreboard("--draw", save(Path("a.jsonl"), decoding, timed("deepar", 8, 1), timed("gru-tf32", 3, 1)))
    assert "over 2 public models is 4.00" in result.page and "over 1 plain LSTM and GRU rows is 3.00" in result.page
    assert result.lines["rnn-t-decoding"]["row"].endswith("inference")
    assert scoreboard("--draw").page == result.page


def test_new_results_replace_only_their_own_rows(scoreboard):
    first = [timed(key, 4, 1, hardware="NVIDIA A", host="mine", command="/home/me") for key in ("gru-tf32", "relshift")]
    scoreboard("--draw", save(Path("a.jsonl"), *first))
    result = scoreboard("--draw", save(Path("b.jsonl"), timed("relshift", 2, 1), timed("relshift", 3, 1, hardware="B")))
    shown = [(line["card"], line["wall ratio"][:3]) for line in result.lines.values() if line["card"]]
    assert shown == [("A", "4.0"), ("B", "3.0")]
    assert read_results(PUBLISHED)["hardware"].tolist() == ["NVIDIA A"] * 4 + ["B"] * 4
    content = PUBLISHED.read_text()
    assert "mine" not in content and "/home/me" not in content
    assert (scoreboard("--draw").page, PUBLISHED.read_text()) == (result.page, content)


def test_a_run_that_measured_nothing_keeps_the_published_row(scoreboard):
    keys = "gru-tf32", "scan-long", "relshift"
    scoreboard("--draw", save(Path("a.jsonl"), *(timed(key, 8, 1) for key in keys)))
    new = (
        timed(keys[0], 2, 1, device="cpu"),
        timed(keys[1], {"status": "skipped"}, 1),
        timed(keys[2], 2, {"status": "oom"}),
    )
    result = scoreboard("--draw", save(Path("b.jsonl"), *new))
    assert [result.lines[key]["wall ratio"][:1] + result.lines[key]["remarks"] for key in keys] == ["8", "8", "oom"]
    assert "from a CPU" in result.err and "scan_accelerated was skipped" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--only lsmt", "the nearest is 'lstm'"),
        ("--inference", "--inference cannot go to bench"),
        ("--bugdet 1", "the nearest is '--budget'"),
        ("--save scoreboard/results.jsonl", "that is the published file"),
        ("--docs nowhere", "No such file"),
        ("--draw", "has no row yet"),
        ("--draw none.jsonl", "cannot read none.jsonl"),
        ("--draw other.jsonl", "other.jsonl has none of these rows"),
        ("--draw other.jsonl --budget 1", "takes no --budget"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(scoreboard, arguments, message):
    save(Path("other.jsonl"), record({"cudnn": 2, "jit": 1}))
    result = scoreboard(*arguments.split())
    assert (result.status, result.err.count("\n"), message in result.err) == (2, 1, True)
    assert sorted(path.name for path in Path().iterdir()) == ["other.jsonl", "scoreboard.md"]


def test_a_run_goes_through_bench_and_resumes(scoreboard):
    runners = Runners("polynorm", "polynorm", ("polynorm_torch",), "the formula", "wall")
    rows = [Row(f"w{H}", f"W{H}", runners, shape(2, 1, H), "fp32", "eps=0.5" * (H == 8)) for H in (4, 8, 16)]
    arguments = "--only", "w4", "w8", "--device", "cpu", "--nloops", 6, "--warmup", 0, "--no-verify"
    first = scoreboard(*arguments, rows=rows)
    assert first.status == 0 and first.lines["w16"]["remarks"] == "not measured"
    for key, saved in zip(["w4", "w8"], read_records(Path("raw.jsonl")), strict=True):
        ours = saved["rows"][-1]
        assert float(first.lines[key]["ours ms"]) == pytest.approx(ours["median_ms"], abs=1e-3)
        assert "unverified" in first.lines[key]["remarks"]
    assert report.main(["raw.jsonl", "--control", "polynorm", "--baseline", str(PUBLISHED)]) == 0
    again = scoreboard(*arguments, rows=rows)
    assert "has 2 of the 2 cases" in again.err and again.page == first.page


def test_bench_takes_each_row_and_saves_it_as_the_row_expects():
    for row in ROWS:
        flags = bench._parser().read(row.flags())
        sizes = {name: getattr(flags, name)[0] for name in row.sizes}
        case = replace(Case.of(**sizes, device="cpu", dtype=DTYPES[flags.dtype[0]]), tf32=row.dtype == "tf32")
        (comparison,) = select(flags.rnns, [], flags.control, flags.option, case, cells=flags.cell)
        results = result_frame([(comparison, list(map(Outcome, comparison.runners)))], flags.inference).to_dict(
            "records"
        )
        assert [other for other in ROWS if other.is_measured_by(results)] == [row]
        assert set(row.sizes) == set(comparison.family.sizes)


def test_the_docs_show_the_published_results():
    before, after = split_page(DOCS / "scoreboard.md")
    table = table_of(read_scores(ROWS, DOCS / PUBLISHED))
    assert (DOCS / "scoreboard.md").read_text() == f"{before}\n\n{table}\n{after}", "run scripts/scoreboard --draw"


def test_a_published_note_names_no_local_path():
    note = "not tried in regime odd: ValueError (at /home/me/a.py:3: f(x)); throttled"
    saved = {"rows": [{"phase": "train", "note": note}], "samples": {}, "environment": {}}
    assert published(saved)["rows"][0]["note"] == "not tried in regime odd: ValueError; throttled"
