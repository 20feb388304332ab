import json
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from fastrnn import bench, factory, test
from fastrnn.factory import resnet

from .conftest import BRIEFLY

# Outside pytest, torch hides those that come from its own code.
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
NAMES = ["resnet18", "resnet50", "resnet18_jit", "resnet50_jit"]


def small_network():
    return nn.Sequential(nn.Conv2d(3, 2, 4, stride=64), nn.BatchNorm2d(2), nn.Flatten())


def own_creator(**keywords):
    return factory.imagenet_cnn_creator(small_network, jit=False)(**keywords)


@pytest.fixture
def built(monkeypatch):
    """Stands in for torchvision, and lists the models that are asked of it."""
    names = []
    models = {name: lambda name=name: names.append(name) or small_network() for name in NAMES[:2]}
    monkeypatch.setitem(sys.modules, "torchvision.models", SimpleNamespace(**models))
    monkeypatch.setattr(resnet, "BATCH", (2, 3, 8, 8))
    return names


def test_the_traced_model_equals_the_eager_one():
    results = []
    for creator in factory.imagenet_cnn_creator(small_network), own_creator:
        bundle = creator(device="cpu", seed=0, seqLength=3)
        out = bundle.forward(*bundle.inputs)
        bundle.backward(*bundle.backward_setup(out, 1))
        assert bundle.inputs[0].shape == (32, 3, 224, 224)
        assert isinstance(bundle.forward, torch.jit.ScriptModule) == (creator is not own_creator)
        results.append([out, *(parameter.grad for parameter in bundle.params)])
    torch.testing.assert_close(*results)


def test_dtype_and_eval_mode(built):
    bundle = factory.imagenet_cnn_creator(small_network)(device="cpu", dtype=torch.bfloat16, training=False)
    (x,) = bundle.inputs
    assert bundle.forward(x).dtype == torch.bfloat16
    torch.testing.assert_close(bundle.forward(x[:1]), bundle.forward(x)[:1])  # as no batch statistics are taken


def test_they_are_timed_and_never_called_verified(run, built):
    result = run(bench, "--group", "cnns", "--nloops", "1", "--print-json")
    frame = result.frame.query("phase == 'train'")
    assert (result.status, list(frame["name"]), built) == (0, NAMES, NAMES[:2] * 2)
    assert list(frame["backend"].str.split().str[0]) == ["eager", "eager", "TorchScript", "TorchScript"]
    assert (set(frame["status"]), set(frame["control"])) == ({"unverified"}, {"resnet18"})
    assert frame[["seqLength", "miniBatch", "tokens_per_s"]].isna().all(axis=None)
    assert {group: list(means) for group, means in json.loads(result.out).items()} == dict.fromkeys(
        ["resnet", "resnet-backward"], NAMES
    )


@pytest.mark.parametrize(
    ("flags", "names", "notice"),
    [
        ("--rnns py", "cudnn py", ""),
        ("--rnns py --group rnns cnns", f"{' '.join(NAMES)} cudnn py", ""),
        ("--rnns py --cnns resnet50", "cudnn py resnet18 resnet50", ""),
        ("--rnns py --cnns resnet50 --group cnns", "resnet18 resnet50", "--rnns is not used, as --group lacks rnns"),
        ("--rnns py --cnns resnet50 --group rnns", "cudnn py", "--cnns is not used, as --group lacks cnns"),
        ("--cnns --group cnns", " ".join(NAMES), ""),
    ],
)
def test_groups(run, built, flags, names, notice):
    result = run(bench, *flags.split(), *BRIEFLY)
    assert (result.status, " ".join(result.frame["name"].unique())) == (0, names)
    assert result.err.removeprefix("fastrnn.bench: ").strip() == notice


def test_a_users_network_is_timed_against_one(run, built):
    result = run(bench, "--rnns", f"{__name__}:own_creator", "--control", "resnet50", "--nloops", "1")
    row = result.frame.iloc[-1]
    assert (row["name"], row["control"], row["status"]) == ("own_creator", "resnet50", "unverified")
    assert row["speedup"] > 0


def test_test_says_that_it_cannot_verify_them(run, built):
    result = run(test, "--rnns", "resnet18")
    assert (result.status, "resnet18: unverified: timed only" in result.out) == (0, True)


def test_without_torchvision_they_are_skipped_with_its_install_command(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchvision.models", None)
    result = run(bench, "--group", "cnns")
    assert (result.status, set(result.frame["status"])) == (0, {"skipped"})
    assert result.out.count("pip install torchvision") == 4


@pytest.mark.gpu
def test_torchvisions_own_in_a_worker(run):
    pytest.importorskip("torchvision.models")
    result = run(bench, "--group", "cnns", "--gpus", "0", "--nloops", "2", sizes=[])
    wall = result.frame.query("phase == 'train' and clock == 'wall'")
    assert (result.status, list(wall["name"]), set(wall["status"])) == (0, NAMES, {"unverified"}), result.out
    assert (wall[["median_ms", "speedup", "peak_mib"]] > 0).all(axis=None), result.out
