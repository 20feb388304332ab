"""--cell: from a file that holds only a cell to verdicts and tables."""

import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fastrnn import bench, profile, report, test
from fastrnn.factory import _cell_layers
from fastrnn.factory._case import Case
from fastrnn.nn import Recurrent
from fastrnn.runners import RNNRunner, nn_runners, register
from fastrnn.runners._select.cells import cell_runners
from fastrnn.runners._select.registry import BUILT_IN, REPLACEABLE
from fastrnn.runners._select.selection import select

from ..helpers import ROOT
from .conftest import BRIEFLY, SMALL

OWN, SAMPLES = Path(__file__).with_name("own_cells.py"), ROOT / "examples/cells.py"
SAMPLE_NAMES = "Lstm ResetLstm LayerNormLstm NormGru SLstm LiGru ResetFirstGru Spiking AttentionDecoder"
CASE = Case.of(seqLength=6, inputSize=5, hiddenSize=8, miniBatch=2, device="cpu", seed=1)


def without_compile(*names, file=OWN):
    return "--cell", *(f"{file}:{name}" for name in names), "--rnns", *names


def verdicts(result):
    lines = (line.split(": ") for line in result.out.splitlines() if ": " in line and line[0] != " ")
    return {name: verdict for name, verdict, *_ in lines}


@pytest.fixture
def uncompiled(monkeypatch):
    """Each bundle would capture its cell anew, and these tests are of the harness."""
    initialise = Recurrent.__init__
    monkeypatch.setattr(Recurrent, "__init__", lambda *given, **named: initialise(*given, **named, backend="pytorch"))


@pytest.mark.parametrize("name", SAMPLE_NAMES.split())
def test_the_samples_pass_compiled(run, name):
    result = run(test, *without_compile(name, file=SAMPLES), "--regime", "default")
    assert (result.status, verdicts(result)) == (0, {f"{name}_py": "pass", name: "pass"})
    assert set(result.frame["backend"].str.split().str[0]) == {"eager", "stepped"}


def test_parameters_that_were_frozen_at_first_get_their_gradients(run):
    result = run(test, *without_compile("LearntStart"), "--regime", "frozen")
    assert verdicts(result) == {"LearntStart_py": "pass", "LearntStart": "pass"}, result.out


def test_no_trial_runs_the_plain_loop_in_place_of_ours(run, monkeypatch):
    forward, backends = Recurrent.forward, set()

    def noting(layer, xs, *others):
        backends.update([layer.backend(xs, *others).split()[0]] * (len(xs) > 1))
        return forward(layer, xs, *others)

    monkeypatch.setattr(Recurrent, "forward", noting)
    assert verdicts(run(test, *without_compile("Square"))) == {"Square_py": "pass", "Square": "pass"}
    assert backends == {"stepped"}


@pytest.mark.parametrize(
    ("name", "options", "sizes", "inputs"),
    [
        ("Elman", [], "inputSize hiddenSize", [(6, 2, 5), (2, 8)]),
        ("Square", [], "hiddenSize", [(6, 2, 8), (2, 8)]),
        ("low_rank", ["rank=2"], "hiddenSize", [(6, 2, 8), (2, 8)]),
        ("Paired", [], "inputSize hiddenSize", [(6, 2, 5), (2, 8), (2, 8)]),
        ("torch_lstm", [], "inputSize hiddenSize", [(6, 2, 5), (2, 8), (2, 8)]),
        ("LearntStart", [], "inputSize hiddenSize", [(6, 2, 5)]),
        ("Tokens", [], "hiddenSize", [(6, 2), (6, 2), (2, 8)]),
    ],
)
def test_sizes_and_inputs_are_found(name, options, sizes, inputs):
    control, ours, compiled = cell_runners(f"mine={OWN}:{name}", options, CASE)
    assert (control.name, ours.name, compiled.name, ours.family.name) == ("mine_py", "mine", "mine_compile", "mine")
    assert ours.family.sizes == ("seqLength", *sizes.split(), "miniBatch")
    drawn = ours.family.draw(CASE)
    assert [x.shape for key, x in drawn.items() if not key.startswith("cell.")] == inputs


@pytest.mark.parametrize("flags", ["", "--inference", "--dtype bf16", "--dtype fp16"])
def test_cells_of_every_form_pass(run, uncompiled, flags):
    names = "Paired", "torch_lstm", "LearntStart", "Tokens", "Reservoir", "Lazy", "Dropped", "Normed", "Averaged"
    regimes = "--regime", "default", "T1", "fresh", "eval"
    result = run(test, *without_compile(*names), *flags.split(), *regimes, "--miniBatch", "8")
    assert verdicts(result) == {name + end: "pass" for name in names for end in ("_py", "")}
    assert ("verified with training=False" in result.out) == (flags != "--inference")
    assert "output[2]['ih.1.running_mean']" in set(result.frame["tensor"])
    assert "grad cell.hh.weight" not in set(result.frame.query("name == 'Reservoir'")["tensor"])


def test_what_has_no_reference_is_inconclusive(run, uncompiled):
    result = run(test, *without_compile("Noisy", "Counting"), "--regime", "default")
    assert (result.status, set(verdicts(result).values())) == (0, {"inconclusive"})
    assert "draws random numbers" in result.out and "depend on its earlier calls" in result.out


def plant(monkeypatch, fault):
    forward = Recurrent.forward
    monkeypatch.setattr(Recurrent, "forward", lambda layer, xs, state, lengths: fault(forward, layer, xs, state))


def stale_weights(forward, layer, xs, state):
    with torch.no_grad():
        kept = vars(layer).setdefault("kept", layer.cell.hh.weight.clone())
        drift = state @ (kept - layer.cell.hh.weight).t()
    return forward(layer, xs + drift, state)


def overflowing(forward, layer, xs, state):
    """As a back end whose fault only large values show. Under a dispatch mode the plain loop would hide it."""
    return forward(layer, xs if torch.get_default_dtype() == torch.float64 else xs.clamp(-20, 20), state)


@pytest.mark.parametrize(
    ("fault", "regime"),
    [
        (lambda forward, layer, xs, state: forward(layer, xs, state.detach()), "default"),
        (lambda forward, layer, xs, state: forward(layer, xs * 1.001, state), "default"),
        (lambda forward, layer, xs, state: forward(layer, xs.bfloat16().float(), state), "default"),
        (stale_weights, "fresh"),
        (overflowing, "saturated"),
    ],
)
def test_a_fault_of_recurrent_fails_and_can_be_repeated(run, uncompiled, monkeypatch, fault, regime):
    plant(monkeypatch, fault)
    result = run(test, "--cell", f"my cell={OWN}:Square", "--rnns", "my cell", "--regime", regime)
    assert (result.status, verdicts(result)) == (1, {"my cell_py": "pass", "my cell": "fail"})
    command = result.out.partition("to repeat it: python -m fastrnn.test ")[2].splitlines()[0]
    assert verdicts(run(test, *shlex.split(command), sizes=[])) == verdicts(result)


def test_a_spike_that_rounding_decides_is_no_failure(run, uncompiled, monkeypatch):
    """One neuron lies a rounding below its threshold, and ours rounds it up."""
    (control, *_) = cell_runners(f"{SAMPLES}:Spiking", [], CASE)
    kind = type(control.creator(**CASE.keywords()).forward.cell)
    example = kind.example

    def at_the_threshold(cell, T, B):
        xs, v = example(cell, T, B)
        torch.nn.init.eye_(cell.linear.weight), torch.nn.init.zeros_(cell.linear.bias)
        xs[0, 0, 0], v[0, 0] = 1, 0
        return xs, v

    monkeypatch.setattr(kind, "example", at_the_threshold)
    plant(monkeypatch, lambda forward, layer, xs, state: forward(layer, xs * (1 + 2**-23), state))
    result = run(test, *without_compile("Spiking", file=SAMPLES), "--regime", "default")
    assert verdicts(result) == {"Spiking_py": "pass", "Spiking": "inconclusive"} and "threshold" in result.out


def test_a_fallback_is_told_and_an_uncompilable_peer_skipped(run, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)  # It fails before it needs the C++ compiler.
    result = run(test, "--cell", f"{OWN}:Branching", "--regime", "default")
    assert verdicts(result) == {"Branching_py": "pass", "Branching": "pass", "Branching_compile": "skipped"}
    assert "fell back to the plain loop: pytorch (" in result.out and "cannot compile the whole step" in result.out


def test_one_command_makes_a_verified_table(run, uncompiled, monkeypatch):
    monkeypatch.setattr(_cell_layers, "compiled", lambda cell, device: cell)
    result = run(bench, "--cell", f"{OWN}:Square", "--versus", "cudnn", "--nloops", "2", "--warmup", "0")
    rows = result.frame.query("phase == 'train'").set_index("name")
    assert (result.status, list(rows.index)) == (0, ["cudnn", "Square_py", "Square", "Square_compile"])
    assert set(rows["status"]) == {"ok"} and rows["speedup"].notna().all()
    assert rows.loc["Square", ["control", "versus"]].tolist() == ["Square_py", "cudnn"]
    assert rows.loc["Square", "backend"].startswith("pytorch (")
    assert "Square takes no inputSize, and cudnn runs with inputSize=5" in result.err


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_the_compiled_peer_passes(run):
    result = run(test, "--cell", f"{OWN}:Square", "--rnns", "Square_compile", "--regime", "default", "--inference")
    assert verdicts(result) == {"Square_py": "pass", "Square_compile": "pass"}


def test_options_reach_only_the_cells_that_take_them():
    cells, options = [f"{OWN}:Elman", f"{OWN}:low_rank"], ["leak=1/4", "rank=3"]
    elman, low_rank = select([], [], [], options, CASE, cells=cells)
    assert (elman.case.options, low_rank.case.options) == ({"leak": 0.25}, {"rank": 3})
    for runner in elman.runners[:2]:
        assert runner.creator(**elman.case.keywords()).forward.cell.leak == 0.25
    assert low_rank.family.draw(low_rank.case)["cell.hh.0.weight"].shape == (3, 8)


def test_a_sweep_resumes_until_the_cell_is_edited(run, tmp_path, capsys):
    file, saved, cases = tmp_path / "mine.py", tmp_path / "run.jsonl", tmp_path / "cases.csv"
    shutil.copy(OWN, file)
    cases.write_text("hiddenSize,leak\n4,0.25\n8,0.75\n")
    arguments = "--cell", f"=2+2={file}:Elman", "--rnns", "=2+2_py", "--cases", str(cases), "--save", str(saved)
    first = run(bench, *arguments, *BRIEFLY)
    assert first.status == 0 and set(first.frame["name"]) == {"'=2+2_py"}
    assert set(zip(first.frame["hiddenSize"], first.frame["options"], strict=True)) == {
        (4, "leak=0.25"),
        (8, "leak=0.75"),
    }
    assert "has 2 of the 2 cases" in run(bench, *arguments, *BRIEFLY).err
    assert report.main([str(saved)]) == 0 and "=2+2_py" in capsys.readouterr().out

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fastrnn.runners._sweep.run.Run.in_workers", lambda run, tasks: None)
        other = [word.replace(":Elman", ":Paired") for word in arguments]
        assert "2 of the saved cases will be measured again" in run(bench, *other, *BRIEFLY).err
        file.write_text(file.read_text().replace("torch.tanh", "torch.sin"))
        assert "2 of the saved cases will be measured again" in run(bench, *arguments, *BRIEFLY).err


def test_the_sanitizer_watches_a_cell(run, tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(f'#!/bin/sh\nwhile [ "$1" != "{sys.executable}" ]; do shift; done; exec "$@"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    result = run(test, "--cell", f"{OWN}:Square", "--rnns", "Square_py", "--regime", "default", "--sanitize")
    assert "Square_py: pass: clean under memcheck" in result.out


def test_profile(run, uncompiled, tmp_path):
    result = run(profile, *without_compile("Square"), "--nloops", "1", "--out", str(tmp_path / "traces"))
    assert (result.status, set(result.frame["name"])) == (0, {"Square_py", "Square"})


def test_a_creator_may_join_a_cells_family(run):
    result = run(
        test, "--cell", f"{OWN}:Square", "--control", "Square_py", "--rnns", "Square_py", f"{OWN}:without_leak"
    )
    assert verdicts(result) == {"Square_py": "pass", "without_leak": "fail"} and "output[0] has a" in result.out


@pytest.mark.parametrize("command", [test, bench, profile])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("OWN", "expected FILE.py:NAME"),
        ("nowhere.py:Cell", "cannot read nowhere.py"),
        ("OWN:Elmn", "the nearest is 'Elman'"),
        ("OWN:built", "not a class or function that makes a cell"),
        ("OWN:raising", "KeyError: 'no such gate' (at "),
        ("OWN:whole_layer", "takes one step; got LSTM"),
        ("OWN:always_the_same", "must make a new cell"),
        ("OWN:low_rank", "it needs width, rank"),
        ("OWN:OnlyState", "must return the pair (y, state); it returned [3, 8]"),
        ("OWN:Triple", "give it a method example(T, B)"),
        ("OWN:BatchFirst", "time on axis 0 and the batch on axis 1"),
        ("OWN:NoPair", "must return the pair (xs, state)"),
        ("fused=OWN:Elman", "'fused' is taken; write it as LABEL="),
        ("lstm=OWN:Elman", "'lstm' is taken"),
        ("vl=OWN:Elman", "'vl_py' is taken"),
        ("OWN:Elman Elman=OWN:Square", "'Elman' is taken"),
        ("OWN:Elman --option leek=1", "the nearest is 'leak'"),
        ("OWN:Elman --option leak=much", "expected a number"),
        ("OWN:Elman --option hidden_size=3", "use --hiddenSize"),
        ("OWN:Elman --rnns Elman_compil", "the nearest is 'Elman_compile'"),
    ],
)
def test_bad_input_gets_one_line(run, command, arguments, message):
    result = run(command, "--cell", *(word.replace("OWN", str(OWN)) for word in arguments.split()))
    assert (result.status, result.out, result.err.count("\n")) == (2, "", 1) and message in result.err


@pytest.mark.parametrize("name", sorted(REPLACEABLE))
def test_a_users_runner_replaces_a_newer_built_in_one(run, name):
    def creators(names, **others):
        comparisons = select(names, [], [], [], replace(CASE, numHeads=2), **others)
        return [runner.creator for each in comparisons for runner in each.runners if runner.name == name]

    assert creators(["all", f"{name}={OWN}:without_leak"])[0].__name__ == "without_leak"
    (of_cell,) = creators(["all"], cells=[f"{name}={OWN}:Square"])
    assert of_cell is not BUILT_IN[name].creator
    register(RNNRunner(name, nn_runners["py"].creator))
    assert creators([name]) == [nn_runners["py"].creator]
    with pytest.raises(ValueError, match="built-in"):
        register(RNNRunner("fused", nn_runners["py"].creator))


@pytest.mark.parametrize("flags", ["recurrent --option bidirectional=true", "fused_layernorm"])
def test_the_built_in_cells_stack(run, flags):
    result = run(test, "--rnns", *flags.split(), "--numLayers", "2", "--regime", "default", sizes=SMALL)
    assert set(verdicts(result).values()) == {"pass"} and "fell back" not in result.out
