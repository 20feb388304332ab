import json

import pytest
import torch

from fastrnn import profile
from fastrnn.runners import nn_runners
from fastrnn.runners._timing import profiles

from ..runners.timing.timing_helpers import hooked


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "new" / "traces"


@pytest.fixture
def profiled(run, folder):
    return lambda *arguments: run(profile, "--out", str(folder), "--warmup", "0", "--nloops", "2", *arguments)


def register(name, hook=lambda part, x: None):
    nn_runners[name] = hooked(name, hook)


def calls(frame, name, kernel):
    rows = frame[(frame["name"] == name) & frame["kernel"].str.contains(kernel)]
    return rows.groupby("phase")["calls"].sum().to_dict()


def test_operators_and_a_trace_for_each_default_runner(profiled, folder):
    result = profiled("--top", "3")
    assert (result.status, list(result.frame["name"].unique())) == (0, ["cudnn", "aten", "jit"])
    assert calls(result.frame, "jit", "^aten::mm$") == {"forward": 2 * 6, "backward": 4 * 6}
    assert calls(result.frame, "jit", "randn") == {}
    assert result.frame["idle_share"].isna().all()
    assert result.out.count(" more\n") == 3
    assert f"trace: {folder / 'jit.json'}" in result.out
    assert sorted(path.name for path in folder.iterdir()) == ["aten.json", "cudnn.json", "jit.json"]
    events = json.loads((folder / "jit.json").read_text())["traceEvents"]
    assert sum(event["name"] == "fastrnn backward" for event in events) == 2


def test_inference_and_a_runner_without_backward(profiled):
    assert set(profiled("--rnns", "py", "--inference").frame["phase"]) == {"inference"}
    assert set(profiled("--rnns", "forward_only", "--control", "forward_only").frame["phase"]) == {"forward"}


def test_a_failure_does_not_stop_the_others(profiled, folder):
    register("fails_when_traced", lambda part, x: torch.autograd._profiler_enabled() and 1 / 0)
    register("after")
    result = profiled("--rnns", "crashes", "hog", "after", "--control", "fails_when_traced")
    statuses = dict(zip(result.frame["name"], result.frame["status"], strict=True))
    assert result.status == 1
    assert statuses == {"fails_when_traced": "error", "crashes": "error", "hog": "oom"} | dict.fromkeys(
        ["cudnn", "after"], "unverified"
    )
    assert "crashes (error): ZeroDivisionError: boom" in result.out
    assert "Traceback" not in result.err
    assert sorted(path.name for path in folder.iterdir()) == ["after.json", "cudnn.json"]


def test_names_stay_text_and_inside_the_folder(profiled, folder):
    names = ["=1+1", "../a/b", "x|y", "X_Y", "1e3", "n" * 300]
    for name in names:
        register(name)
    result = profiled("--rnns", *names, "--control", names[0])
    assert result.status == 0
    assert all(f"{name}, for one step" in result.out for name in names)
    assert "\n'=1+1," in result.path.read_text()
    stems = {path.stem for path in folder.iterdir()}
    assert stems == {"_1_1", "___a_b", "x_y", "X_Y-2", "1e3", "n" * 100}


@pytest.mark.parametrize(("below", "cause"), [("", "it is not a directory"), ("traces", "Not a directory")])
def test_an_unwritable_folder_is_refused_before_any_work(profiled, tmp_path, below, cause):
    (tmp_path / "file").touch()
    result = profiled("--out", str(tmp_path / "file" / below))
    assert (result.status, result.out) == (2, "")
    assert result.err == f"fastrnn.profile: cannot write traces to {tmp_path / 'file' / below}: {cause}\n"


def test_a_bad_command_line_makes_no_folder(profiled, folder):
    assert profiled("--rnns", "jti").status == 2
    assert not folder.exists()


def test_control_characters_in_a_trace():
    assert profiles.events_of(b'{"traceEvents": [{"name": "a\tb\xff"}]}') == [{"name": "a\tb\ufffd"}]


@pytest.mark.gpu
def test_kernels_on_a_gpu(profiled):
    register("mine", lambda part, x: part == "forward" and [x.detach().tanh() for _ in range(3)])
    result = profiled("--rnns", "mine", "--control", "mine", "--device", "cuda")
    assert result.status == 0, result.out
    assert calls(result.frame, "mine", "tanh") == {"forward": 3}, result.out
    assert calls(result.frame, "mine", "") == {"forward": 3 + 1, "backward": 2}, result.out  # sin; cos and a product
    assert result.frame.eval("0 < idle_share < 1 and time_ms > 0").all()
