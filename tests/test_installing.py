"""Installs the wheel that the sdist builds, and uses it as someone would who has only the required packages."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastrnn
from fastrnn.__main__ import main
from fastrnn.ops._runtime import backend, nvrtc

ROOT = Path(__file__).parent.parent
PACKAGES = {"fastrnn": "fastrnn", "factory": "fastrnn/factory", "runners": "fastrnn/runners"}
METADATA = ["setup.cfg", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE", "CITATION.cff"]
HIDDEN = ["triton", "cuda", "submitit", "fla", "liger_kernel", "accelerated_scan", "torchvision"]
SMALL = ["--seqLength", "3", "--inputSize", "4", "--hiddenSize", "4", "--miniBatch", "2"]
# In a module of the working directory, which also shows what the command's process has imported.
USERS_CODE = """
import factory, fastrnn.factory
assert factory.OWNER == "factory_boy" and "site" in fastrnn.factory.__file__.split("/"), fastrnn.factory.__file__
creator = fastrnn.factory.pytorch_lstm_creator
"""


def files_under(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found}


def run(*command, cwd, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(source, site):
    """From a copy, which keeps build files out of the checkout."""
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in METADATA:
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    (sdist,) = (source / "dist").iterdir()
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, sdist, cwd=source)


def test_the_wheel_works_without_triton_a_gpu_or_the_extras(tmp_path):
    site, work = tmp_path / "site", tmp_path / "work"
    install(tmp_path / "source", site)
    information = f"fastrnn-{fastrnn.__version__}.dist-info"
    assert {path.name for path in site.iterdir()} == {"bin", "fastrnn", information}
    sources = {f"{place}/{name}" for folder, place in PACKAGES.items() for name in files_under(ROOT / folder)}
    assert {f"fastrnn/{name}" for name in files_under(site / "fastrnn")} == sources
    assert "fastrnn/ops/_rnn/cuda/forward.cu" in sources and list((site / information).rglob("LICENSE"))

    (site / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))\n")
    (site / "factory.py").write_text("OWNER = 'factory_boy'\n")
    work.mkdir()
    (work / "mine.py").write_text(USERS_CODE)

    def command(*arguments):
        return run(site / "bin/fastrnn", *arguments, *SMALL, cwd=work, PYTHONPATH=str(site), CUDA_VISIBLE_DEVICES="")

    tested = command("test", "--rnns", "fused", "mine:creator", "--regime", "default")
    assert "\nfused: pass" in tested and "\ncreator: pass" in tested

    ours = ["fused", "gru_fused", "vl_fused", "hgru", "scan", "gla", "delta", "polynorm", "relshift"]
    peers = {"gla_fla": "fla-core", "polynorm_liger": "liger-kernel", "scan_accelerated": "accelerated-scan"}
    command("bench", "--rnns", *ours, *peers, "--nloops", "1", "--warmup", "0", "--no-verify", "--csv", "run.csv")
    rows = fastrnn.read_results(work / "run.csv").query("phase == 'train'").set_index("name")
    assert (rows.loc[ours, "median_ms"] > 0).all() and set(rows.loc[ours, "backend"]) == {"pytorch (cpu)"}
    for name, package in peers.items():
        assert rows.at[name, "status"] == "skipped" and f"pip install {package}" in rows.at[name, "note"]


def test_on_a_gpu_the_backend_names_the_missing_package(monkeypatch):
    monkeypatch.setattr(backend, "_HAS_TRITON", False)
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert backend.choose_backend(torch.device("cuda"), torch.float32) == (False, "pytorch (triton is not installed)")
    assert nvrtc.obstacle.__wrapped__(90) == "cuda-bindings is not installed"


@pytest.mark.parametrize("name", ["test", "bench", "report", "profile"])
def test_each_subcommand_is_listed_and_gets_its_flags(capsys, name):
    assert main(["--help"]) == 0 and f"\n  {name} " in capsys.readouterr().out
    with pytest.raises(SystemExit, match="2"):
        main([name, "--verbos"])
    assert capsys.readouterr().err == f"fastrnn.{name}: unknown flag '--verbos'; the nearest is '--verbose'\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "expected a command"), (["--rnns", "jit"], "expected a command"), (["bnech"], "the nearest is 'bench'")],
)
def test_a_missing_or_mistyped_command_gets_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n"), message in err) == ("", 1, True)


def test_the_citation_has_the_version_that_the_command_prints(capsys):
    assert main(["--version"]) == 0
    assert f"\nversion: {capsys.readouterr().out.split()[1]}\n" in (ROOT / "CITATION.cff").read_text()


def test_layers_and_operations_load_on_first_use():
    program = (
        "import sys, fastrnn; early = 'torch' in sys.modules; "
        "print(early, fastrnn.nn.LSTM.__name__, fastrnn.ops.gla.__name__, 'pandas' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.split() == ["False", "LSTM", "gla", "False"], result.stderr
