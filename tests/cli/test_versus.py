"""Unlike cells in one comparison: --versus, a control for each cell, and options for users' creators."""

import shlex

import pytest

import fastrnn
from fastrnn import bench, profile, report, test
from fastrnn.runners._data.saved import read_records
from fastrnn.runners._sweep.supervisor import Supervisor
from fastrnn.runners._sweep.task import Failure

from ..helpers import ROOT
from ..runners.sweep.conftest import measured
from .conftest import BRIEFLY

__all__ = ["measured"]

MINE = """
import torch
from fastrnn.factory import ModelDef, pytorch_lstm_creator, simple_backward, simple_backward_setup

def bundle(forward, length):
    return ModelDef([torch.randn(length, 2)], [], forward, simple_backward_setup, simple_backward)

def sine(seqLength, scale=1.0, **others):
    return bundle(lambda x: (scale * x).sin(), seqLength)

def my_sine(seqLength, scale=1.0, block=None):
    return bundle(lambda x: (scale * x).sin(), seqLength)

def forwarding(**keywords):
    return sine(**keywords)

def lstm(**keywords):
    return pytorch_lstm_creator(**keywords)

def unscaled(seqLength):
    return bundle(torch.sin, seqLength)

def cosine(hiddenSize):
    return bundle(torch.cos, hiddenSize)

def my_cosine(hiddenSize):
    return bundle(torch.cos, hiddenSize)

def typed(rate=0.5, name="a", flag=False, count: int = 1, **others):
    print("given", rate, repr(name), flag, count, repr(others.get("extra")))
    return pytorch_lstm_creator(**others)
"""


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(MINE)


def train(result, *columns):
    rows = result.frame[result.frame["phase"] == "train"].astype(object).fillna("")
    return list(rows[["name", *columns]].itertuples(index=False, name=None))


def test_every_family_shares_the_rounds_of_one_runner(run, measured):
    flags = shlex.split("--rnns relshift mine.py:my_sine --control mine.py:sine --nloops 3 --save run.jsonl")
    result = run(bench, *flags, "--versus", "cudnn", "--inputSize", "4", "5")
    case = [("relshift_torch", "relshift_torch"), ("relshift", "relshift_torch"), ("sine", "sine"), ("my_sine", "sine")]
    assert (result.status, train(result, "control")) == (0, [("cudnn", "cudnn"), *case] * 2)
    assert (set(result.frame["status"]), set(result.frame["versus"])) == ({"ok"}, {"cudnn"})
    assert [size for name, size in train(result, "inputSize") if name == "relshift"] == ["", ""]
    assert (result.out.count("\nrelshift "), "Speedup is over cudnn," in result.out) == (2, True)
    for record in read_records(result.path.with_name("run.jsonl")):
        times = {name: samples["wall"]["train"] for name, samples in record["samples"].items()}
        for row in (row for row in record["rows"] if row["phase"] == "train"):
            assert row["speedup"] == sorted(a / b for a, b in zip(times["cudnn"], times[row["name"]], strict=True))[1]

    again = run(bench, *flags, "--versus", "cudnn", "--inputSize", "4", "5")
    assert (again.out, len(measured)) == (result.out, 2)
    other = run(bench, *flags, "--rnns", "cudnn", "--versus", "my_sine", "--inputSize", "4")
    assert ("versus" in other.err, train(other, "speedup")[0]) == (True, ("my_sine", 1))


@pytest.mark.parametrize(
    ("name", "first"),
    [("a", "a"), ("mine.py:my_sine", "a"), ("sine", "sine"), ("py", "py"), ("b=mine.py:cosine", "b")],
)
def test_ways_to_name_it(run, name, first):
    result = run(bench, "--rnns", "a=mine.py:my_sine", "--control", "mine.py:sine", "--versus", name, *BRIEFLY)
    names = [name for (name,) in train(result)]
    assert (names[0], len(names), set(result.frame["versus"])) == (first, len(set(names)), {first})
    assert ("its own reference" in result.err) == (first == "b")


def test_rows_say_when_it_is_wrong_or_lost(run, measured, monkeypatch):
    flags = shlex.split("--rnns mine.py:my_cosine relshift --control mine.py:sine --versus my_cosine --nloops 1")
    wrong = run(bench, *flags, "--seqLength", "8").frame.set_index("name").loc["relshift"]
    assert (set(wrong["caveats"]), set(wrong["note"])) == ({"wrong_control"}, {"the control, my_cosine, is wrong"})

    attempt, crash = Supervisor._attempt, Failure("my_cosine", "error", "crashed")
    monkeypatch.setattr(Supervisor, "_attempt", lambda self, task: attempt(self, task) if task.failed else crash)
    lost = run(bench, *flags, "--timeout", "600").frame.set_index("name").loc["relshift"]
    assert (lost["median_ms"].notna().all(), lost["speedup"].isna().all()) == (True, True)
    assert (set(lost["caveats"]), "my_cosine, has no time" in lost["note"].iloc[0]) == ({"wrong_control"}, True)


def test_a_skipped_versus_runner_is_announced(run):
    result = run(bench, "--rnns", "relshift", "--versus", "gla_fla", "--device", "cpu", "--no-verify")
    assert (result.status, "no speedups where gla_fla, the runner of --versus, is skipped" in result.err) == (0, True)


def test_another_cell_without_a_control_gets_a_hint(run):
    result = run(bench, "--rnns", "mine.py:sine", "--versus", "cudnn")
    assert (result.status, "for another cell, give its reference as --control" in " ".join(result.out.split())) == (
        1,
        True,
    )


def test_controls_pair_with_runners_in_order(run):
    controls = ["--control", "mine.py:sine", "mine.py:cosine", "--regime", "default"]
    result = run(test, "--rnns", "mine.py:my_sine", "relshift", "mine.py:my_cosine", *controls)
    assert result.status == 0, result.out
    assert {("my_sine", "sine"), ("my_cosine", "cosine")} <= set(
        zip(result.frame["name"], result.frame["control"], strict=True)
    )
    assert run(test, "--rnns", "mine.py:my_cosine", "mine.py:my_sine", *controls).status == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--versus cudn", "the nearest is 'cudnn'"),
        ("--versus mine.py", "names no creator"),
        ("--rnns mine.py:my_sine --control mine.py:sine mine.py:cosine", "2 creators of yours and --rnns 1"),
        ("--rnns py --control lstm=mine.py:sine", "two families are named 'lstm'"),
        ("--control mine.py:sine --option scael=2", "unknown option 'scael'; the nearest is 'scale'"),
        ("--control mine.py:sine --option colour=2", "unknown option 'colour'"),
        ("--control mine.py:sine --option scale=big", "option scale is 'big'; expected a number"),
        ("--rnns mine.py:typed --option count=x", "option count is 'x'; expected a number"),
        ("--control mine.py:forwarding --option colour=2", "unknown option 'colour'"),
        ("--rnns mine.py:lstm --option colour=2", "unknown option 'colour'"),
        ("--rnns mine.py:typed --option flga=1", "the nearest is 'flag'"),
        ("--rnns mine.py:typed --option seed=1", "use --seed"),
    ],
)
def test_what_cannot_work_gets_one_line(run, flags, message):
    result = run(bench, *flags.split())
    assert (result.status, result.out, len(result.err.splitlines())) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize("command", [test, bench, profile], ids=lambda command: command.__name__)
def test_an_option_is_typed_as_its_keyword_is(run, command):
    brief = {test: ["--regime", "default"], bench: BRIEFLY, profile: ["--nloops", "1"]}[command]
    result = run(
        command,
        "--rnns",
        "mine.py:typed",
        *brief,
        "--option",
        *["rate=2", "name=07", "flag=yes", "count=3", "extra=1/4"],
    )
    assert (result.status, "given 2.0 '07' True 3 0.25\n" in result.out + result.err) == (0, True)


def test_an_option_reaches_the_oracle_and_the_command_that_repeats_a_failure(run):
    flags = shlex.split("--rnns mine.py:my_sine mine.py:unscaled --control mine.py:sine --option scale=3 block=2")
    result = run(bench, *flags, "--nloops", "1")
    assert train(result, "status") == [("sine", "ok"), ("my_sine", "ok"), ("unscaled", "wrong")]
    command = result.frame["note"].iloc[-1].partition("python -m fastrnn.test ")[2]
    assert ("--option scale=3.0" in command, run(test, *shlex.split(command), sizes=[]).status) == (True, 1)


def test_an_option_follows_keywords_that_are_passed_on(run):
    result = run(bench, "--rnns", "relshift", "--control", "mine.py:forwarding", "--option", "scale=2", *BRIEFLY)
    assert train(result, "options") == [("relshift_torch", ""), ("relshift", ""), ("forwarding", "scale=2.0")]


def test_options_are_swept_and_read_from_a_cases_file(run, measured, tmp_path):
    (tmp_path / "cases.csv").write_text("Scale\n0.5\n2\n")
    flags = shlex.split("--rnns mine.py:my_sine --control mine.py:sine --cases cases.csv --option block=a,A")
    result = run(bench, *flags, "--versus", "relshift_torch", *BRIEFLY)
    expected = [f"block={block} scale={scale}" for scale in (0.5, 2.0) for block in "aA"]
    assert [options for name, options in train(result, "options") if name == "my_sine"] == expected
    assert result.out.count("\nrelshift_torch ") == 4


def test_the_manuals_two_commands_compare_two_cells_with_cudnn(run, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/own-kernel.md").read_text().replace("\\\n", "").splitlines()
    (timing,) = (shlex.split(line)[3:] for line in page if line.startswith("python -m fastrnn.bench"))
    (drawing,) = (shlex.split(line)[3:] for line in page if line.startswith("python -m fastrnn.report"))
    small = shlex.split("--device cpu --inputSize 5 --hiddenSize 8 --miniBatch 2 --nloops 6")
    assert run(bench, *timing, *small, sizes=[]).status == 0
    frame = fastrnn.read_results("cells.jsonl")
    assert (set(frame["status"]), set(frame["caveats"]), frame["speedup"].notna().all()) == ({"ok"}, {""}, True)
    assert (frame["family"].nunique(), frame["seqLength"].nunique()) == (3, 3)
    assert report.main(drawing) == 0
    assert all(name in (tmp_path / "cells.tex").read_text() for name in ("cudnn", "minGRU", "leaky"))
    assert (tmp_path / "cells.pdf").read_bytes().startswith(b"%PDF")
