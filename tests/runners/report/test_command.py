import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from .made_up import record, save

ROOT = Path(__file__).parents[3]


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "expected a FILE"),
        ("none.csv", "cannot read none.csv: No such file"),
        ("empty.jsonl", "empty.jsonl holds no finished case"),
        ("checks.csv", "there is no column 'phase'"),
        ("run.jsonl --markdwon t.md", "the nearest is '--markdown'"),
        ("run.jsonl --phase inference", "these results have only train, forward, backward"),
        ("run.jsonl --where seqLen=1", "the nearest is 'seqLength'"),
        ("run.jsonl --where name=jti", "the nearest is 'jit'"),
        ("run.jsonl --where name", "expected COLUMN=VALUE"),
        ("run.jsonl --where name=jit backend=cuDNN", "no row has all of"),
        ("run.jsonl --x median_ms", "expected a size"),
        ("run.jsonl --x numHeads", "no row has a value"),
        ("run.jsonl --label jti=JIT", "the nearest is 'jit'"),
        ("run.jsonl --control jti", "the nearest is 'jit'"),
        ("run.jsonl --control jit cudnn", "names both jit and cudnn"),
        ("run.csv --control jit", "a CSV has only their medians"),
        ("damaged.jsonl --control jit", "the saved rounds of 'cudnn' in case 1"),
        ("run.jsonl --versus jti", "the nearest is 'jit'"),
        ("run.jsonl --y memry", "the nearest is 'memory'"),
        ("run.jsonl --y first_call_ms", "no row has a value for first_call_ms"),
        ("run.jsonl --judge time", "--judge needs --baseline"),
        ("run.jsonl --baseline run.csv --strict", "--strict needs --fail-slower"),
        ("run.jsonl --fail-slower 5", "needs --baseline"),
        ("run.jsonl --baseline run.csv --fail_slower nan", "expected a percentage"),
        ("run.jsonl --baseline other.csv", "has none of these runners and cases"),
        ("run.jsonl --markdown t.md --plot plot.jpg", "ends in .pdf, .png or .svg"),
        ("other.csv --markdown t.md --plot plot.pdf --x seqLength", "would have 13 panels"),
        ("run.jsonl --markdown t.md --latex nowhere/t.tex", "cannot write nowhere/t.tex"),
        ("run.jsonl --markdown t --latex ./t", "is also written by --markdown"),
        ("run.csv --csv ./run.csv", "is an input"),
        ("run.csv --csv link.csv", "is an input"),
        ("run.jsonl --baseline run.csv --csv run.csv", "is an input"),
        ("run.csv --csv run.jsonl", "is for saved runs"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(report, arguments, message):
    saved = record({"cudnn": {"ms": 2, "backend": "cuDNN"}, "jit": 3}, rounds=1)
    for name in "run.jsonl", "run.csv":
        save(Path(name), saved)
    save(Path("damaged.jsonl"), saved | {"samples": {"cudnn": {"wall": {"forward": [0]}}}})
    save(Path("other.csv"), *(record({"a": 1}, rounds=1, seed=seed) for seed in range(13)))
    Path("link.csv").symlink_to("run.csv")
    Path("empty.jsonl").touch()
    Path("checks.csv").write_text("name,family,verdict\njit,lstm,pass\n")
    before = files()
    result = report(*arguments.split())
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert message in result.err
    assert files() == before


def test_a_full_disk_keeps_every_old_output(report, monkeypatch):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    outputs = {"--csv": "t.csv", "--markdown": "t.md", "--latex": "t.tex", "--plot": "t.svg"}
    for name in outputs.values():
        Path(name).write_text("earlier")
    path = save(Path("run.jsonl"), record({"cudnn": 2}))
    before = files()
    monkeypatch.setattr(os, "fsync", full_disk)
    result = report(path, *(word for pair in outputs.items() for word in pair))
    assert (result.status, result.err.count("No space left on device"), files()) == (1, 4, before)


def test_as_a_process_it_needs_no_torch_and_no_unicode_terminal(tmp_path):
    path = save(tmp_path / "run.jsonl", record({"cudnn": 2, "λ": 1}))
    command = [sys.executable, "-X", "importtime", "-m", "fastrnn.report", str(path)]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True)
    assert result.returncode == 0 and b"\\u03bb" in result.stdout
    imported = {line.split()[-1] for line in result.stderr.decode().splitlines()}
    assert "pandas" in imported and not {"torch", "matplotlib", "scipy"} & imported


def test_a_saved_run_of_any_name_is_never_replaced(report):
    other = save(Path("night.out"), record({"cudnn": 8}))
    before = other.read_bytes()
    result = report(save(Path("run.jsonl"), record({"cudnn": 8})), "--markdown", other)
    assert (result.status, other.read_bytes()) == (2, before)
