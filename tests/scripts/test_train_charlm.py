import math
import subprocess
import sys
import unicodedata

import pytest
import torch

from ..helpers import ROOT, load_script

SCRIPT = ROOT / "scripts" / "train_charlm.py"
SMALL = ["--steps", "40", "--seqLength", "12", "--miniBatch", "8", "--hiddenSize", "32", "--lr", "0.02"]
TEXT = "déjà vu\nall over again\n" * 20


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)  # 16-bit dtypes switch it off
    module = load_script("train_charlm", monkeypatch)
    with torch.backends.cudnn.flags(enabled=True):  # --dtype fp32 sets a global switch
        yield module


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "text.txt"
    path.write_bytes(TEXT.encode())
    return path


def rows(output, label):
    lines = [line.removeprefix(label).split() for line in output.splitlines() if line.startswith(label)]
    return [[float(cell.replace(",", "")) for cell in line[label == "steps" :]] for line in lines]


def test_both_layers_learn_the_standard_library_alike(hardware, tmp_path):
    command = [sys.executable, SCRIPT, *SMALL, "--device", hardware]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    curves, (speeds,) = rows(result.stdout, "steps"), rows(result.stdout, "tokens/s")
    theirs, ours, *other_seeds = zip(*curves, *rows(result.stdout, "held out"), strict=True)
    assert len(ours) == 11
    assert ours[-2] < ours[0] - 0.5
    assert math.dist(ours, theirs) < min(math.dist(other, theirs) for other in other_seeds) / 4
    assert len(speeds) == 4
    assert min(speeds) > 0
    assert ("fastrnn's backend: pytorch" in result.stdout) == (hardware == "cpu")


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_mixed_precision_learns_a_file(script, file, capsys, hardware, dtype):
    assert script.main([str(file), *SMALL, "--device", hardware, "--dtype", dtype, "--other-seeds", "0"]) == 0
    ((theirs, ours),) = rows(capsys.readouterr().out, "held out")
    assert ours < 0.5
    assert ours == pytest.approx(theirs, abs=0.03)


def test_divergence_exits_1(script, file, capsys):
    assert script.main([str(file), *SMALL, "--device", "cpu", "--lr", "1e38", "--steps", "5"]) == 1
    assert "the loss is not finite with torch.nn and fastrnn" in capsys.readouterr().err


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_byte_order_marks_and_line_ends(script, file, encoding, newline):
    file.write_bytes(f"\ufeff{TEXT}".replace("\n", newline).encode(encoding))
    assert script.read_text(file, None) == script.read_text(file, encoding) == TEXT


def test_joined_files_lose_every_mark(script, file):
    file.write_bytes(TEXT.encode("utf-8-sig") * 2)
    assert script.read_text(file, None) == TEXT * 2


def test_a_separate_accent_joins_its_letter(script, file):
    file.write_bytes(unicodedata.normalize("NFD", TEXT).encode())
    assert script.read_text(file, None) == TEXT


def test_the_shortest_text_in_a_named_encoding(script, file, capsys):
    file.write_bytes(TEXT[:130].encode("latin-1"))
    assert script.main([str(file), *SMALL, "--device", "cpu", "--steps", "2", "--encoding", "latin-1"]) == 0
    assert f"130 characters, {len(set(TEXT))} distinct" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, "", "text.txt: No such file"),
        (b"", "", "has 0 characters"),
        (b"a" * 129, "", "has 129 characters; --seqLength 12 needs at least 130"),
        (b"one\r\ntwo\rcaf\xe9", "", "can't decode byte 0xe9 in position 12"),
        ("no mark".encode("utf-16-le"), "", "holds NUL characters"),
        (b"text", "--encoding utf-9", "unknown encoding: utf-9"),
        (b"text", "--steps 1", "--steps: '1': expected a whole number of at least 2"),
        (b"text", "--hiddenSize 0", "--hiddenSize: '0'"),
        (b"text", "--lr nan", "expected a number above 0"),
        (b"text", "--device cuda:99", "GPU"),
        (b"text", "--dtype tf32", "tf32 needs an NVIDIA"),
        (b"text", "--stepz 3", "the nearest is '--steps'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(script, file, capsys, content, arguments, message):
    file.unlink() if content is None else file.write_bytes(content)
    with pytest.raises(SystemExit) as exit:
        script.main([str(file), *SMALL, "--device", "cpu", *arguments.split()])
    out, err = capsys.readouterr()
    assert (exit.value.code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err
