from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fastrnn import read_results
from fastrnn.runners._report.baseline import _from_rounds

from .made_up import cells_and_cudnn, record, save, versus

BEFORE = {"cudnn": 8, "quicker": 4, "slowed": 4, "steady": 4}
NOW = {"cudnn": 8, "quicker": 3, "slowed": 5, "steady": 4}


@pytest.fixture(params=["jsonl", "csv"])
def compare(request, report):
    def compare(before, now, *flags):
        old, new = (Path(f"{name}.{request.param}") for name in ("old", "new"))
        result = report(save(new, *now), "--baseline", save(old, *before), *flags)
        result.verdicts = [line["verdict"].partition("^")[0] for line in result.lines]
        return result

    return compare


def test_one_machine_is_judged_on_time(compare):
    result = compare([record(BEFORE)], [record(NOW, torch="2.14.0", fuser="te")])
    assert (result.status, result.verdicts) == (0, ["same", "faster", "slower", "same"])
    assert float(result.lines[2]["change in time"].strip("%")) == pytest.approx(25, abs=1.5)
    assert "Changed: torch from 2.13.0 to 2.14.0.\nOnly one of the runs records fuser." in result.out


@pytest.mark.parametrize("machine", [{"hardware": "Slow GPU"}, {"threads": 1}, {"host": "b"}])
def test_another_machine_is_judged_on_speedup(compare, machine):
    slow = record({name: 3 * time for name, time in NOW.items()}, noise=0.003, **{"host": "a"} | machine)
    result = compare([record(BEFORE, noise=0.003, host="a")], [slow])
    assert result.verdicts == ["unclear", "faster", "slower", "same"]
    assert float(result.lines[2]["change in time"].strip("%")) == pytest.approx(25, abs=1.5)


@pytest.mark.parametrize(
    "control", [{"other": 20}, {"cudnn": {"ms": 20, "status": "wrong"}}, {"cudnn": {"status": "oom"}}]
)
def test_another_machine_needs_the_same_sound_control(compare, control):
    result = compare([record(BEFORE)], [record(control | {"steady": 4}, hardware="Other")])
    assert result.verdicts == ["unclear", "unclear"]
    assert "the machines differ, and" in result.out


@pytest.mark.parametrize(("limit", "status"), [("10", 1), ("10%", 1), ("30", 0)])
def test_fail_slower(compare, limit, status):
    result = compare([record(BEFORE)], [record(NOW, draw=1)], "--fail-slower", limit)
    assert (result.status, "regression: slowed is 2" in result.err) == (status, bool(status))


def test_a_limit_below_the_noise_counts(compare):
    runs = [record({"a": 100}, noise=1e-4)], [record({"a": 101.5}, noise=1e-4)]
    assert (compare(*runs).verdicts, compare(*runs, "--fail-slower", "1").status) == (["same"], 1)


@pytest.mark.parametrize("now", [{"ms": 1, "status": "wrong"}, {"status": "error"}, {"status": "timeout"}])
def test_a_runner_that_broke_has_regressed_and_is_never_faster(compare, now):
    result = compare([record({"cudnn": 8, "a": 4})], [record({"cudnn": 8, "a": now})], "--fail-slower", "50")
    assert (result.status, result.verdicts[1]) == (1, "unclear")
    assert f"a has status {now['status']}" in result.err


@pytest.mark.parametrize("sampling", [{"rounds": 3}, {"rounds": 6, "noise": 0.4}])
def test_weak_evidence_is_unclear_and_fails_nothing(compare, sampling):
    result = compare([record({"a": 4}, **sampling)], [record({"a": 4.5}, draw=1, **sampling)], "--fail-slower", "1")
    assert (result.status, result.verdicts) == (0, ["unclear"])
    assert "unclear, and so not failed: 1 of 1" in result.err


def test_a_run_is_the_same_as_itself(compare):
    assert compare([record(BEFORE, noise=0.3)], [record(BEFORE, noise=0.3)]).verdicts == ["same"] * 4


def test_rows_meet_their_own_case_and_the_most_alike_environment(compare):
    before = [record({"a": 4}, hardware="A", torch="1.0.0"), record({"a": 8}, hardware="A", torch="2.0.0")]
    before += [record({"a": 16}, hardware="B"), record({"gone": 1}, seqLength=7)]
    now = [record({"a": 4}, hardware="A", torch="1.0.0", draw=1), record({"a": 8}, hardware="A", torch="3.0.0")]
    result = compare(before, [*now, record({"a": 4}, hardware="C", options="bidirectional=true")])
    assert result.verdicts == ["same", "same", "unclear"]
    assert "not in the baseline" in result.out and "Only in the baseline: 1 of its rows, of gone." in result.out


def test_the_export_has_a_verdict_for_every_row_and_reads_back(compare):
    compare([record(BEFORE)], [record(NOW, draw=1)], "--csv", "out.csv")
    assert pd.read_csv("out.csv").query("name == 'slowed'")["verdict"].tolist() == ["slower"] * 6
    assert "verdict" not in read_results("out.csv")


@pytest.mark.parametrize(("counts", "trials"), [((6, 6), 1000), ((9, 40), 1000), ((700, 20), 300)])
def test_the_interval_from_rounds_holds_the_true_ratio_95_times_in_100(counts, trials):
    draw = np.random.default_rng(0)
    intervals = [
        _from_rounds(draw.lognormal(size=counts[0]), 1.5 * draw.lognormal(size=counts[1])) for _ in range(trials)
    ]
    assert 0.93 <= np.mean([low <= 1.5 <= high for _, low, high in intervals]) <= 0.98


def test_a_runner_that_breaks_fails_though_it_has_no_time_in_this_view(compare):
    before, now = ({"cudnn": 8, "forward_only": {"status": status}} for status in ("ok", "wrong"))
    result = compare([record(before)], [record(now)], "--fail-slower", "5")
    assert result.status == 1 and "forward_only has status wrong" in result.err


def test_stderr_counts_the_rows_that_a_gate_did_not_see(compare):
    result = compare([record(BEFORE)], [record({"cudnn": 8})], "--fail-slower", "5", "--csv", "out.csv")
    assert result.status == 0 and "3 of its rows, of quicker, slowed, steady" in result.err


@pytest.mark.parametrize("flags", [[], ["--strict"], ["--where", "name=cudnn"]])
@pytest.mark.parametrize("time", [6, 9, 40])
def test_a_control_drifts_and_fails_nothing(compare, time, flags):
    result = compare([record(BEFORE)], [record(BEFORE | {"cudnn": time})], "--fail-slower", "5", *flags)
    assert (result.status, result.verdicts[0]) == (0, "drift")
    assert "drift of a control, and so not failed: cudnn by" in result.err


def test_a_drifting_control_excuses_no_other_runner_unless_speedups_are_judged(compare):
    runs = [record({"cudnn": 8, "a": 4})], [record({"cudnn": 12, "a": 6})], "--fail-slower", "5"
    on_time, on_speedup = compare(*runs), compare(*runs, "--judge", "speedup", "--strict")
    assert (on_time.status, on_time.verdicts) == (1, ["drift", "slower"]) and "may be the cause" in on_time.out
    assert (on_speedup.status, on_speedup.verdicts) == (0, ["drift", "same"])


def test_time_can_be_judged_across_machines(compare):
    runs = [record({"cudnn": 8, "a": 4})], [record({"cudnn": 12, "a": 6}, hardware="B")], "--fail-slower", "5"
    assert (compare(*runs, "--strict").status, compare(*runs, "--judge", "time").status) == (0, 1)


@pytest.mark.parametrize("machine", [{}, {"hardware": "B"}])
@pytest.mark.parametrize(
    ("time", "limit", "flags", "status"),
    [(8, 5, [], 1), (22, 5, [], 1), (7.9, 5, [], 0), (7.9, 5, ["--strict"], 1), (10, 200, [], 0), (13, 200, [], 1)],
)
def test_twice_the_time_fails_without_an_interval(compare, machine, time, limit, flags, status):
    now = record({"cudnn": 8, "a": time}, rounds=2, noise=0, **machine)
    assert compare([record({"cudnn": 8, "a": 4}, noise=0)], [now], "--fail-slower", limit, *flags).status == status


def test_twice_the_time_fails_with_a_wide_interval(compare):
    now = record({"cudnn": 8, "a": 20}, rounds=6, noise=0)
    now["samples"]["a"]["wall"]["train"] = [1, 2, 20, 20, 21, 22]
    now["rows"] = [row | {"low_ms": 1e-3} for row in now["rows"]]
    assert compare([record({"cudnn": 8, "a": 4})], [now], "--fail-slower", "5").status == 1


def test_rows_of_several_families_meet_their_own(compare):
    before = [cells_and_cudnn(inputSize=size, cudnn={"ms": size}) for size in (8, 16)]
    now = [cells_and_cudnn(inputSize=size, cudnn={"ms": 8}, hardware="B") for size in (8, 16)]
    result = compare(before, now, "--where", "name=a")
    assert [(line["before"], line["now"]) for line in result.lines] == [("2.000", "2.000"), ("4.000", "2.000")]

    alone = record({"a_py": 16, "a": 2}, family="a", inputSize=None)
    result = compare([alone], [cells_and_cudnn()], "--where", "family=a", "--fail-slower", "5")
    assert (result.status, result.verdicts) == (1, ["drift", "slower"])


def mine(time, over=None, scale=1, **cells):
    """A user's runner and its control, perhaps from bench --versus."""
    runners = {"ctl": {"ms": 8 * scale}, "me": {"ms": time * scale, "control": "ctl"}}
    runners = {name: own | {"family": "ctl"} for name, own in runners.items()}
    if not over:
        return record(runners, noise=0, **cells)
    return versus(over, runners | {"cudnn": {"ms": 2 * scale}}, noise=0, **cells)


@pytest.mark.parametrize(("machine", "flags"), [({}, ["--judge", "speedup"]), ({"hardware": "B", "scale": 3}, [])])
@pytest.mark.parametrize("over", [(None, "cudnn"), ("cudnn", None), ("me", "me"), ("me", "cudnn")])
@pytest.mark.parametrize(("time", "status", "now"), [(4, 0, 2), (5, 1, 1.6), (20, 1, 0.4)])
def test_speedups_over_different_runners_are_taken_over_a_shared_one(compare, machine, flags, over, time, status, now):
    result = compare([mine(4, over[0])], [mine(time, over[1], **machine)], "--fail-slower", "5", *flags)
    (line,) = (line for line in result.lines if line["runner"] == "me")
    assert (result.status, float(line["before"]), float(line["now"])) == (status, 2, now)
    assert "taken over ctl" in result.out


def test_a_runner_named_by_versus_does_not_drift(compare):
    result = compare([mine(4, "me")], [mine(16, "me")], "--fail-slower", "5")
    assert result.status == 1 and "me is 300.0% slower" in result.err


@pytest.mark.parametrize(("time", "status"), [(7, 0), (8, 1)])
def test_twice_the_time_fails_without_a_shared_runner(compare, time, status):
    now = record({"other": 8, "a": time}, noise=0, hardware="B")
    result = compare([record({"cudnn": 8, "a": 4}, noise=0)], [now], "--fail-slower", "5")
    assert result.status == status and "the machines differ, and" in result.out
