"""What the flags hand to the runners, and what is taken when none is given."""

import pytest
import torch

from fastrnn import bench, report, test
from fastrnn.factory import lstm_creator
from fastrnn.runners import RNNRunner, nn_runners

from ..helpers import ROOT
from ..runners.timing.timing_helpers import hooked
from .conftest import BRIEFLY
from .test_bench import COLUMNS, rows


def test_all_takes_every_runner_and_skips_those_that_cannot_run(run):
    for name in set(nn_runners) - {"relshift_torch", "relshift", "gla_naive"}:
        del nn_runners[name]  # The fixture brings them back.
    result = run(bench, "--rnns", "all", "--hiddenSize", "6", *BRIEFLY)
    statuses = {"gla_naive": "skipped", "relshift_torch": "unverified", "relshift": "unverified"}
    assert (result.status, rows(result)["status"].to_dict()) == (0, statuses)


def test_each_control_replaces_that_of_its_own_family(run):
    result = run(bench, "--rnns", "py", "gru_cudnn", "relshift", "--control", "gru_fused", "aten", *BRIEFLY)
    controls = rows(result).groupby("control").groups
    assert {control: list(names) for control, names in controls.items()} == {
        "aten": ["aten", "py"],
        "gru_fused": ["gru_fused", "gru_cudnn"],
        "relshift_torch": ["relshift_torch", "relshift"],
    }


@pytest.mark.parametrize(
    ("flags", "changed"),
    [
        ("", {}),
        ("--seed 0 --numHeads 2 --numLayers 3", {"seed": 0, "numHeads": 2, "numLayers": 3}),
        ("--dtype bf16 --option bidirectional=true", {"dtype": torch.bfloat16, "bidirectional": True}),
    ],
)
def test_a_creators_keywords(run, flags, changed):
    def creator(**keywords):
        given.append(keywords)
        raise ZeroDivisionError

    given = []
    nn_runners["mine"] = RNNRunner("mine", creator)
    run(test, "--rnns", "mine", "--control", "mine", *flags.split(), sizes=["--device", "cpu"])
    sizes = {"seqLength": 32, "numLayers": 1, "inputSize": 128, "hiddenSize": 128, "miniBatch": 8, "numHeads": 4}
    assert given == [sizes | {"device": "cpu", "dtype": torch.float32, "seed": 17} | changed]


def test_warmup_and_nloops_count_the_calls(run):
    def forwards(warmup, nloops):
        parts = []
        nn_runners["mine"] = hooked("mine", lambda part, x: parts.append(part))
        run(bench, "--rnns", "mine", "--control", "mine", "--no-verify", "--warmup", warmup, "--nloops", nloops)
        return parts.count("forward")

    least = forwards("0", "1")
    assert (forwards("3", "1"), forwards("0", "5")) == (least + 3, least + 4)


def test_a_spent_budget_leaves_the_six_rounds_of_an_interval(run):
    train = rows(run(bench, "--rnns", "relshift", "--no-verify", "--budget", "1e-9"))
    assert (set(train["samples"]), train["low_ms"].notna().all()) == ({6}, True)


def test_the_columns_of_test_and_their_largest_error_in_bench(run):
    nn_runners["mine"] = RNNRunner("mine", lambda **keywords: lstm_creator(script=False, **keywords))
    flags = ["--rnns", "mine", "--control", "mine"]
    checked = run(test, *flags, "--regime", "default").frame
    assert " ".join(checked.columns).startswith(COLUMNS.partition("phase")[0] + "regime tensor error allowed verdict")
    assert rows(run(bench, *flags, "--nloops", "1")).at["mine", "max_error"] == pytest.approx(checked["error"].max())


def test_report_takes_the_clock_that_is_asked_for(capsys):
    def shown(*flags):
        assert report.main([str(ROOT / "docs/scoreboard/results.jsonl"), "--where", "family=gru", *flags]) == 0
        return capsys.readouterr().out

    assert shown() == shown("--clock", "wall") != shown("--clock", "device") == shown("--where", "clock=device")
