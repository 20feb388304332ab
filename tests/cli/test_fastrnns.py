"""What scripts and parsers written for PyTorch's fastrnns rely on."""

import csv
import json
import pkgutil

import pytest
import torch

from fastrnn import bench, factory, profile, test
from fastrnn.runner import RNNRunner, get_nn_runners, nn_runners

from ..runners.timing.timing_helpers import hooked
from .conftest import BRIEFLY

SIZES = {"seqLength": 4, "numLayers": 1, "inputSize": 3, "hiddenSize": 2, "miniBatch": 2, "device": "cpu", "seed": 17}


def test_every_runner_is_in_its_family_with_the_control_first():
    families = {}
    for name, runner in nn_runners.items():
        families.setdefault(runner.family, []).append(name)
    assert [family.control for family in families] == [names[0] for names in families.values()]
    assert {family.name: " ".join(names) for family, names in families.items()} == {
        "lstm": "cudnn aten py jit jit_premul jit_premul_bias jit_simple jit_multilayer compile fused recurrent",
        "lstm_dropout": "cudnn_dropout jit_dropout",
        "lstm_layernorm": "py_layernorm jit_layernorm jit_layernorm_decom fused_layernorm cudnn_layernorm",
        "vl_lstm": "vl_cudnn vl_py vl_jit vl_fused",
        "gru": "gru_cudnn gru_jit gru_fused",
        "hgru": "hgru_naive hgru_jit hgru_compile hgru hgru_accelerated",
        "scan": "scan_naive scan scan_accelerated",
        "gla": "gla_naive gla_recurrent gla_chunk gla gla_fla gla_fla_recurrent",
        "delta": "delta_naive delta_recurrent delta_chunk delta delta_fla delta_cudnn",
        "polynorm": "polynorm_torch polynorm_compile polynorm polynorm_liger",
        "relshift": "relshift_torch relshift",
        "resnet": "resnet18 resnet50 resnet18_jit resnet50_jit",
    }


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("runner", "RNNRunner nn_runners get_nn_runners DummyContext DisableCuDNN"),
        ("runners", "RNNRunner nn_runners get_nn_runners DummyContext DisableCuDNN"),
        ("test", "test_rnns test_vl_py assertEqual"),
        ("bench", "trainbench BenchResult"),
        ("cells", "lstm_cell flat_lstm_cell premul_lstm_cell premul_lstm_cell_no_bias gru_cell"),
        ("custom_lstms", "script_lstm script_lnlstm LSTMState"),
        ("factory", "ModelDef flatten_list lstm_inputs varlen_lstm_inputs simple_backward simple_backward_setup"),
        ("factory", "lstm_backward_setup varlen_lstm_backward_setup imagenet_cnn_creator"),
        ("factory", "pytorch_lstm_creator lstm_creator lstm_premul_creator lstm_premul_bias_creator lnlstm_creator"),
        ("factory", "lstm_simple_creator lstm_multilayer_creator dropoutlstm_creator layernorm_pytorch_lstm_creator"),
        ("factory", "varlen_pytorch_lstm_creator varlen_lstm_creator"),
    ],
)
def test_a_star_import_gives_the_names(module, names):
    imported = {}
    exec(f"from fastrnn.{module} import *", imported)
    assert set(names.split()) <= imported.keys()
    assert not hasattr(pkgutil.resolve_name(f"fastrnn.{module}"), "unheard_of")


def test_a_script_hands_its_own_flags_to_the_test_functions(capsys):
    flags = SIZES | {"check_grad": False, "verbose": True}
    test.test_vl_py(**flags)
    for _, creator, context in get_nn_runners("aten"):
        with context():
            test.test_rnns(creator, factory.pytorch_lstm_creator, **flags)
    out = capsys.readouterr().out
    assert (out.count("experiment: pass"), "grad x" in out) == (2, False)


def test_a_script_drives_trainbench():
    for name, creator, context in get_nn_runners("aten", "jit_simple", "vl_py"):
        with context():
            result = bench.trainbench(name, creator, 3, 1, *SIZES.values())
        assert result._fields == ("name", "avg_fwd", "std_fwd", "info_fwd", "avg_bwd", "std_bwd", "info_bwd")
        assert (result.name, len(result.info_bwd.tolist())) == (name, 3)
        assert result.std_bwd == pytest.approx(result.info_bwd.std().item())


@pytest.mark.parametrize("unpacks", [True, False])
def test_without_a_setup_backward_gets_the_outputs(unpacks):
    given = []
    backward = (lambda y, state: given.append(y)) if unpacks else (lambda out: given.append(out[0]))

    def creator(**keywords):
        return factory.pytorch_lstm_creator(**keywords)._replace(backward_setup=None, backward=backward)

    bench.trainbench("mine", creator, nloops=1, warmup=0, **SIZES)
    assert [y.shape for y in given] == [(4, 2, 2)]


def test_the_seeded_inputs_and_cotangents():
    x, state, weights, module = factory.lstm_inputs(**SIZES | {"numLayers": 2}, dropout=0.5, return_module=True)
    assert (module.dropout, weights[1][0] is module.weight_ih_l1) == (0.5, True)
    y, gradient = factory.lstm_backward_setup(module(x, state), 0)
    assert torch.equal(gradient, factory.simple_backward_setup(y, 0)[1])
    for _ in range(2):
        factory.simple_backward(y, gradient, retain_graph=True)

    sequences, lengths, state, weights, module = factory.varlen_lstm_inputs(**SIZES, return_module=True)
    bundle = factory.varlen_lstm_creator(**SIZES)
    torch.testing.assert_close([sequences, state, *weights[0]], list(bundle.inputs), rtol=0, atol=0)
    padded, gradient = factory.varlen_lstm_backward_setup(bundle.forward(*bundle.inputs), 0)
    assert (len(padded), gradient.shape) == (max(lengths), padded.shape)


def test_the_json_formats_and_their_groups(run):
    names = ["cudnn_dropout", "cudnn_layernorm", "relshift_torch"]
    flags = ["--rnns", *names, "--variable_lstms", *BRIEFLY, "--nloops", "2", "--print-json"]
    oss, pep = run(bench, *flags), run(bench, *flags, "pep")
    (line,) = oss.out.splitlines()
    variable = ["vl_cudnn", "vl_jit", "vl_py", "vl_fused"]
    assert {group: list(means) for group, means in json.loads(line).items()} == {
        "lstm": ["cudnn_dropout", "py_layernorm", "cudnn_layernorm"],
        "lstm-backward": ["cudnn_dropout", "py_layernorm"],
        **dict.fromkeys(["vl_lstm", "vl_lstm-backward"], variable),
        **dict.fromkeys(["relshift", "relshift-backward"], names[2:]),
    }
    mean = oss.frame.query("name == 'vl_py' and phase == 'backward'")["mean_ms"].item()
    assert json.loads(line)["vl_lstm-backward"]["vl_py"] == pytest.approx(mean)

    start = 'Caffe2Observer {"type": "NET", "metric": "vl_lstm-backward-vl_py", "unit": "ms", "value": "'
    lines = pep.out.splitlines()
    values = [float(line.removeprefix(start).removesuffix('"}')) for line in lines if line.startswith(start)]
    mean = pep.frame.query("name == 'vl_py' and phase == 'backward'")["mean_ms"].item()
    assert (len(lines), sum(values) / 2) == (2 * 15, pytest.approx(mean))


@pytest.mark.parametrize(("separator", "missing"), [(" ", "None"), (",", ""), ("\t", "")])
def test_sep_always_gives_seven_columns(run, separator, missing):
    nn_runners["a, b"] = hooked("a, b", lambda part, x: None)
    result = run(bench, "--control", "a, b", "--rnns", "a, b", *BRIEFLY, "--sep", separator)
    header, row = csv.reader(result.err.splitlines(), delimiter=separator)
    forward, backward, _ = (f"{time:.4g}" for time in result.frame["mean_ms"])
    assert (result.out, tuple(header)) == ("", bench.BenchResult._fields)
    assert row == ["a, b", forward, missing, "None", backward, missing, "None"]


def switches():
    C, found = torch._C, {}
    for name, put in ("executor", C._jit_set_profiling_executor), ("profiling", C._jit_set_profiling_mode):
        found[name] = put(True)
        put(found[name])
    for name in "loop_levels", "block_count", "block_size":
        found[name] = getattr(C, f"_jit_get_te_cuda_pointwise_{name}")()
    return found | {"te": C._jit_texpr_fuser_enabled()}


@pytest.mark.parametrize("command", [test, bench, profile], ids=["test", "bench", "profile"])
@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("--fuser default --executor default", {}),
        ("--fuser te --executor profiling", {"te": True, "executor": True, "profiling": True}),
        ("--fuser old", {"te": False, "executor": False, "profiling": False}),
        ("--fuser none --executor simple", {"te": False, "executor": True, "profiling": False}),
        ("--executor legacy", {"executor": False, "profiling": False}),
        (
            "--cuda_pointwise_loop_level 3 --cuda-pointwise-block-count 7 --cuda_pointwise_block_size 64",
            {"loop_levels": 3, "block_count": 7, "block_size": 64},
        ),
    ],
)
def test_torchscripts_switches_hold_while_a_runner_works(run, monkeypatch, tmp_path, command, flags, changed):
    def creator(**_):
        seen.append(switches())
        raise ZeroDivisionError  # They come back after an error too.

    monkeypatch.chdir(tmp_path)
    seen, before = [], switches()
    nn_runners["mine"] = RNNRunner("mine", creator)
    run(command, "--rnns", "mine", "--control", "mine", *flags.split())
    assert (seen, switches()) == ([before | changed], before)


@pytest.mark.parametrize("flags", ["--fuser old", "--fuser none --executor simple", "--fuser te --executor profiling"])
def test_a_scripted_lstm_passes_under_the_switches(run, hardware, flags):
    result = run(test, "--rnns", "jit", "--regime", "default", "--device", hardware, *flags.split())
    assert (result.status, set(result.frame["verdict"])) == (0, {"pass"}), result.out


def test_rnns_without_names_and_variable_lstms_in_test(run):
    result = run(test, "--rnns", "--variable-lstms", "--regime", "default", "--check-grad", "false")
    names = [line[len("testing ") : -3] for line in result.out.splitlines() if line.startswith("testing ")]
    assert (result.status, names) == (0, ["cudnn", "jit_premul", "jit", "vl_cudnn", "vl_jit", "vl_py", "vl_fused"])
