"""The manual's links lead somewhere, its examples run, and its commands have flags that exist."""

import importlib
import re
import shlex
import shutil
from unittest import mock

import pytest

from fastrnn.runners import nn_runners

from ..helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def examples(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return [block for block in blocks if "import " in block]  # The others are signatures and excerpts.


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/data/results-v1.jsonl", "run.jsonl")
    with mock.patch.dict(nn_runners):  # An example may register a runner.
        for example in examples(page):
            exec(example, {})


@pytest.mark.parametrize("command", ["test", "bench", "report", "profile"])
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        importlib.import_module(f"fastrnn.{command}").main(["--help"])
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out))
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    lines = re.findall(rf"^(?:python -m )?fastrnn[. ]{command} (.*)", text, re.MULTILINE)
    used = {word for line in lines for word in shlex.split(line, comments=True) if word.startswith("--")}
    assert used and used <= known
