import errno
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from fastrnn import bench, test
from fastrnn.runners._data.csv import write_csv

from ..helpers import ROOT
from .conftest import BRIEFLY


@pytest.mark.parametrize("command", [test, bench], ids=["test", "bench"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rnns jti", "unknown runner 'jti'; the nearest is 'jit'"),
        ("--control cudn", "the nearest is 'cudnn'"),
        ("--control py jit", "names both py and jit"),
        ("--hiddensize 4", "unknown flag '--hiddensize'; the nearest is '--hiddenSize'"),
        ("--hiddenSize 0", "--hiddenSize: '0': expected a whole number of at least 1"),
        ("--seqLength 1.5", "expected a whole number"),
        ("--seed 99999999999999999999", "below 2^63"),
        ("--executor bogus", "unknown value 'bogus'"),
        ("--fuser old --executor simple", "needs --executor legacy"),
        ("--dtype fp61", "the nearest is 'fp16'"),
        ("--dtype tf32", "tf32 needs an NVIDIA"),
        ("--device gpu", "expected cpu, cuda or cuda:N"),
        ("--device cuda:99", "GPU"),
        ("--rnns gla --hiddenSize 6", "hiddenSize that numHeads divides"),
        ("--rnns hgru --option causal", "KEY=VALUE"),
        ("--rnns hgru --option casual=false", "the nearest is 'causal'"),
        ("--rnns hgru --option causal=maybe", "expected true or false"),
        ("--rnns jit --option causal=false", "belongs to the hgru family"),
        ("--rnns vl_py --option bidirectional=true", "belongs to the lstm and gru families, and none of their runners"),
        ("--rnns jit_dropout jit_layernorm --option bidirectional=true", "belongs to the lstm and gru families"),
        ("--rnns gru_jit --option bidirectional=2", "expected true or false"),
        ("--rnns delta --hiddenSize 6", "delta needs a hiddenSize that numHeads divides"),
        ("--rnns delta --option gate=both", "expected head, channel or none"),
        ("--rnns gla --option gateScale=nan", "expected a number above 0"),
        ("--csv /no/such/folder/out.csv", "cannot write /no/such/folder/out.csv: No such file"),
        ("--csv .", "it is a directory"),
        ("jit", "unexpected argument 'jit'"),
    ],
)
def test_a_bad_command_line_gets_one_line_and_no_work(run, command, arguments, message):
    result = run(command, *arguments.split(), sizes=["--device", "cpu"])
    assert (result.status, result.out, result.frame) == (2, "", None)
    (line,) = result.err.splitlines()
    assert message in line


MANY = " ".join(map(str, range(1, 101)))


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (test, "--hiddenSize 8 16", "only bench takes several values"),
        (test, "--dtype fp32 bf16", "only bench takes several values"),
        (test, "--rnns hgru --option causal=true,false", "only bench takes several values"),
        (bench, "--hiddenSize 8 0", "'0': expected a whole number"),
        (bench, "--dtype fp32 tf32", "tf32 needs an NVIDIA"),
        (bench, "--rnns gla --hiddenSize 8 6", "hiddenSize that numHeads divides"),
        (bench, "--rnns hgru --option causal=true,", "option causal is ''"),
        (bench, "--rnns hgru --option causal=true causal=false", "given twice"),
        (bench, f"--seqLength {MANY} --hiddenSize {MANY} --inputSize {MANY} --miniBatch {MANY}", "100,000,000 cases"),
        (bench, "--seqLength 2 3 --print-json", "--print-json has no place for the sizes"),
        (bench, "--seqLength 2 3 --sep ,", "--sep has no place for the sizes"),
        (bench, "--seqLength 2 3 --rnns sleeps", "name it as --rnns sleeps=FILE.py:CREATOR"),
        (bench, "--group rnn", "the nearest is 'rnns'"),
        (bench, "--cnns resnet180", "the nearest is 'resnet18'"),
        (bench, "--print-json pepp", "the nearest is 'pep'"),
        (bench, "--cuda-pointwise-loop-level 4", "expected 2 or 3"),
        (bench, "--timeout 0", "expected a number above 0"),
        (bench, "--cases /no/such/cases.csv", "cannot read /no/such/cases.csv: No such file"),
        (bench, "--save /no/such/folder/out.jsonl", "cannot save to /no/such/folder/out.jsonl: No such file"),
        (bench, "--save .", "it is a directory"),
        (bench, "--save same --csv ./same", "--save and --csv both name same"),
        (bench, "--gpus 0", "cannot go with --device cpu"),
        (bench, "--device cuda --gpus 0 0", "names a GPU twice"),
        (bench, "--device cuda --gpus 0 99", "GPU"),
        (bench, "--slurm-option time=5", "needs --slurm PARTITION"),
        (bench, "--slurm a --gpus 0", "each job gets one GPU"),
        (bench, "--slurm a --device cuda:1", "use --device cuda"),
        (bench, "--slurm a --slurm-option array=1-9", "cannot set array"),
        (bench, "--slurm a --slurm-option comment=a\nb", "is not KEY=VALUE"),
        (bench, "--slurm a", "sinfo is not on the PATH"),
    ],
    ids=lambda value: str(getattr(value, "__name__", value))[:40],
)
def test_a_bad_sweep_gets_one_line_and_no_work(run, monkeypatch, command, arguments, message):
    monkeypatch.setenv("PATH", "")
    result = run(command, *arguments.split(" "), sizes=["--device", "cpu"])
    assert (result.status, result.out, result.frame) == (2, "", None)
    (line,) = result.err.splitlines()
    assert message in line


def test_list(run):
    result = run(bench, "--list")
    assert result.status == 0
    assert "hgru_accelerated" in result.out


def test_a_failed_write_keeps_the_old_file_and_prints_the_rows(run, tmp_path, monkeypatch):
    def full_disk(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    old = tmp_path / "old.csv"
    old.write_text("earlier results")
    monkeypatch.setattr(Path, "replace", full_disk)
    result = run(test, "--rnns", "py", "--csv", str(old))
    assert (result.status, old.read_text(), list(tmp_path.iterdir())) == (1, "earlier results", [old])
    assert "No space left on device" in result.err
    assert "\npy,lstm," in result.err


def test_text_is_escaped_and_numbers_are_not(tmp_path):
    texts = ["=1+1", "+1", "-x", "@a", "'=b", "a_b&c%", "x|y", "$x", 'a,"b"\nc', "λ"]
    write_csv(pd.DataFrame({"name": texts, "value": -1.5}), tmp_path / "out.csv")
    read = pd.read_csv(tmp_path / "out.csv")
    assert list(read["name"]) == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert set(read["value"]) == {-1.5}


def python(*arguments, hide_gpu=True):
    # On a busy machine, threads that wait for each other are very slow.
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if hide_gpu else {})
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("command", ["test", "bench", "profile"])
def test_help_waits_for_no_large_library(command):
    result = python("-X", "importtime", "-m", f"fastrnn.{command}", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "--rnns" in result.stdout, "argparse" in imported) == (0, True, True)
    assert not imported & {"torch", "pandas", "numpy"}


def test_test_as_a_process():
    result = python("-m", "fastrnn.test", "--rnns", "tests.runners.faulty:cached", "--regime", "default")
    assert result.returncode == 1, result.stdout + result.stderr
    assert ("\ncudnn: pass" in result.stdout, "\ncached: fail" in result.stdout) == (True, True)
    assert "runs on the CPU" in result.stderr


@pytest.mark.gpu
def test_test_as_a_process_on_a_gpu():
    names = ["jit", "hgru", "fused", "vl_fused", "gru_fused"]
    result = python("-m", "fastrnn.test", "--rnns", *names, hide_gpu=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"\n{name}: pass" in result.stdout for name in names), result.stdout
    assert "runs on the CPU" not in result.stderr


def test_bench_as_a_process(tmp_path):
    result = python("-m", "fastrnn.bench", "--csv", str(tmp_path / "results.csv"), *BRIEFLY)
    frame = pd.read_csv(tmp_path / "results.csv")
    assert result.returncode == 0, result.stdout + result.stderr
    names = "cudnn aten jit jit_premul jit_premul_bias jit_simple jit_multilayer py fused hgru_naive hgru gla_naive gla"
    assert (" ".join(frame["name"].unique()), frame["median_ms"].notna().all()) == (names, True)
    assert (set(frame["seqLength"]), set(frame["torch"])) == ({32}, {torch.__version__})
    assert len(result.stderr.splitlines()) == 2  # the two notices, and no warnings


def test_cuda_without_a_gpu(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(bench, "--device", "cuda", "--print-json")
    assert (result.status, result.out) == (2, "")
    assert result.err == "fastrnn.bench: argument --device: 'cuda': no CUDA GPU is available; use --device cpu\n"


@pytest.mark.parametrize("command", [test, bench], ids=["test", "bench"])
@pytest.mark.parametrize("name", ["night.jsonl", "night.out"])
def test_csv_never_replaces_a_saved_run(run, tmp_path, command, name):
    saved = (ROOT / "tests/data/results-v1.jsonl").read_bytes()
    (tmp_path / name).write_bytes(saved)
    result = run(command, "--rnns", "relshift", "--csv", str(tmp_path / name))
    assert (result.status, (tmp_path / name).read_bytes()) == (2, saved)
    assert "saved run" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seqLength", "3,4"], "put spaces between several values"),
        (["--dtype", "fp32,bf16"], "put spaces between several values"),
        (["--seed", "1", "2"], "several seeds go in a --cases file"),
        (["--slurm", ""], "--slurm is empty"),
    ],
)
def test_slips_in_a_sweep_get_their_remedy(run, arguments, message):
    result = run(bench, *arguments)
    assert result.status == 2 and message in result.err


def test_a_choice_takes_any_letter_case(run):
    assert set(run(bench, "--rnns", "relshift", "--dtype", "FP32", *BRIEFLY).frame["dtype"]) == {"fp32"}
