import contextlib
import io
import json
from dataclasses import replace

import pytest
import torch

from fastrnn import bench
from fastrnn.runners import nn_runners
from fastrnn.runners._output.results import _speedup

from .conftest import BRIEFLY

COLUMNS = (
    "name family control backend device dtype seqLength numLayers inputSize hiddenSize miniBatch numHeads options seed "
    "phase clock status median_ms low_ms high_ms mean_ms std_ms samples speedup speedup_low speedup_high tokens_per_s "
    "peak_mib first_call_ms roofline max_error note caveats versus"
)


def rows(result, phase="train", clock="wall"):
    return result.frame[(result.frame["phase"] == phase) & (result.frame["clock"] == clock)].set_index("name")


def test_frame(run):
    result = run(bench, "--rnns", "jit", "hgru", "--nloops", "6", "--option", "causal=no")
    frame, train = result.frame, rows(result)
    assert result.status == 0
    assert " ".join(frame.columns).startswith(f"{COLUMNS} hardware")
    assert list(train.index) == ["cudnn", "jit", "hgru_naive", "hgru"]
    assert list(frame["phase"]) == ["forward", "backward", "train"] * 4
    assert list(train["backend"])[1:] == ["TorchScript (not fused)", "eager", "pytorch (cpu)"]
    assert (set(frame["status"]), set(frame["samples"])) == ({"ok"}, {6})
    assert list(train.loc[["cudnn", "hgru_naive"], "speedup"]) == [1, 1]
    assert train.eval("low_ms <= median_ms <= high_ms and speedup_low <= speedup <= speedup_high").all()
    both = rows(result, "forward")["mean_ms"] + rows(result, "backward")["mean_ms"]
    assert list(train["mean_ms"]) == pytest.approx(list(both))
    assert list(frame["tokens_per_s"]) == pytest.approx(list(6 * 3 / frame["median_ms"] * 1e3))
    assert (frame["roofline"] > 0).all()
    assert train.loc["hgru", ["numLayers", "inputSize", "numHeads", "peak_mib"]].isna().all()
    assert list(train["options"].fillna("")) == ["", "", "causal=false", "causal=false"]
    assert all(f"\n{name} " in result.out for name in train.index)


def test_failures_get_rows_and_the_others_still_run(run):
    result = run(bench, "--rnns", "returns_nan", "crashes", "crashes_while_timed", "hog", "py", "--nloops", "40")
    train = rows(result)
    assert result.status == 1
    assert list(train["status"]) == ["ok", "wrong", "error", "error", "oom", "ok"]
    assert list(train["median_ms"].notna()) == [True, True, False, False, False, True]
    assert list(train["speedup"].notna()) == [True, False, False, False, False, True]
    assert "returns_nan (wrong): y has NaN" in result.out


def test_a_wrong_control_is_noted_on_its_ratios(run):
    train = rows(run(bench, "--rnns", "py", "--control", "stale_state", "--nloops", "2"))
    assert list(train.index) == ["stale_state", "py"]
    assert train.loc["py", "note"] == "the control, stale_state, is wrong"
    assert train.loc["py", "speedup"] > 0


def test_a_control_that_does_not_fit_is_skipped(run):
    result = run(bench, "--rnns", "py", "--control", "hog", "--nloops", "2")
    train = rows(result)
    assert (result.status, list(train["status"])) == (0, ["skipped", "ok"])
    assert train.loc["py", "median_ms"] > 0
    assert train["speedup"].isna().all()


def test_when_cudnn_refuses_a_length_its_row_says_so(run):
    def refuse(**_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED")

    nn_runners["cudnn"] = replace(nn_runners["cudnn"], creator=refuse)
    result = run(bench, "--rnns", "fused", *BRIEFLY)
    assert (result.status, list(rows(result)["median_ms"].notna())) == (1, [False, True])
    assert "cudnn (error): RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED" in result.out


@pytest.mark.gpu
def test_65536_steps_are_timed_whatever_cudnn_does(run):
    result = run(bench, "--rnns", "fused", "--seqLength", "65536", "--device", "cuda", "--inference", *BRIEFLY)
    cudnn, fused = (row for _, row in rows(result, "inference").iterrows())
    assert fused["median_ms"] > 0, result.out
    assert cudnn["median_ms"] > 0 or (cudnn["status"] == "error" and "cuDNN" in cudnn["note"]), result.out


def test_what_was_not_measured_is_empty(run):
    result = run(bench, "--rnns", "forward_only", "cudnn_layernorm", "--nloops", "1")
    assert result.status == 0
    assert result.frame[["low_ms", "high_ms", "std_ms", "speedup_low"]].isna().all(axis=None)
    for phase in "backward", "train":
        assert rows(result, phase).loc[["forward_only", "cudnn_layernorm"], "median_ms"].isna().all()
    assert rows(result, "forward").loc["cudnn_layernorm", "status"] == "unverified"
    assert "nan" not in (result.out + result.path.read_text()).lower()


def test_every_format_is_in_milliseconds(run):
    flags = ["--rnns", "sleeps", "--nloops", "2", "--warmup", "0", "--no-verify"]
    table, oss, pep = run(bench, *flags), run(bench, *flags, "--print-json"), run(bench, *flags, "--print-json", "pep")
    header, _, line = run(bench, *flags, "--sep", ";").err.splitlines()
    means = json.loads(oss.out)
    samples = [json.loads(line.removeprefix("Caffe2Observer ")) for line in pep.out.splitlines()]
    times = [
        rows(table, "forward").loc["sleeps", "median_ms"],
        float(next(line for line in table.out.splitlines() if line.startswith("sleeps")).split()[1]),
        means["lstm"]["sleeps"],
        *(float(sample["value"]) for sample in samples if sample["metric"] == "lstm-sleeps"),
        float(line.split(";")[1]),
    ]
    assert len(times) == 6
    assert all(50 <= time < 5000 for time in times)
    assert list(means) == ["lstm", "lstm-backward"]
    assert header == "name;avg_fwd;std_fwd;info_fwd;avg_bwd;std_bwd;info_bwd"
    assert set(table.frame["status"]) == {"unverified"}


def test_inference(run):
    result = run(bench, "--rnns", "scaled_gradient", "gla", "--inference", "--nloops", "2")
    assert (result.status, set(result.frame["phase"]), len(result.frame)) == (0, {"inference"}, 4)


def test_a_cached_result_gets_no_speedup(run):
    row = rows(run(bench, "--rnns", "cached", "--inference", "--nloops", "2"), "inference").loc["cached"]
    assert (row["status"], row[["speedup"]].isna().all()) == ("wrong", True)
    assert row["note"].startswith("outputs stay the same when the inputs change, as if cached; to repeat it: ")


def test_inference_runs_modules_in_eval_mode(run, monkeypatch):
    modes, forward = set(), torch.nn.LSTM.forward
    monkeypatch.setattr(torch.nn.LSTM, "forward", lambda self, *args: modes.add(self.training) or forward(self, *args))
    names = ["cudnn", "jit_dropout", "vl_cudnn", "cudnn_layernorm"]
    result = run(bench, "--rnns", *names, "--numLayers", "2", "--inference", *BRIEFLY)
    assert (result.status, modes) == (0, {False})


def test_an_option_is_not_claimed_for_families_that_lack_it(run):
    names = ["fused", "gru_fused", "vl_fused"]
    result = run(bench, "--rnns", *names, "--option", "bidirectional=true", *BRIEFLY)
    train = rows(result).loc[names]
    assert (result.status, list(train["control"])) == (0, ["cudnn", "gru_cudnn", "vl_cudnn"])
    assert list(train["options"].fillna("")) == ["bidirectional=true", "bidirectional=true", ""]
    assert list(train["backend"]) == ["pytorch (cpu)"] * 3
    assert result.out.splitlines()[0].endswith("bidirectional=true (lstm, gru)")
    assert "option bidirectional does not apply to the vl_lstm family" in result.err


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fused", "vl_fused", "gru_fused"])
def test_bf16_weights_share_one_buffer_in_case_cudnn_runs(name):
    bundle = nn_runners[name].creator(inputSize=8, hiddenSize=8, device="cuda", dtype=torch.bfloat16)
    assert len({parameter.untyped_storage().data_ptr() for parameter in bundle.params}) == 1


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
def test_cudnn_in_bf16_does_not_copy_its_weights_in_every_call(run):
    row = rows(run(bench, "--rnns", "cudnn", "--device", "cuda", "--dtype", "bf16", "--nloops", "1")).loc["cudnn"]
    assert (row["backend"], row["status"]) == ("cuDNN", "ok"), row["note"]


def test_no_warmup_warns_about_torchscript(run):
    assert "compile time may be in the samples" in run(bench, "--rnns", "jit", *BRIEFLY).out


def test_sizes_that_only_an_unnamed_family_refuses(run):
    result = run(bench, "--hiddenSize", "6", *BRIEFLY)
    assert result.status == 0
    assert list(rows(result).loc[["hgru", "gla"], "status"]) == ["unverified", "skipped"]


def test_names_stay_text(run):
    result = run(bench, "--rnns", "=1+1", *BRIEFLY)
    assert "\n'=1+1,lstm," in result.path.read_text()
    assert "\n=1+1 " in result.out


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_both_clocks_on_a_gpu(run, device):
    names = ["jit", "aten", "fused", "gru_fused", "hgru", "gla", "scan", "vl_fused"]
    result = run(bench, "--rnns", *names, "--device", device, "--nloops", "6")
    wall, replayed = rows(result), rows(result, clock="device")
    assert (result.status, set(result.frame["status"]), set(result.frame["dtype"])) == (0, {"ok"}, {"tf32"}), result.out
    assert list(wall.loc[["cudnn", "aten", "hgru", "scan"], "backend"]) == ["cuDNN", "ATen", "triton", "triton"]
    assert wall.loc["gla", "backend"] == "triton (recurrent: few tokens)"
    assert not wall.loc[["fused", "gru_fused", "vl_fused"], "backend"].str.startswith("pytorch").any()
    assert (wall[["median_ms", "peak_mib"]] > 0).all(axis=None)
    assert list(replayed.index[replayed["median_ms"].isna()]) == ["vl_cudnn", "vl_fused"], result.out
    assert "waits for the GPU" in replayed.loc["vl_cudnn", "note"]


def test_csv_is_written_though_stdout_is_gone(run, tmp_path):
    class Closed(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    with contextlib.redirect_stdout(Closed()), pytest.raises(BrokenPipeError):
        run(bench, "--rnns", "relshift", *BRIEFLY)
    assert "relshift_torch" in (tmp_path / "out.csv").read_text()


def test_a_name_that_the_terminal_cannot_show_costs_no_table(run):
    nn_runners["λ"] = replace(nn_runners["relshift"], name="λ")
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        assert run(bench, "--rnns", "λ", *BRIEFLY).status == 0
    assert rb"\u03bb" in terminal.buffer.getvalue()


def test_a_small_speedup_keeps_its_digits():
    row = {"name": "py", "control": "cudnn", "speedup": 0.00312, "speedup_low": 0.003, "speedup_high": 0.0033}
    assert _speedup(row) == "0.0031 [0.0030, 0.0033]"
