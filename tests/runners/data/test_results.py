import csv
import json
import os
import re
from pathlib import Path

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrnn import benchmark, read_results
from fastrnn.runners._core.columns import RESULT
from fastrnn.runners._data.csv import write_csv
from fastrnn.runners._data.saved import encode, read_intact, read_records

from ..report.made_up import MIXED, record, save

SAMPLE = Path(__file__).parents[2] / "data" / "results-v1.jsonl"


@pytest.fixture
def exported(tmp_path):
    return save(tmp_path / "run.csv", record(MIXED), record({"gla_naive": 3}, family="gla", numLayers=None))


def rewritten(path, change, encoding="utf-8", **dialect):
    with path.open(newline="", encoding="utf-8") as file:
        rows = change(list(csv.reader(file)))
    other = path.with_name("other.csv")
    with other.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)
    return other


def test_the_saved_sample_gives_its_rows_in_the_columns_of_bench():
    frame = read_results(str(SAMPLE))
    rows = [row for saved in read_records(SAMPLE) for row in saved["rows"]]
    assert list(frame.columns[: len(RESULT)]) == RESULT
    for name in "name", "seqLength", "median_ms", "speedup_high", "threads", "torch":
        assert frame[name].tolist() == [row[name] for row in rows]
    assert frame["numHeads"].isna().all()


def test_an_export_reads_like_the_saved_run(report):
    assert report(SAMPLE, "--csv", "all.csv", "--phase", "forward").status == 0
    pd.testing.assert_frame_equal(read_results("all.csv"), read_results(SAMPLE), rtol=1e-14)


def test_other_layouts_of_the_json_and_a_torn_line_read_alike(tmp_path):
    lines = [json.dumps(saved | {"version": 1.0}, separators=(",", ":")) + "\r\n\n" for saved in read_records(SAMPLE)]
    (tmp_path / "run.txt").write_text("".join(lines) + '{"version": 1, "rows": [{"na')
    pd.testing.assert_frame_equal(read_results(tmp_path / "run.txt"), read_results(SAMPLE), check_exact=True)


@pytest.mark.parametrize("lost", [1, 20, 400, 2000])
def test_two_runs_joined_within_a_line_are_refused(tmp_path, lost):
    first, second = (encode(record({"a": 1}, seqLength=length)) for length in (7, 9))
    (tmp_path / "both.jsonl").write_bytes(first[:-lost] + second)
    with pytest.raises(ValueError, match="line 1: not the JSON"):
        read_results(tmp_path / "both.jsonl")


def test_records_may_differ_in_their_environment_columns(tmp_path):
    later = record({"environment": 1}, driver="580.1")
    later["environment"] |= {"fuser": "te", "flags": ["a"], "tf32": True}
    frame = read_results(save(tmp_path / "run.jsonl", *[record({"a": 1})] * 11, later, record({"a": 1})))
    for name, value in ("driver", "580.1"), ("fuser", "te"), ("flags", '["a"]'), ("tf32", True):
        assert frame[name].dropna().to_dict() == dict.fromkeys(range(66, 72), value)


def test_an_export_that_went_through_a_spreadsheet(exported):
    def as_in_germany(rows):
        cells = [[re.sub(r"^(\d+)\.(\d+(e-\d+)?)$", r"\1,\2", cell) for cell in row] for row in rows[1:]]
        shouted = [[cell.upper() if cell in ("ok", "wall") else cell for cell in row] for row in cells]
        return [["Results for the paper"], [], [name.upper() for name in rows[0]], *shouted, [""] * len(rows[0])]

    other = rewritten(exported, as_in_germany, "utf-8-sig", delimiter=";")
    pd.testing.assert_frame_equal(read_results(other), read_results(exported), rtol=1e-14)


def test_the_frame_of_benchmark_as_pandas_saves_it(report):
    frame = benchmark({"ref": torch.tanh, "=1+1": torch.tanh, "sine": torch.sin}, (torch.randn(8),), nloops=6)
    for index in True, False:
        frame.to_csv("custom.csv", index=index)
        pd.testing.assert_frame_equal(read_results("custom.csv")[RESULT], frame[RESULT], rtol=1e-12)
    shown = [(line["runner"], line["status"]) for line in report("custom.csv").lines]
    assert shown == [("ref", "ok"), ("=1+1", "ok"), ("sine", "wrong^1")]
    assert report("custom.csv", "--plot", "a.svg", "--latex", "a.tex", "--baseline", "custom.csv").status == 0


@settings(max_examples=8)
@given(
    st.text("=+-@'\",;\n\r\x0b\x1b|$_aN/λ1 ", min_size=1).map(str.strip).filter(bool)
    | st.sampled_from(["NA", "nan", "007"])
)
def test_any_name_and_note_survive_an_export(tmp_path_factory, text):
    folder = tmp_path_factory.mktemp("names")
    write_csv(read_results(save(folder / "run.jsonl", record({text: {"ms": 1, "note": text}}))), folder / "run.csv")
    for path in folder / "run.csv", rewritten(folder / "run.csv", list, delimiter=";"):
        assert set(read_results(path)[["name", "control", "note"]].to_numpy().flat) == {text}


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("median_ms", "#VALUE!", "median_ms: '#VALUE!' is not a number"),
        ("median_ms", "inf", "median_ms: 'inf' is not a number"),
        ("median_ms", "0", "median_ms is not a positive number"),
        ("median_ms", "3198765", "median_ms is not between low_ms and high_ms"),
        ("speedup_low", "", "only one of speedup_low and speedup_high is given"),
        ("seqLength", "1.5", "seqLength: '1.5' is not a whole number"),
        ("seed", "9" * 30, "seed: the number is too large"),
        ("status", "okay", "status: unknown value 'okay'; the nearest is 'ok'"),
        ("status", "", "status is empty"),
        ("name", "", "name is empty"),
    ],
)
def test_a_bad_cell_names_its_line(exported, column, cell, cause):
    def spoiled(rows):
        rows[4][rows[0].index(column)] = cell
        return rows

    with pytest.raises(ValueError, match=re.escape(f"other.csv, line 5: {cause}")):
        read_results(rewritten(exported, spoiled, lineterminator="\n"))


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        ("status", "okay", "status: unknown value 'okay'"),
        ("seqLength", 1.5, "seqLength: 1.5 is not a whole number"),
        ("samples", 1.5, "samples: 1.5 is not a whole number"),
        ("median_ms", "1", "median_ms: '1' is not a number"),
        ("peak_mib", True, "peak_mib: True is not a number"),
        ("median_ms", -1, "median_ms is not a positive number"),
    ],
)
def test_a_bad_saved_cell_names_its_line(tmp_path, column, cell, cause):
    good, bad = record({"a": 1}), record({"a": 1})
    bad["rows"][2][column] = cell
    with pytest.raises(ValueError, match=f"line 3: {cause}"):
        read_results(save(tmp_path / "run.jsonl", good, good, bad, good, bad))


def test_an_export_that_was_cut_short_is_refused(exported):
    exported.write_bytes(exported.read_bytes()[:-40])
    with pytest.raises(ValueError, match="line 61: the file ends in the middle of a row"):
        read_results(exported)


@pytest.mark.parametrize("name", ["run.jsonl", "run.out"])
@pytest.mark.parametrize(("start", "end"), [("", "\r"), ("\ufeff", "\r\n"), ("\ufeff\n \n", "\r\r"), ("", "\n\ufeff")])
def test_line_ends_and_marks_lose_no_result(tmp_path, name, start, end):
    content = (start + end.join(SAMPLE.read_text().splitlines())).encode()
    (tmp_path / name).write_bytes(content)
    assert read_intact(tmp_path / name) == (read_records(SAMPLE), len(content))
    pd.testing.assert_frame_equal(read_results(tmp_path / name), read_results(SAMPLE))


def test_a_line_cut_anywhere_is_torn(tmp_path):
    line = encode({"rows": [{"note": 'λ"\\ 😀', "a": -1.5e-7, "b": None, "c": True}], "samples": {}, "environment": {}})
    for length in range(len(line) - 1):
        (tmp_path / "run.jsonl").write_bytes(line + line[:length] + b"\0" * (length % 2))
        assert read_intact(tmp_path / "run.jsonl") == ([json.loads(line)], len(line))
    (tmp_path / "run.jsonl").write_bytes(line[:-1] + b"\0\0")
    assert read_intact(tmp_path / "run.jsonl") == ([json.loads(line)], len(line) - 1)


@pytest.mark.parametrize(
    "damaged",
    [
        lambda line: line + b"x",
        lambda line: line + line,
        lambda line: line + line[:40],
        lambda line: line[: line.index(b"[") + 1] + line,
        lambda line: line.replace(b"null", b"nil", 1),
        lambda line: line.replace(b"Made-up", b"M\xe4de-up", 1),
    ],
)
def test_a_last_line_that_holds_a_finished_result_is_never_torn(tmp_path, damaged):
    line = encode(record({"a": 1}))
    (tmp_path / "run.jsonl").write_bytes(line.replace(b"\n", b"\r\n\r") + damaged(line.strip()))
    with pytest.raises(ValueError, match="line 3: not the JSON"):
        read_intact(tmp_path / "run.jsonl")


@pytest.mark.parametrize("text", ["a\r=1", "a\r\n=1", 'a"\r,', "\r=1", "\n=1", " @a", "\x01+1"])
def test_a_control_character_starts_neither_a_row_nor_a_formula(tmp_path, text):
    write_csv(pd.DataFrame({"name": [text], text: [1]}), tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        shown = text if text[0] == "a" else f"'{text}"
        assert list(csv.reader(file)) == [["name", shown], [shown, "1"]]


@pytest.mark.parametrize(("name", "limit"), [("run.csv", 256), ("run.jsonl", 1024)])
def test_a_file_past_its_limit_is_refused(report, name, limit):
    Path(name).touch()
    os.truncate(name, (limit << 20) + 1)
    result = report(name)
    assert result.status == 2 and f"{name} is larger than {limit} MiB" in result.err


@pytest.mark.parametrize("name", ["run.csv", "run.jsonl"])
def test_too_many_columns_are_refused(report, name):
    saved = record({"a": 1}, **{f"extra{place}": 1 for place in range(500)})
    result = report(save(Path(name), saved))
    assert result.status == 2 and re.search(f"{name}, line 1: .* limit of 500", result.err)
