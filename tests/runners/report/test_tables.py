import math
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastrnn import read_results
from fastrnn.runners._report.tables import digits

from .made_up import MIXED, record, save

ODD_NAMES = ["=1+1", "a_b&c%", "x|y", "$x", "[1]{#}", "*~^\\<b>", "--λé芬"]


def cells(lines, *columns):
    return [tuple(line[name] for name in columns) for line in lines]


@pytest.mark.parametrize(
    ("estimate", "shown"),
    [
        ((7.4296, 6.7409, 8.5014), ("7.4", "[6.7, 8.6]")),
        ((1.23456, 1.2301, 1.2399), ("1.235", "[1.230, 1.240]")),
        ((12345, 11200, 13010), ("12300", "[11200, 13100]")),
        ((0.29, 0.29, 0.35), ("0.29", "[0.29, 0.35]")),
        ((20, 0.043, 90), ("20", "[0.04, 90]")),
        ((1.23456, math.nan, math.nan), ("1.2", "")),
        ((math.nan,) * 3, ("", "")),
    ],
)
def test_digits(estimate, shown):
    assert digits(*estimate) == shown


@given(st.lists(st.floats(1e-4, 1e6), min_size=3, max_size=3).map(sorted))
def test_a_shown_interval_is_never_narrower_than_the_true_one(numbers):
    low, value, high = numbers
    text, interval = digits(value, low, high)
    start, end = map(float, interval.strip("[]").split(", "))
    assert 0 < start <= low * (1 + 1e-8) and high * (1 - 1e-8) <= end
    assert start <= float(text) <= end and float(text) == pytest.approx(value, rel=0.051)


def test_rows_in_doubt_say_so_and_are_never_best(report):
    path = save(Path("run.jsonl"), record(MIXED, noise=0))
    assert cells(report(path).lines, "runner", "time (ms)", "speedup", "status") == [
        ("cudnn", "8.000", "1", "ok"),
        ("good", "*4.000", "*2.000", "ok"),
        ("cheat", "(1.000)", "", "wrong^1"),
        ("unchecked", "(1.500)", "(5.333)", "unverified"),
        ("chaotic", "(2.000)", "(4.000)", "inconclusive"),
        ("fallen", "(2.500)", "(3.200)", "fell back"),
        ("idle", "(0.5000)", "(16.00)", "too fast^2"),
        ("absent", "", "", "skipped^3"),
        ("hungry", "", "", "oom"),
    ]
    assert report(path, "--markdown", "t.md", "--latex", "t.tex").out == ""
    for name, bold in ("t.md", r"\*\*(.*?)\*\*"), ("t.tex", r"\\textbf\{(.*?)\}"):
        text = Path(name).read_text()
        assert re.findall(bold, text) == ["4.000", "2.000"]
        assert all(words in text for words in ("Made-up GPU", "weights too large", "unverified", "oom"))


@pytest.mark.parametrize("flags", [[], ["--x", "seqLength"], ["--baseline", "old.jsonl"]])
def test_latex_and_plots_have_only_what_a_reader_needs(report, flags):
    private = "not tried in regime odd (at /home/me/a.py:3); to repeat it: python -m fastrnn.test"
    runners = {name: (own if isinstance(own, dict) else {"ms": own}) | {"note": private} for name, own in MIXED.items()}
    save(Path("old.jsonl"), record(runners, command="python /home/me/old.py", torch="1.0"))
    path = save(Path("run.jsonl"), record(runners, command="python /home/me/new.py"))
    result = report(path, *flags, "--latex", "t.tex", "--plot", "p.svg", "--markdown", "t.md")
    latex = Path("t.tex").read_text()
    assert not re.search("/home|regime|repeat it", latex + Path("p.svg").read_text(encoding="utf-8"))
    assert all(words in latex for words in ("wrong", "ran out of memory", "ran as pytorch", "could not run"))
    assert private in Path("t.md").read_text() and "leave out the notes of 9 rows" in result.err


@pytest.mark.parametrize(
    ("y", "shown", "caption"),
    [
        ("memory", ["200", "12.5", "(0)^u"], "Peak MiB"),
        ("PEAK_MIB", ["200", "12.5", "(0)^u"], "Peak MiB"),
        ("throughput", ["800000", "*1600000", "(3200000)^u"], "Tokens per second"),
        ("median_ms", ["8.000", "*4.000", "(2.000)^u"], "Median time in ms"),
    ],
)
def test_other_figures_go_across(report, y, shown, caption):
    runners = {"cudnn": 8, "a": {"ms": 4, "peak_mib": 12.5}, "b": {"ms": 2, "peak_mib": 0, "status": "unverified"}}
    result = report(save(Path("run.csv"), record(runners, noise=0)), "--x", "seqLength", "--y", y)
    assert [line["100"] for line in result.lines] == shown and result.out.startswith(caption)


def test_a_table_across_a_size_keeps_the_caveats(report):
    path = save(Path("run.csv"), *(record(MIXED, noise=0, seqLength=length) for length in (100, 20)))
    result = report(path, "--x", "seqlength", "--y", "speedup")
    assert list(result.lines[0]) == ["runner", "20", "100"]
    shown = ["1", "*2.000", "wrong^1", "(5.333)^u", "(4.000)^i", "(3.200)^f,2", "(16.00)^r,3", "skipped^4", "oom"]
    assert [line["20"] for line in result.lines] == shown
    assert "^u not verified" in result.out


@pytest.mark.parametrize("control", [{"status": "wrong"}, {"backend": "ATen"}, {"backend": "a + pytorch (float64)"}])
def test_a_ratio_over_a_doubtful_control_is_in_doubt_even_without_its_row(report, control):
    path = save(Path("run.jsonl"), record({"cudnn": {"ms": 8} | control, "a": 4, "b": 2}, noise=0))
    assert cells(report(path, "--where", "name=a,b").lines, "time (ms)", "speedup", "status") == [
        ("4.000", "(2.000)", "doubtful control"),
        ("*2.000", "(4.000)", "doubtful control"),
    ]
    report(path, "--where", "name=a,b", "--csv", "some.csv")
    assert report("some.csv").lines == report(path, "--where", "name=a,b").lines


@pytest.mark.parametrize(
    ("own", "status"),
    [
        ({"caveats": "too_fast wrong_control"}, "too fast, doubtful control"),
        ({"caveats": "from_the_future"}, "from the future"),
        ({"note": "nothing beats the roofline; the control, I think, is wrong"}, "ok^1"),
        # As release 1.0.0 wrote them.
        ({"roofline": 2.5}, "too fast"),
        ({"note": "a; beats the roofline, so it may be skipping work"}, "too fast^1"),
        ({"note": "a; the control, cudnn, is wrong"}, "doubtful control^1"),
    ],
)
def test_caveats_come_from_codes_and_from_the_first_release(report, own, status):
    saved = record({"cudnn": 8, "a": {"ms": 4} | own}, noise=0)
    saved["rows"] = [{name: cell for name, cell in row.items() if cell} for row in saved["rows"] if row["name"] == "a"]
    (line,) = report(save(Path("run.csv"), saved)).lines
    assert (line["status"], line["speedup"]) == (status, "2.000" if status == "ok^1" else "(2.000)")


def test_sizes_swept_together_make_one_line_a_runner(report):
    sweep = [record({"cudnn": size}, noise=0, inputSize=size, hiddenSize=size) for size in (2, 4)]
    other = record({"gla": 3}, noise=0, family="gla", inputSize=None, hiddenSize=2)
    result = report(save(Path("run.jsonl"), *sweep, other), "--x", "hiddenSize")
    assert cells(result.lines, "runner", "2", "4") == [("cudnn", "2.000", "4.000"), ("gla", "3.000", "")]
    assert "by hiddenSize = inputSize." in result.out


def test_the_cpu_path_is_named_and_is_no_fallback(report):
    runners = {"cudnn": {"ms": 2, "backend": "ATen"}, "fused": {"ms": 1, "backend": "pytorch (cpu)"}}
    result = report(save(Path("run.jsonl"), record(runners, noise=0, device="cpu")), "--x", "seqLength")
    assert cells(result.lines, "runner", "100") == [("cudnn (ATen)", "2.000"), ("fused (CPU path)", "*1.000")]


def test_runners_that_cannot_be_told_apart_are_all_best(report):
    path = save(Path("run.jsonl"), record({"cudnn": 8, "a": 4, "b": 4.01, "c": 6}, noise=0.05))
    assert [line["runner"] for line in report(path).lines if "*" in line["speedup"]] == ["a", "b"]


def test_one_case_from_other_hardware_or_settings_is_never_mixed(report):
    runs = [({"a": 2}, {}), ({"b": 1}, {}), ({"a": 3}, {"torch": "3.0.0"}), ({"a": 9}, {"hardware": "Other"})]
    records = [record({"cudnn": 4} | own, noise=0, sm_mhz=place, **how) for place, (own, how) in enumerate(runs)]
    lines = report(save(Path("run.csv"), *records)).lines
    assert cells([line for line in lines if "*" in line["speedup"]], "hardware", "torch", "repeat", "runner") == [
        ("Made-up GPU", "2.13.0", "1", "a"),
        ("Made-up GPU", "2.13.0", "2", "b"),
        ("Made-up GPU", "3.0.0", "1", "a"),
        ("Other", "2.13.0", "1", "cudnn"),
    ]


def test_a_sweep_over_several_gpus_stays_one_sweep(report):
    records = [record({"cudnn": 4}, seqLength=n, device=f"cuda:{n}", host=f"node{n}") for n in (1, 2)]
    result = report(save(Path("run.jsonl"), *records), "--x", "seqLength")
    assert [list(line) for line in result.lines] == [["runner", "1", "2"]]
    assert result.err == "fastrnn.report: the rows also differ in host\n"


def test_flags_choose_the_view(report):
    options = [f"gateScale=8 valueSize={size}" for size in (64, 128)]
    path = save(Path("run.jsonl"), *(record({"c": 10, "=a": 5}, noise=0, options=text) for text in options))
    view = ["--phase", "backward", "--where", "valueSize=64.0", "clock=device", "--label", "=a=Ours (k=1)"]
    result = report(path, *view)
    assert cells(result.lines, "runner", "time (ms)") == [("c", "3.000"), ("Ours (k=1)", "*1.500")]
    assert "backward, device clock" in result.out and "valueSize=64" in result.out
    assert report(path, "--where", "valueSize=128", "--csv", "some.csv").status == 0
    assert read_results("some.csv")["options"].tolist() == [options[1]] * 12


def test_inference_needs_no_flag(report):
    saved = record({"cudnn": 10}, noise=0)
    saved["rows"] = [row | {"phase": "inference"} for row in saved["rows"] if row["phase"] == "forward"]
    assert report(save(Path("run.jsonl"), saved)).lines[0]["time (ms)"] == "4.000"


def test_another_control_takes_the_ratios_from_the_rounds(report):
    first, second = record(MIXED, noise=0.2), record({"cudnn": 8, "unchecked": 1}, seqLength=5)
    other_family = record({"gla_naive": 3, "gla": 1}, noise=0, family="gla")
    path = save(Path("run.jsonl"), first, second, other_family)
    assert report(path, "--control", "good", "--csv", "out.csv").status == 0
    rows = read_results("out.csv").query("phase == 'train' and clock == 'wall'").set_index(["seqLength", "name"])
    ratios = np.sort(np.divide(*(first["samples"][name]["wall"]["train"] for name in ("good", "cudnn"))))
    expected = [np.median(ratios), ratios[5], ratios[14]]
    assert rows.loc[(100, "cudnn"), ["speedup", "speedup_low", "speedup_high"]].tolist() == pytest.approx(expected)
    assert math.isnan(rows.at[(100, "cheat"), "speedup"])
    assert rows.loc[5, "speedup"].isna().all() and set(rows.loc[5, "note"]) == {"the control, good, has no time here"}
    assert rows.loc[(100, "gla"), ["control", "speedup"]].tolist() == ["gla_naive", 3]

    assert report(path, "--control", "cheat", "--where", "name=good", "--csv", "out.csv").status == 0
    assert report("out.csv").lines[0]["status"] == "doubtful control^1"


def test_names_stay_text_in_markdown_and_the_terminal(report):
    path = save(Path("run.jsonl"), record({name: {"ms": 1, "note": "a\r\x1b[31m|b"} for name in ODD_NAMES}))
    assert [line["runner"] for line in report(path).lines[:-1]] == ODD_NAMES[:-1]
    report(path, "--markdown", "t.md")
    text = Path("t.md").read_text(encoding="utf-8")
    rows = [re.split(r"(?<!\\)\|", line) for line in text.splitlines() if line.startswith("|")]
    assert len({len(row) for row in rows}) == 1
    escaped = ["=1+1", r"a_b\&c%", r"x\|y", r"\$x", r"\[1\]{\#}", r"\*\~\^\\\<b\>", "--λé芬"]
    assert [row[1].strip() for row in rows[2:]] == escaped
    assert text.endswith("a \\|b\n")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex with booktabs")
def test_latex_compiles_and_keeps_names_as_text(report):
    runners = {name: {"ms": 1 + place, "note": name} for place, name in enumerate(ODD_NAMES)}
    odd = save(Path("odd.jsonl"), record(runners, hardware="G_1 & 50%"))
    long = save(Path("long.csv"), *(record(MIXED, rounds=6, seqLength=length) for length in range(1, 9)))
    faster = save(Path("faster.csv"), record({"cudnn": 4, "good": 4}, seqLength=1))
    tables = [[odd], [long], [long, "--x", "seqLength"], [faster, "--baseline", long]]
    for number, arguments in enumerate(tables):
        assert report(*arguments, "--latex", f"{number}.tex").status == 0
    body = "".join(rf"\input{{{number}}}" for number in range(len(tables)))
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    latex = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper.tex"], capture_output=True, errors="replace")
    assert latex.returncode == 0 and not re.search("Overfull|too large for page", latex.stdout), latex.stdout
    if shutil.which("pdftotext"):
        text = subprocess.run(["pdftotext", "paper.pdf", "-"], capture_output=True, encoding="utf-8").stdout
        assert all(name in text for name in ["=1+1", "b&c%", "x|y", "$x", "[1]{#}", "\\<b>", "& 50%", "Continued"])


def test_another_control_keeps_each_repeat_together(report):
    runs = [{"cudnn": 8, "jit": 4, "fused": 2}, {"cudnn": 80, "jit": 40, "fused": 20}, {"cudnn": 9, "py": 1}]
    saved = save(Path("run.jsonl"), *map(record, runs))

    def repeats(result):
        return [(line["repeat"], line["runner"]) for line in result.lines]

    twice = [(repeat, name) for repeat in "12" for name in ("fused", "cudnn", "jit")]
    assert repeats(report(saved, "--control", "fused")) == [*twice, ("3", "cudnn"), ("3", "py")]
    report(save(saved, *map(record, runs[:2])), "--control", "fused", "--csv", "out.csv")
    assert repeats(report("out.csv")) == twice


@pytest.mark.parametrize(
    ("case", "shown"),
    [({}, "(1600000)^u"), ({"miniBatch": None}, "no token count^1"), ({"family": "vl_lstm"}, "no token count^1")],
)
def test_throughput_follows_from_the_sizes(report, case, shown):
    saved = record({"cudnn": 8, "a": {"ms": 4, "status": "unverified"}}, noise=0, **case)
    saved["rows"] = [row | {"tokens_per_s": None} if row["name"] == "a" else row for row in saved["rows"]]
    assert report(save(Path("run.csv"), saved), "--x", "seqLength", "--y", "throughput").lines[1]["100"] == shown


def test_latex_marks_notes_with_letters_and_explains_a_missing_ratio(report):
    path = save(Path("run.jsonl"), record({"cudnn": {"status": "oom"}, "a": {"ms": 4, "status": "unverified"}}))
    report(path, "--x", "seqLength", "--y", "speedup", "--latex", "t.tex")
    latex = Path("t.tex").read_text()
    assert r"oom\textsuperscript{a}" in latex and r"no ratio\textsuperscript{d}" in latex
    assert r"\textsuperscript{d}\,the runner that the speedup is over has no time" in latex


def test_a_text_option_keeps_its_digits(report):
    path = save(Path("run.jsonl"), record({"a": 1}, options="mode=007 tag=1_0 scale=0.50"))
    assert "mode=007, tag=1_0, scale=0.5." in " ".join(report(path).out.split())


def test_only_recorded_settings_differ(report):
    records = [record({"a": 1}, seqLength=n, user_code=code) for n, code in enumerate([None, "ab", "cd"], 1)]
    assert report(save(Path("run.jsonl"), *records[:2])).err == ""
    assert "user_code (a hash of" in report(save(Path("run.jsonl"), *records)).err
