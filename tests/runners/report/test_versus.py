from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastrnn import read_results

from .made_up import cells_and_cudnn, record, save, versus

ACROSS = "--x", "seqLength", "--y", "speedup"


@pytest.fixture(params=["run.jsonl", "run.csv"])
def path(request):
    return Path(request.param)


def table(result):
    return {line["runner"]: [cell for name, cell in line.items() if name != "runner"] for line in result.lines}


def test_unlike_cells_make_one_table(report, path):
    save(path, *(cells_and_cudnn(seqLength=length) for length in (20, 10)))
    result = report(path, *ACROSS)
    figures = {"cudnn": "1", "a_py": "0.2500", "a": "2.000", "b_py": "0.5000", "b": "*4.000"}
    assert list(table(result).items()) == [(name, [figure] * 2) for name, figure in figures.items()]
    assert result.out.startswith("Speedup over cudnn (")
    assert list(table(report(path, *ACROSS, "--where", "control=a_py"))) == ["a_py", "a"]


def test_a_size_that_a_family_ignores_is_that_of_its_comparison(report, path):
    save(path, *(cells_and_cudnn({"ms": size}, inputSize=size) for size in (4, 16)))
    assert table(report(path, "--x", "inputSize", "--y", "speedup"))["a"] == ["1.000", "4.000"]
    report(path, "--where", "inputSize=16", "--csv", "some.csv")
    assert read_results("some.csv").query("name == 'a'")["inputSize"].isna().tolist() == [True] * 6


def test_an_option_of_one_family_goes_across(report, path):
    runs = [{"cudnn": {"ms": 8}, "a": {"ms": k, "family": "a", "options": f"k={k}"}} for k in (2, 4)]
    save(path, *(versus("cudnn", runners, noise=0) for runners in runs))
    assert table(report(path, "--x", "k", "--y", "speedup")) == {"cudnn": ["1", "1"], "a": ["*4.000", "*2.000"]}


def test_a_sorted_export_lends_no_size_by_guess(report):
    frame = read_results(save(Path("run.csv"), *(cells_and_cudnn(seqLength=length) for length in (10, 20))))
    frame.sort_values("median_ms").to_csv("sorted.csv")
    assert table(report("sorted.csv", *ACROSS)) == table(report("run.csv", *ACROSS))

    frame = read_results(save(Path("run.csv"), *(cells_and_cudnn(inputSize=size) for size in (4, 16))))
    frame.sort_values("name").to_csv("sorted.csv")
    assert [line["inputSize"] for line in report("sorted.csv", "--where", "name=a,b").lines] == ["", "", "4", "16"]


def test_repeats_stay_apart(report, path):
    save(path, cells_and_cudnn({"ms": 8}), cells_and_cudnn({"ms": 4}))
    lines = report(path, "--where", "name=cudnn,a").lines
    assert [(line["repeat"], line["speedup"]) for line in lines] == [
        ("1", "1"),
        ("1", "*2.000"),
        ("2", "*1"),
        ("2", "*1.000"),
    ]


@pytest.mark.parametrize("cudnn", [{"status": "wrong"}, {"backend": "ATen"}, {"caveats": "too_fast"}])
def test_a_caveat_of_the_runner_named_touches_every_family(report, path, cudnn):
    save(path, cells_and_cudnn(cudnn))
    assert table(report(path, *ACROSS, "--where", "name=a,b_py")) == {"a": ["(2.000)^c"], "b_py": ["(0.5000)^c"]}


def test_a_caveat_of_a_familys_control_does_not(report, path):
    saved = cells_and_cudnn()
    saved["rows"] = [row | {"caveats": "too_fast" * (row["name"] == "a_py")} for row in saved["rows"]]
    assert table(report(save(path, saved), *ACROSS))["a"] == ["2.000"]


def test_a_family_can_go_back_to_its_own_control(report):
    report(save(Path("run.jsonl"), cells_and_cudnn()), "--control", "a_py", "--csv", "out.csv")
    rows = read_results("out.csv").query("phase == 'train' and clock == 'wall'").set_index("name")
    assert rows.loc[["a", "b"], ["versus", "speedup"]].to_numpy().tolist() == [["", 8], ["cudnn", 4]]
    assert [line["speedup"] for line in report("out.csv", "--where", "name=a_py,b_py").lines] == ["1", "0.5000"]


def test_saved_rounds_are_paired(report):
    saved = cells_and_cudnn(noise=0.2)
    report(save(Path("run.jsonl"), saved), "--versus", "b", "--csv", "out.csv")
    row = read_results("out.csv").query("name == 'a' and phase == 'train' and clock == 'wall'").iloc[0]
    ratios = np.divide(*(saved["samples"][name]["wall"]["train"] for name in "ba"))
    assert row[["control", "versus", "note", "speedup"]].tolist() == ["a_py", "b", "", pytest.approx(np.median(ratios))]


def test_other_rounds_get_a_note_and_the_widest_interval(report, path):
    others = [record({"gla_naive": 16, "gla": 2}, family="gla", inputSize=None, seqLength=length) for length in (1, 2)]
    save(path, *others, record({"cudnn": 8, "jit": 4}, seqLength=1), record({"cudnn": 1}, seqLength=2, dtype="bf16"))
    report(path, "--versus", "cudnn", "--csv", "out.csv")
    rows = read_results("out.csv").query("phase == 'train' and clock == 'wall'").set_index(["name", "seqLength"])
    ours, theirs = rows.loc[("gla", 1)], rows.loc[("cudnn", 1)]
    expected = (
        theirs[["median_ms", "low_ms", "high_ms"]].to_numpy() / ours[["median_ms", "high_ms", "low_ms"]].to_numpy()
    )
    assert ours[["speedup", "speedup_low", "speedup_high"]].tolist() == pytest.approx(expected.tolist())
    assert "other rounds" in ours["note"] and rows.at[("jit", 1), "note"] == ""
    assert pd.isna(rows.at[("gla", 2), "speedup"]) and "cudnn has no time" in rows.at[("gla", 2), "note"]

    assert report("out.csv", *ACROSS).out == report(path, "--versus", "cudnn", *ACROSS).out
    report("out.csv", *ACROSS, "--latex", "t.tex")
    assert "timed in other rounds" in Path("t.tex").read_text()
    assert "other rounds" in report("out.csv", "--versus", "gla", "--where", "name=jit").out


@pytest.mark.parametrize(
    "cases",
    [
        [{"hardware": "B"}],
        [{"hiddenSize": 8}],
        [{"options": "bidirectional=true"}],
        [{"inputSize": 4}, {"inputSize": 8}],
    ],
)
def test_no_ratio_is_taken_over_another_case_or_one_of_several(report, path, cases):
    save(path, record({"gla": 2}, family="gla", inputSize=None), *(record({"cudnn": 8}, **case) for case in cases))
    (line,) = report(path, "--versus", "cudnn", "--where", "name=gla").lines
    assert "speedup" not in line


def test_a_fallback_in_other_rounds_is_a_caveat(report, path):
    save(path, record({"gla": 2}, family="gla", noise=0), record({"cudnn": {"ms": 8, "backend": "ATen"}}, noise=0))
    assert table(report(path, "--versus", "cudnn", *ACROSS))["gla"] == ["(4.000)^c,2"]


def test_nothing_slower_than_the_hidden_runner_is_fastest(report, path):
    save(path, cells_and_cudnn())
    assert table(report(path, *ACROSS, "--where", "name=a_py,b_py")) == {"a_py": ["0.2500"], "b_py": ["0.5000"]}
    assert table(report(path, *ACROSS, "--where", "name=a,b")) == {"a": ["2.000"], "b": ["*4.000"]}


def test_each_line_names_the_runner_that_its_speedup_is_over(report):
    result = report(save(Path("run.jsonl"), cells_and_cudnn()), "--control", "a", *ACROSS)
    over = {line["runner"]: line["control"] for line in result.lines}
    assert over == {"a": "a", "a_py": "a", "b": "cudnn", "b_py": "cudnn", "cudnn": "cudnn"}
    assert "versus" not in result.lines[0] and " or " in result.out.partition("(")[0]
