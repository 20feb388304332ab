"""Users' own creators, controls and families on the command line."""

import re
import shlex
import textwrap
from xml.etree import ElementTree

import pytest
import torch

from fastrnn import bench, profile, test
from fastrnn.factory import Family, ModelDef, Regime, simple_backward, simple_backward_setup
from fastrnn.runners import RNNRunner, register

from ..helpers import ROOT

EXAMPLE = ROOT / "examples" / "min_gru.py"
QUICK = ["--nloops", "2", "--warmup", "0"]
LSTM = """
import torch
from fastrnn.factory import lstm_creator

def mine(**keywords):
    return lstm_creator(script=False, **keywords)

def stale(**keywords):
    bundle = mine(**keywords)

    def forward(*inputs):
        y, state = bundle.forward(*inputs)
        return torch.cat([y[:64], y[63:-1]]), state

    return bundle._replace(forward=forward)
"""


@pytest.fixture
def write(tmp_path):
    def write(code, name="my cell.py", encoding="utf-8"):
        (tmp_path / name).write_bytes(textwrap.dedent(code).encode(encoding))
        return tmp_path / name

    return write


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_manuals_example_becomes_a_verified_row(run, hardware, dtype):
    flags = ["--rnns", f"{EXAMPLE}:scan", "--control", f"{EXAMPLE}:loop", "--dtype", dtype, "--device", hardware]
    result = run(bench, *flags, *QUICK)
    rows = result.frame.query("phase == 'train' and clock == 'wall'")
    assert rows[["name", "control", "status"]].values.tolist() == [["loop", "loop", "ok"], ["scan", "loop", "ok"]]
    assert rows["speedup"].notna().all()
    assert "not tried" not in result.out


def test_a_wrong_form_of_a_new_cell_fails(run, write):
    path = write(EXAMPLE.read_text().replace("z.sigmoid() * c, h)", "z.sigmoid() * c, h.detach() + 0 * h)"))
    result = run(test, "--rnns", f"{path}:scan", "--control", f"{path}:loop")
    assert (result.status, set(result.frame.query("verdict == 'fail'")["tensor"])) == (1, {"grad h"})


def test_the_manual_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "own-kernel.md").read_text()
    cells = EXAMPLE.read_text().partition("class Loop")[2].partition("\n\n\ndef bundle")[0]
    assert f"class Loop{cells}" in page


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_creator_joins_the_lstm_family_under_its_label(run, write, encoding, newline):
    path = write(LSTM.replace("\n", newline), encoding=encoding)
    result = run(test, "--rnns", f"a=b={path}:mine", "fastrnn.factory:lstm_creator", "--regime", "default")
    assert result.status == 0, result.out
    assert set(result.frame["name"]) == {"cudnn", "a=b", "lstm_creator"}
    assert set(result.frame["family"]) == {"lstm"}


def test_a_creator_joins_its_controls_family(run):
    result = run(test, "--rnns", "fastrnn.factory.scan:scan_creator", "--control", "scan_naive")
    assert (result.status, set(result.frame["family"])) == (0, {"scan"})
    assert {"long_memory", "saturated", "tiny", "T1", "T3", "odd", "strided"} <= set(result.frame["regime"])


def test_profile_takes_a_creator(write, tmp_path, capsys):
    sizes = ["--seqLength", "2", "--inputSize", "2", "--hiddenSize", "2", "--device", "cpu"]
    assert profile.main(["--rnns", f"{write(LSTM)}:mine", "--nloops", "1", "--out", str(tmp_path / "t"), *sizes]) == 0
    assert "mine" in capsys.readouterr().out


def test_a_failure_says_where_and_its_command_repeats_it(run, write, tmp_path):
    plot = tmp_path / "errors.svg"
    result = run(test, "--rnns", f"$x_1$={write(LSTM)}:stale", "--seqLength", "70", "--plot", str(plot))
    row = result.frame.query("verdict == 'fail' and tensor == 'y'").iloc[0]
    assert (result.status, row["regime"], row["first_step"]) == (1, "default", 64)
    assert row["error"] > row["allowed"]
    assert f"worst at index {row['worst_index']}" in result.out
    assert "first wrong at step 64: a border between chunks of 64 steps" in result.out
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert all(f"<!-- {text} -->" in plot.read_text() for text in ("$x_1$", "lstm: y, default", "time step"))

    command = result.out.partition("to repeat it: python -m fastrnn.test ")[2].splitlines()[0]
    again = run(test, *shlex.split(command), sizes=[])
    assert set(again.frame["regime"]) == {"default"}
    assert again.frame.query("verdict == 'fail' and tensor == 'y'")["error"].tolist() == [row["error"]]


@pytest.mark.parametrize(
    ("code", "parts"),
    [
        ("x = 1\ndef mine(:\n", ["SyntaxError", "my cell.py:2"]),
        ("\nimport no_such_package\n", ["no_such_package", "my cell.py:2: import no_such_package"]),
        ("import sys\nsys.exit(3)\n", ["SystemExit", "my cell.py:2"]),
        ("def mien(): pass\n", ["has no 'mine'", "the nearest is 'mien'"]),
        ("mine = 3\n", ["is a int, not a creator"]),
    ],
)
def test_a_file_that_cannot_be_loaded(run, write, code, parts):
    result = run(test, "--rnns", f"{write(code)}:mine")
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1)
    assert all(part in result.err for part in parts), result.err


def test_a_file_that_is_missing_or_names_no_creator(run, write):
    assert "cannot read gone.py" in run(test, "--rnns", "gone.py:mine").err
    assert "my cell.py:CREATOR" in run(test, "--rnns", str(write(LSTM))).err
    assert "UTF-16" in run(test, "--rnns", f"{write(LSTM, encoding='utf-16')}:mine").err


@pytest.mark.parametrize(
    ("body", "parts"),
    [
        ("return None", ["returned None, not a ModelDef", "my cell.py:2"]),
        ("return honest(**k)._replace(forward=3)", ["forward that is a int", "my cell.py:2"]),
        ("return 1 / 0", ["ZeroDivisionError", "my cell.py:3: return 1 / 0"]),
        ("return honest(**k | {'inputSize': 2})", ["x is [6, 3, 2]", "expected [6, 3, 5]", "my cell.py:2"]),
        ("return honest(**k | {'seed': 1})", ["does not start from the control's seeded values", "my cell.py:2"]),
    ],
)
def test_a_creator_that_goes_wrong(run, write, body, parts):
    path = write(f"from fastrnn.factory import lstm_creator as honest\ndef mine(**k):\n    {body}\n")
    result = run(test, "--rnns", f"{path}:mine", "--regime", "default")
    assert result.status == 1
    assert all(part in result.out for part in parts), result.out
    assert "Traceback" not in result.out + result.err


def test_a_registered_family_has_its_own_regimes(run):
    def draw(case):
        return {"x": case.randn(case.seqLength, case.hiddenSize)}

    def creator(forward):
        def create(seqLength, hiddenSize, **_):
            return ModelDef([torch.randn(seqLength, hiddenSize)], [], forward, simple_backward_setup, simple_backward)

        return create

    family = Family(
        name="running_sum",
        control="cumsum",
        sizes=("seqLength", "hiddenSize"),
        draw=draw,
        reference=lambda tensors, case: {"sums": tensors["x"].cumsum(0)},
        regimes=(Regime("large", lambda tensors, case: {"x": 1000 * tensors["x"]}),),
        time_axes={"x": 0, "sums": 0},
    )
    register(
        RNNRunner("cumsum", creator(lambda x: x.cumsum(0)), family=family),
        RNNRunner("clamped", creator(lambda x: x.cumsum(0).clamp(-100, 100)), family=family),
    )
    result = run(test, "--rnns", "clamped")
    assert "cumsum: pass" in result.out
    assert set(result.frame.query("verdict == 'fail'")["regime"]) == {"large"}
    with pytest.raises(ValueError, match="built-in"):
        register(RNNRunner("cudnn", print))


def test_the_manuals_python_runs(run, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT)
    _, *blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "own-kernel.md").read_text(), re.DOTALL)
    for block in blocks:
        exec(block, {})
    assert {"candidate: pass", "cumsum: pass"} <= set(re.findall(r"^\w+: \w+", capsys.readouterr().out, re.MULTILINE))


CREATORS = """
import sys, types
import torch
from fastrnn.factory import ModelDef, simple_backward, simple_backward_setup

def plain(device, **others):
    return ModelDef([torch.randn(4, 3, device=device)], [], torch.sin, simple_backward_setup, simple_backward)

def first_row(**keywords):
    return plain(**keywords)._replace(backward_setup=lambda y: simple_backward_setup(y[0]))

def unlisted(**keywords):
    return plain(**keywords)._replace(forward=torch.nn.Linear(3, 5, bias=False, device=keywords["device"]))

def boxed(**keywords):
    bundle = plain(**keywords)
    return bundle._replace(inputs=[types.SimpleNamespace(x=bundle.inputs[0])], forward=lambda box: box.x.sin())

def exits(**keywords):
    sys.exit(3)

def needy(width, **others):
    pass
"""


@pytest.mark.parametrize(
    ("control", "message"),
    [
        ("unlisted", r"cell.py:12\) leaves a tensor of shape \[5, 3\] out of params"),
        ("boxed", r"input box.x of forward \(at .*cell.py:17\) is inside an object"),
        ("exits", r"SystemExit: 3 \(at .*cell.py:20"),
        ("needy", r"cell.py:22\) is given only seqLength.*'width'"),
    ],
)
def test_a_control_that_cannot_be_checked_in_full_says_why(run, write, control, message):
    spec = f"{write(CREATORS)}:{control}"
    result = run(test, "--rnns", spec, "--control", spec)
    assert result.status == 1
    assert re.search(message, result.frame["note"].iloc[0])


def test_a_backward_that_starts_from_less_than_the_controls_is_flagged(run, write):
    path = write(CREATORS)
    result = run(bench, "--rnns", f"{path}:first_row", "--control", f"{path}:plain", *QUICK)
    assert result.frame.query("name == 'first_row'")["note"].str.contains("from 3 elements .* from 12").all()
