import dataclasses
import sys
from functools import partial

import pytest
import torch

from fastrnn import test
from fastrnn.factory import gru, lstm
from fastrnn.factory._case import Case
from fastrnn.runners import RNNRunner, nn_runners
from fastrnn.runners._core.runner import Instance

from ..runners.faulty import WRONG

COMPILED = ["compile", "hgru_compile", "polynorm_compile"]
# With the module that each needs, and its package.
PEERS = {
    "hgru_accelerated": ("accelerated_scan.complex", "accelerated-scan"),
    "scan_accelerated": ("accelerated_scan.complex", "accelerated-scan"),
    "gla_fla": ("fla.ops.gla", "fla-core"),
    "gla_fla_recurrent": ("fla.ops.gla", "fla-core"),
    "delta_fla": ("fla.ops.gated_delta_rule", "fla-core"),
    "delta_cudnn": ("cudnn.linear_attention.ops", "nvidia-cudnn-frontend"),
    "polynorm_liger": ("liger_kernel.ops.poly_norm", "liger-kernel"),
}
PLAIN = [name for name, runner in nn_runners.items() if name not in (*COMPILED, *PEERS) and not runner.unverifiable]
BOTH_WAYS = ["--option", "bidirectional=true"]
OTHER_OPTIONS = {
    "hgru": ["causal=false"],
    "gla": ["valueSize=3", "gateScale=8"],
    "delta": ["gate=channel", "valueSize=3", "valueHeads=2"],
}
# For tests that are not about the regimes.
AS_REQUESTED = ["--regime", "default"]


def verdicts(result):
    """A regime that a runner refuses is not a verdict on it."""
    frame = result.frame.query("regime.isna() or verdict != 'skipped'")
    return {name: set(rows["verdict"]) for name, rows in frame.groupby("name")}


@pytest.mark.parametrize("layers", ["1", "3"])
@pytest.mark.parametrize("family", sorted({nn_runners[name].family.name for name in PLAIN}))
def test_every_runner_passes(run, hardware, family, layers):
    names = [name for name in PLAIN if nn_runners[name].family.name == family]
    options = OTHER_OPTIONS.get(family) if layers == "3" else None
    flags = ["--numLayers", layers, "--device", hardware, "--dtype", "fp32"]
    flags += ["--option", *options] if options else AS_REQUESTED if layers == "3" else []
    result = run(test, "--rnns", *names, *flags)
    expected = {name: {"skipped" if (name, layers) == ("jit_simple", "3") else "pass"} for name in names}
    assert (verdicts(result), result.status) == (expected, 0), result.out


@pytest.mark.parametrize("family", ["lstm", "gru"])
def test_every_runner_goes_both_ways_or_is_skipped(run, hardware, family):
    names = [name for name in PLAIN if nn_runners[name].family.name == family]
    flags = "--numLayers", "2", "--device", hardware, "--dtype", "fp32"
    result = run(test, "--rnns", *names, *BOTH_WAYS, *flags, *AS_REQUESTED)
    expected = {name: {"skipped" if name == "jit_simple" else "pass"} for name in names}
    assert (verdicts(result), result.status) == (expected, 0), result.out
    assert (result.frame["tensor"] == "grad weight_hh_l1_reverse").sum() == len(set(names) - {"jit_simple"})


@pytest.mark.parametrize("control", ["cudnn", "gru_cudnn"])
def test_a_reverse_direction_that_is_not_reversed_fails(run, monkeypatch, control):
    name = {"cudnn": "py", "gru_cudnn": "gru_jit"}[control]
    nn_runners[name] = dataclasses.replace(nn_runners[name], creator=partial(nn_runners[name].creator, script=False))
    assert run(test, "--rnns", name, *BOTH_WAYS).status == 0
    monkeypatch.setattr(torch.Tensor, "flip", lambda x, axis: x)
    result = run(test, "--rnns", name, *BOTH_WAYS)
    assert (result.status, verdicts(result)[control]) == (1, {"pass"})
    assert f"{name}: fail: y " in result.out


@pytest.mark.parametrize("fault", [None, "r before the product", "bias outside r", "z swapped"])
def test_gru_variants_fail(run, monkeypatch, fault):
    def cell(x, h, w_ih, w_hh, b_ih, b_hh):
        x_r, x_z, x_n = (x @ w_ih.T + b_ih).chunk(3, 1)
        h_r, h_z, h_n = (h @ w_hh.T + b_hh).chunk(3, 1)
        r, z, w_n, b_n = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid(), w_hh.chunk(3)[2], b_hh.chunk(3)[2]
        wrong = {"r before the product": (r * h) @ w_n.T + r * b_n, "bias outside r": r * (h @ w_n.T) + b_n}
        return torch.lerp((x_n + wrong.get(fault, r * h_n)).tanh(), h, 1 - z if fault == "z swapped" else z)

    monkeypatch.setattr(gru, "gru_cell", cell)
    nn_runners["mine"] = RNNRunner("mine", partial(gru.gru_creator, script=False), family=gru.FAMILY)
    result = run(test, "--rnns", "mine")
    assert ("mine: fail: y " if fault else "mine: pass") in result.out
    assert result.status == bool(fault)


@pytest.mark.parametrize(("name", "forms"), [("fused", lstm.FORMS), ("vl_fused", lstm.FORMS), ("gru_fused", gru.FORMS)])
def test_our_layers_get_cudnns_allowance_only_when_it_runs(name, forms):
    def yardsticks(label, dtype=torch.float32):
        runner = dataclasses.replace(nn_runners[name], backend=lambda bundle, case: label)
        return Instance(runner, Case.of(inputSize=2, hiddenSize=2, device="cpu", dtype=dtype)).yardsticks()

    assert yardsticks("cuda (cluster)") == (forms.library, forms.stepwise)
    assert yardsticks("cuda (cluster)", torch.bfloat16) == (forms.library, forms.narrow)
    assert yardsticks("pytorch (too large)") == (forms.library, forms.stepwise, forms.like_cudnn)


@pytest.mark.parametrize("name", COMPILED)
def test_compiled_runners_pass(run, hardware, name):
    result = run(test, "--rnns", name, "--device", hardware, "--regime", "default", "fresh", "second_backward")
    assert f"{name}: pass" in result.out, result.out
    assert result.frame["backend"].iloc[-1].startswith("inductor")


def test_gla_with_a_gate_for_each_head(run, hardware):
    options = "--option", "gate=head", "--dtype", "bf16", "--device", hardware
    assert verdicts(run(test, "--rnns", "gla", "gla_recurrent", *options))["gla"] == {"pass"}


def test_the_delta_rule_without_gates(run, hardware):
    flags = "--option", "gate=none", "--dtype", "bf16", "--device", hardware, "--hiddenSize", "64"
    result = run(test, "--rnns", "delta_chunk", *flags, "--regime", "default", "saturated", "resets", "long_memory")
    assert verdicts(result) == {"delta_naive": {"pass"}, "delta_chunk": {"pass"}}, result.out
    assert set(result.frame["tensor"]) == {"o", "grad q", "grad k", "grad v", "grad beta"}


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_sixteen_bits(run, hardware, dtype):
    result = run(
        test, "--rnns", "jit", "fused", "gru_fused", "hgru", "gla", "scan", "--dtype", dtype, "--device", hardware
    )
    found = verdicts(result)
    assert (found["hgru"], found["gla"], found["scan"], result.status) == ({"pass"}, {"pass"}, {"skipped"}, 0), (
        result.out
    )
    assert "pass" in found["fused"] & found["gru_fused"]


@pytest.mark.parametrize("fault", WRONG)
def test_a_fault_fails_and_names_its_tensor(run, fault):
    result = run(test, "--rnns", fault, "py", *AS_REQUESTED)
    failed = result.frame.query("verdict == 'fail'")
    assert result.status == 1
    assert set(failed["name"]) == {fault}
    assert WRONG[fault][0] in set(failed["tensor"])
    assert f"testing {fault}..." in result.out
    assert f"{fault}: fail: " in result.out
    assert "py: pass" in result.out


def test_every_output_and_gradient_is_checked(run):
    tensors = run(test, "--rnns", "jit", "jit_simple", *AS_REQUESTED).frame.groupby("name")["tensor"].apply(list)
    gradients = [
        f"grad {name}" for name in ("x", "h0", "c0", "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
    ]
    assert tensors["jit"] == ["y", "h", "c", *gradients]
    assert tensors["jit_simple"] == ["h", "c", *gradients]


def test_check_grad_false_skips_gradients(run):
    result = run(test, "--rnns", "scaled_gradient", "--check_grad", "False")
    assert (result.status, set(result.frame["tensor"])) == (0, {"y", "h", "c"})


def test_a_crash_has_a_traceback_only_when_verbose(run):
    quiet, verbose = run(test, "--rnns", "crashes", "jit"), run(test, "--rnns", "crashes", "jit", "--verbose")
    assert (quiet.status, verdicts(quiet)["crashes"], verdicts(quiet)["jit"]) == (1, {"error"}, {"pass"})
    assert "crashes: error: ZeroDivisionError: boom" in quiet.out
    assert "Traceback" not in quiet.out + quiet.err
    assert "Traceback" in verbose.err
    assert "prim::Loop" in verbose.out


def test_inconclusive_fails_only_when_strict(run):
    def sloppy(tensors, case):
        return {name: y * 1.05 for name, y in nn_runners["py"].family.reference(tensors, case).items()}

    nn_runners["py"] = dataclasses.replace(nn_runners["py"], yardsticks=(sloppy,))
    lenient, strict = run(test, "--rnns", "py"), run(test, "--rnns", "py", "--strict")
    assert (lenient.status, strict.status) == (0, 1)
    assert "py: inconclusive" in lenient.out


@pytest.mark.parametrize("name", PEERS)
def test_a_missing_peer_is_skipped_with_its_install_command(run, monkeypatch, name):
    module, package = PEERS[name]
    monkeypatch.setitem(sys.modules, module, None)
    result = run(test, "--rnns", name)
    assert (result.status, verdicts(result)[name]) == (0, {"skipped"})
    assert f"pip install {package}" in result.out


@pytest.mark.gpu
# fla's chunks tune themselves for minutes, and cuDNN takes no such sizes.
@pytest.mark.parametrize("name", [name for name in PEERS if name not in ("gla_fla", "delta_fla", "delta_cudnn")])
def test_peers_pass(run, name):
    pytest.importorskip(PEERS[name][0])
    result = run(test, "--rnns", name, "--device", "cuda", *AS_REQUESTED)
    assert verdicts(result)[name] == {"pass"}, result.out


def test_a_library_summing_many_tokens_is_no_false_alarm(run, hardware):
    sizes = ["--seqLength", "100", "--miniBatch", "400", "--dtype", "fp32", "--device", hardware]
    names = ["cudnn", "aten", "fused", "gru_cudnn", "gru_fused"]
    result = run(test, "--rnns", *names, *sizes, *AS_REQUESTED)
    assert verdicts(result) == {name: {"pass"} for name in names}, result.out


def test_a_dropout_runner_must_drop(run):
    honest = nn_runners["jit_dropout"]
    nn_runners["jit_dropout"] = dataclasses.replace(honest, creator=lambda **kw: honest.creator(**kw | {"dropout": 0}))
    result = run(test, "--rnns", "jit_dropout", "--numLayers", "2")
    assert "cudnn_dropout: pass" in result.out
    assert "jit_dropout: fail: outputs never change" in result.out


def test_a_creator_with_only_the_classic_keywords(run):
    def helper(seqLength, numLayers, inputSize, hiddenSize, miniBatch, device, seed):
        return nn_runners["py"].creator(**locals())

    nn_runners["classic"] = RNNRunner("classic", lambda **keywords: helper(**keywords))
    assert verdicts(run(test, "--rnns", "classic"))["classic"] == {"pass"}
    assert verdicts(run(test, "--rnns", "classic", "--dtype", "bf16"))["classic"] == {"skipped"}
    assert verdicts(run(test, "--rnns", "classic", "--option", "bidirectional=false"))["classic"] == {"pass"}
    result = run(test, "--rnns", "classic", *BOTH_WAYS)
    assert "classic: skipped: its creator does not take the option bidirectional" in result.out


def test_a_line_for_each_runner_and_a_summary(run):
    quiet = run(test, "--rnns", "py", "wrong_shape", *AS_REQUESTED).out.splitlines()
    assert quiet[:5] == ["testing cudnn...", "cudnn: pass", "testing py...", "py: pass", "testing wrong_shape..."]
    assert quiet[5].startswith("wrong_shape: fail: h has shape") and quiet[-1] == "2 pass, 1 fail"
    assert "grad bias_hh_l0" in run(test, "--rnns", "py", "--verbose", *AS_REQUESTED).out
