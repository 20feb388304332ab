"""One test for each way that a time can be wrong by accident. The roofline and NVML have files of their own."""

import contextlib
import itertools
import random
import time
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from fastrnn.factory._bundle import tensors_in
from fastrnn.runners import nn_runners
from fastrnn.runners._core.comparison import Comparison, build
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._data import frames
from fastrnn.runners._timing import benchmark
from fastrnn.runners._timing.clocks import DeviceClock, wall_clock
from fastrnn.runners._timing.rounds import run_rounds

from .fake_cuda import FakeCuda
from .timing_helpers import hooked, small_case, timed


@pytest.fixture
def spend(monkeypatch):
    """Stops the host's clock, and returns the function that moves it on by so many milliseconds."""
    now = SimpleNamespace(ms=0)
    monkeypatch.setattr(time, "perf_counter", lambda: now.ms / 1e3)
    return lambda ms: setattr(now, "ms", now.ms + ms)


@pytest.fixture
def cuda(monkeypatch):
    """Gives the CPU both clocks."""
    for module in benchmark, frames:
        monkeypatch.setattr(module, "clocks", lambda device: ("wall", "device"))
    monkeypatch.setattr("gc.collect", lambda: 0)
    return FakeCuda(monkeypatch)


def instance_of(runner, device="cpu"):
    return build(runner, Comparison([runner], small_case(device)))


def test_a_machine_that_slows_down_favours_neither_runner(spend):
    calls = itertools.count(100)
    runners = [hooked(name, lambda part, x: spend(next(calls))) for name in "ab"]
    row = timed(runners, nloops=60).loc["b", "wall", "train"]
    assert row["speedup"] == pytest.approx(1, abs=0.02)
    assert row["high_ms"] > 1.1 * row["low_ms"]


def test_outliers_are_kept(spend):
    forward = itertools.chain([1] * 5, [601], itertools.repeat(1))
    rows = timed([hooked("a", lambda part, x: spend(next(forward) if part == "forward" else 1))])
    assert list(rows.loc[("a", "wall", "forward"), ["samples", "median_ms", "mean_ms"]]) == pytest.approx([6, 1, 101])


def test_a_clear_difference_does_not_stop_the_sampling():
    draw = random.Random(0)
    samplers = {"a": lambda: {"forward": 100.0}, "b": lambda: {"forward": draw.uniform(1, 1.3)}}
    assert len(run_rounds(samplers, "a", None, 1000, on_failure=None)["b"]["forward"]) > 100


def test_a_call_too_short_for_the_clock_does_not_end_the_run(spend):
    rows = timed([hooked("a", lambda part, x: spend(1)), hooked("idle", lambda part, x: None)])
    assert rows.loc["idle", "wall", "train"]["speedup"] > 1000


def test_compiling_setup_and_clearing_are_not_timed(spend, monkeypatch):
    costs, compilation = {"create": 7000, "forward": 2, "setup": 100, "backward": 3}, [5000]
    clear = Instance.clear_gradients
    monkeypatch.setattr(Instance, "clear_gradients", lambda self: (spend(10), clear(self)))

    def hook(part, x):
        spend(costs[part] + (compilation.pop() if part == "forward" and compilation else 0))

    rows = timed([hooked("a", hook)], warmup=0).loc["a", "wall"]
    assert rows["mean_ms"].to_dict() == pytest.approx({"forward": 2, "backward": 3, "train": 5})
    assert rows["first_call_ms"].between(5002, 5200).all()


def test_the_wall_clock_waits_for_the_whole_device(spend, monkeypatch):
    queued = []  # work that was launched on some stream, and that only a synchronisation waits for

    def synchronize(device):
        assert device == torch.device("cuda:1")
        spend(sum(queued))
        queued.clear()

    instance = instance_of(hooked("a", lambda part, x: queued.append({"forward": 2, "backward": 3}.get(part, 100))))
    instance.case = small_case("cuda:1")
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    assert wall_clock(instance, False)() == pytest.approx({"forward": 2, "backward": 3, "train": 5})


def test_every_backward_computes_the_inputs_gradient_anew():
    seen = []
    timed([hooked("a", lambda part, x: part == "backward" and seen.append((x.requires_grad, x.grad)))])
    assert seen == [(True, None)] * 8


@pytest.mark.parametrize("inference", [False, True])
def test_only_inference_goes_without_autograd(cuda, inference):
    seen = set()
    timed([hooked("a", lambda part, x: part == "forward" and seen.add(torch.is_grad_enabled()))], inference=inference)
    assert seen == {not inference}


@pytest.mark.parametrize("tf32", [False, True])
def test_cudnn_and_cublas_are_timed_at_one_precision(tf32):
    seen = set()

    def hook(part, x):
        seen.update([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32])

    timed([hooked(name, hook) for name in "ab"], small_case(tf32=tf32))
    assert seen == {tf32}


@pytest.mark.parametrize(
    "names",
    [
        "cudnn py fused",
        "vl_cudnn vl_py",
        "gru_cudnn gru_fused",
        "hgru_naive hgru",
        "gla_naive gla",
        "delta_naive delta",
        "scan_naive scan",
    ],
)
def test_runners_are_timed_on_equal_values_and_never_on_zeros(names, monkeypatch):
    values, cotangents, backward = {}, [], Instance.backward

    def watched(self, arguments):
        backward(self, arguments)
        assert all(leaf.grad is not None for leaf in self.leaves)
        values[self.runner.name] = torch.cat([leaf.detach().flatten() for leaf in self.leaves])
        cotangents.extend(tensors_in(arguments[1:]))

    monkeypatch.setattr(Instance, "backward", watched)
    rows = timed([nn_runners[name] for name in names.split()], nloops=1, warmup=0)
    assert set(rows["status"]) == {"unverified"}, set(rows["note"])
    control, *others = (values[name] for name in names.split())
    assert all(torch.equal(control, other) for other in others)
    assert all(tensor.count_nonzero() == tensor.numel() for tensor in [control, *cotangents])


def test_a_runners_context_is_around_its_every_call_and_no_others(cuda):
    entered, seen = [], defaultdict(set)

    @contextlib.contextmanager
    def context():
        entered.append("a")
        yield
        entered.pop()

    def runner(name, *context):
        return hooked(name, lambda part, x: (seen[name].add((part, bool(entered))), cuda.launch(part)), *context)

    rows = timed([runner("a", context), runner("b")])
    parts = "create", "forward", "setup", "backward"
    assert seen == {"a": {(part, True) for part in parts}, "b": {(part, False) for part in parts}}
    assert (rows["samples"] == 6).all()


def test_each_replay_starts_from_a_cold_l2_and_holds_its_phase_alone(cuda):
    sample = DeviceClock(torch.device("cpu"))(instance_of(hooked("a", lambda part, x: cuda.launch(part))), False)
    cuda.log.clear()
    with cuda:
        assert sample() == {"forward": 1, "backward": 1, "train": 2}
    assert cuda.log == ["empty L2", "event", "forward", "event", "empty L2", "event", "backward", "event"]


def test_capture_follows_a_warm_up_on_one_side_stream_and_pool(cuda):
    DeviceClock(torch.device("cpu"))(instance_of(hooked("a", lambda part, x: cuda.launch(part))), False)
    forward, backward = cuda.graphs
    assert cuda.log[:4] == ["create", "forward", "setup", "backward"]
    assert forward.stream is backward.stream is not None
    assert forward.memory is backward.memory


def test_no_older_autograd_graph_is_alive_at_capture(monkeypatch):
    cuda, outputs, alive = FakeCuda(monkeypatch), [], []

    class Cycle:
        """Garbage that only the collector frees, as a kept traceback is."""

        def __init__(self, out):
            self.out, self.cycle = out, self
            outputs.append("older")

        def __del__(self):
            outputs.remove("older")

    instance = instance_of(hooked("a", lambda part, x: cuda.capturing and alive.append(bool(outputs))))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: Cycle(instance.forward()) and object())
    DeviceClock(torch.device("cpu"))(instance, False)
    assert alive == [False, False]


def test_what_cannot_be_captured_gets_an_empty_cell_and_the_reason(cuda):
    waits = hooked("waits", lambda part, x: part == "backward" and cuda.wait_for_gpu())
    rows = timed([hooked("a", lambda part, x: cuda.launch(part)), waits])
    replayed, eager = rows.loc["waits", "device"], rows.loc["waits", "wall"]
    assert replayed[["median_ms", "samples", "speedup", "tokens_per_s", "roofline"]].isna().all(axis=None)
    assert replayed["note"].str.endswith("cannot capture it: it waits for the GPU").all()
    assert (set(eager["samples"]), set(eager["note"]), set(rows["status"])) == ({6}, {""}, {"unverified"})
    assert rows.loc["a", "device", "train"]["median_ms"] == 2
    assert cuda.sync_debug_mode == 0


@pytest.mark.gpu
@pytest.mark.parametrize("clock", ["wall", "device"])
def test_work_on_a_side_stream_counts(clock):
    cycles, side = 20_000_000, torch.cuda.Stream(priority=-1)  # from another pool than the capture's stream

    def hook(part, x):
        if part == "forward":
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                torch.cuda._sleep(cycles)
            if clock == "device":  # A graph must end with all its streams joined.
                torch.cuda.current_stream().wait_stream(side)

    instance = instance_of(hooked("a", hook), "cuda")
    wall_clock(instance, False)()
    sample = (wall_clock if clock == "wall" else DeviceClock(torch.device("cuda")))(instance, False)
    # No GPU runs at 4 GHz, and other processes can only add to the time.
    assert min(sample()["forward"] for _ in range(3)) > 1e3 * cycles / 4e9


@pytest.mark.gpu
def test_replays_hold_forward_and_backward_but_not_the_setup():
    runs = {part: torch.zeros((), device="cuda") for part in ("create", "forward", "setup", "backward")}
    instance = instance_of(hooked("a", lambda part, x: runs[part].add_(1)), "cuda")
    sample = DeviceClock(torch.device("cuda"))(instance, False)
    for count in runs.values():
        count.zero_()
    sample()
    sample()
    assert {part: count.item() for part, count in runs.items() if count} == {"forward": 2, "backward": 2}
