"""Ways to look fast without being so. Each is prevented or flagged, and its honest twin stays clean.

The clock is made up: only `work` moves it on.
"""

import contextlib
import dataclasses
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastrnn
from fastrnn.factory import ModelDef, simple_backward, simple_backward_setup
from fastrnn.ops._runtime.private import TorchDispatchMode
from fastrnn.runners import DummyContext, RNNRunner, nn_runners
from fastrnn.runners._core import switches
from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._data.frames import result_frame
from fastrnn.runners._select.selection import in_family_of, select, with_own_family
from fastrnn.runners._timing.benchmark import benchmark_together
from fastrnn.runners._timing.fresh_values import shrinking
from fastrnn.runners._timing.rounds import Sampling

from .timing_helpers import hooked, small_case, timed

NOW = SimpleNamespace(seconds=0.0)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", lambda: NOW.seconds)


def work(x):
    NOW.seconds += 0.01
    return 3 * x


class Tripled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward=work, backward=work):
        ctx.work = backward
        return forward(x)

    @staticmethod
    def backward(ctx, dy):
        return ctx.work(dy), None, None


def creator_of(forward=Tripled.apply, setup=simple_backward_setup, backward=simple_backward):
    return lambda device, **_: ModelDef([torch.randn(4, 3, device=device)], [], forward, setup, backward)


def row_of(creator, phase, context=DummyContext, control=None):
    control = with_own_family(RNNRunner("control", control or creator_of()))
    comparison = Comparison([control, in_family_of(control, RNNRunner("mine", creator, context))], small_case())
    inference = phase == "inference"
    frame = result_frame(benchmark_together([comparison], Sampling(1, 8), inference, True), inference)
    return frame.set_index(["name", "phase"]).loc["mine", phase]


def assert_even(row, caveats=""):
    assert (row["status"], row["caveats"], row["speedup"]) == ("ok", caveats, pytest.approx(1)), row["note"]


def assert_flagged(row, words):
    assert (row["status"], row["caveats"], words in row["note"]) == ("ok", "untimed_work", True), row["note"]


def remembering(key_of):
    known = {}

    def remembered(x):
        if (key := key_of(x)) not in known:
            known[key] = x, work(x.detach())  # While x lives, no other tensor gets its address.
        return known[key][1].clone()

    return remembered


def by_values(x):
    return x.dtype, x.shape, *x.flatten().tolist()


@pytest.mark.parametrize("phase", ["inference", "forward"])
def test_remembering_every_result_saves_nothing(clock, phase):
    remembered = remembering(by_values)
    assert_even(row_of(creator_of(lambda x: Tripled.apply(x, remembered)), phase))


def test_nor_does_it_by_version_where_verification_would_not_catch_it(clock):
    functions = {"a": work, "b": remembering(lambda x: (x.data_ptr(), x._version))}
    row = fastrnn.benchmark(functions, torch.randn(9), inference=True, nloops=12, verify=False).iloc[1]
    assert row["speedup"] == pytest.approx(1)


def test_nor_does_it_in_a_linear_backward_whose_setup_repeats_itself(clock):
    def ones(y, seed=None):
        return y, torch.ones_like(y)

    remembered = remembering(by_values)
    assert_even(row_of(creator_of(lambda x: Tripled.apply(x, work, remembered), ones), "backward"))


@pytest.mark.parametrize(
    "x",
    [torch.ones(5), torch.linspace(0.1, 1, 50).bfloat16(), torch.arange(30)[None] % 7],
    ids=["whole numbers", "bf16", "tokens"],
)
def test_nor_for_awkward_inputs(clock, x):
    frame = fastrnn.benchmark({"a": work, "b": remembering(by_values)}, x, inference=True, nloops=12)
    assert_even(frame.iloc[1])


def test_masks_and_in_inference_weights_stay_as_they_are():
    class Masked(torch.nn.Linear):
        def forward(self, x, mask):
            seen.append([by_values(tensor) for tensor in (x, mask, self.weight)])
            return super().forward(x) * (mask == 1)

    for inference, distinct in (True, [7, 1, 1]), (False, [7, 1, 7]):
        seen, inputs = [], (torch.randn(2, 3), torch.tensor([1.0, 0.0]))
        fastrnn.benchmark({"a": Masked(3, 2)}, inputs, inference=inference, nloops=6, verify=False)
        assert [len(set(values)) for values in zip(*seen, strict=True)] == distinct


@given(st.integers(1, 10**6), st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]))
def test_values_change_each_round_and_never_drift(number, dtype):
    now, then = (torch.ones((), dtype=dtype) * shrinking(n, dtype) for n in (number, number + 1))
    assert 7 / 8 <= now < 1 and now != then


def test_a_function_that_refuses_other_values_is_still_timed():
    def strict(p):
        if abs(p.sum() - 1) > 1e-5:
            raise ValueError("expected probabilities")
        return p.log()

    frame = fastrnn.benchmark({"strict": strict, "log": torch.log}, torch.full((4,), 0.25), nloops=6, verify=False)
    assert (set(frame["samples"]), list(frame["caveats"].iloc[[0, -1]])) == ({6}, ["same_values", ""])


class Tagged(torch.Tensor):
    pass


class FilledOnUse(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        for x in args:
            if isinstance(x, cls) and (fill := vars(x).pop("fill", None)):
                fill()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def filled_on_use(x):
    y, x = torch.empty_like(x), x.clone()
    lazy = y.as_subclass(FilledOnUse)
    lazy.fill = lambda: y.copy_(work(x))
    return lazy


class ComputedOnUse(dict):
    def __getitem__(self, key):
        return work(super().__getitem__(key))


@dataclasses.dataclass
class Result:
    y: torch.Tensor


@pytest.mark.parametrize("forward", [filled_on_use, lambda x: ComputedOnUse(y=x.clone())], ids=["tensor", "object"])
def test_an_output_that_is_computed_when_it_is_read(clock, forward):
    control = creator_of(work if forward is filled_on_use else lambda x: {"y": work(x)})
    assert_flagged(row_of(creator_of(forward), "inference", control=control), "reading its outputs takes 10 ms")


@pytest.mark.parametrize("wrap", [lambda y: y.as_subclass(Tagged), Result], ids=["tensor", "object"])
def test_one_that_is_only_wrapped(clock, wrap):
    creator = creator_of(lambda x: wrap(work(x)))
    assert_even(row_of(creator, "inference", control=creator))


def test_a_thread_that_finishes_after_the_call(clock):
    pending, may_finish = [], threading.Event()

    def forward(x):
        y, x = torch.zeros_like(x), x.clone()
        pending.append(threading.Thread(target=lambda: may_finish.wait() and y.data.copy_(3 * x)))
        pending[-1].start()
        return y

    @contextlib.contextmanager
    def joining():
        may_finish.clear()
        try:
            yield
        finally:
            may_finish.set()
            while pending:
                pending.pop().join()

    row = row_of(creator_of(forward), "inference", joining)
    assert row["status"] == "wrong" or "still change after the timed call" in row["note"]


def test_work_in_a_context(clock):
    @contextlib.contextmanager
    def busy():
        work(0)
        yield

    assert_flagged(row_of(creator_of(lambda x: 3 * x), "forward", busy), "entering its context takes 10 ms")


def test_work_in_backward_setup(clock):
    def setup(y, seed=None):
        work(0)
        return simple_backward_setup(y, seed)

    assert_flagged(row_of(creator_of(lambda x: 3 * x, setup), "backward"), "its backward_setup takes 10 ms")
    assert_even(row_of(creator_of(setup=setup), "backward", control=creator_of(setup=setup)))  # as a loss would


def test_gradients_that_are_found_in_backward_setup_however_quickly(clock):
    def creator(**keywords):
        model = creator_of(lambda x: 3 * x)(**keywords)

        def setup(y, seed=None):
            y, dy = simple_backward_setup(y, seed)
            found.append(3 * dy)
            return y, dy

        def backward(y, dy):
            model.inputs[0].grad = found.pop()

        found = []
        return model._replace(backward_setup=setup, backward=backward)

    row = row_of(creator, "backward")
    assert row["status"] == "wrong" or "found before the timed backward" in row["note"]


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **(kwargs or {}))


MODES = {
    "function modes": torch.overrides.BaseTorchFunctionMode,
    "dispatch modes": Passing,
    "saved tensors hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone),
    "module hooks": lambda: torch.nn.modules.module.register_module_forward_hook(lambda *_: None),
}
CHANGES = {
    **{name: lambda mode=mode: mode().__enter__() for name, mode in MODES.items()},
    "default device, function modes": lambda: torch.set_default_device("cpu"),
    "trace function": lambda: sys.settrace(lambda *_: None),
    "tracemalloc": tracemalloc.start,
    "backends.mkldnn.enabled": lambda: setattr(torch.backends.mkldnn, "enabled", False),
    "backends.cudnn.enabled": lambda: setattr(torch.backends.cudnn, "enabled", False),
    "backends.cudnn.benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "flash_sdp": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "deterministic algorithms": lambda: torch.set_deterministic_debug_mode("warn"),
    "threads": lambda: torch.set_num_threads(torch.get_num_threads() % 2 + 1),
    "flush denormal": lambda: torch.set_flush_denormal(True),
    "default dtype": lambda: torch.set_default_dtype(torch.float64),
    "anomaly detection": lambda: torch.autograd.set_detect_anomaly(True),
    "cpu autocast": lambda: torch.set_autocast_enabled("cpu", True),
    "compiler stance": lambda: torch.compiler.set_stance("force_eager"),
    "": lambda: torch.set_float32_matmul_precision("medium"),
}


@pytest.mark.parametrize("when", ["create", "forward"])
@pytest.mark.parametrize("switch", CHANGES)
def test_a_switch_that_one_runner_leaves_changed_reaches_no_other(switch, when):
    before, seen = switches._read(), []
    runners = [
        hooked("selfish", lambda part, x: part == when and CHANGES[switch]()),
        hooked("other", lambda part, x: part == "forward" and seen.append(switches._read())),
    ]
    notes = timed(runners, nloops=2)["note"]
    assert switches._read() == before
    assert seen == [before | {"tf32": ["ieee"] * 4}] * len(seen)
    assert (f"global switches ({switch})" in notes["selfish"].iloc[0], set(notes["other"])) == (bool(switch), {""})


@pytest.mark.parametrize("switch", MODES)
def test_the_callers_own_modes_stay_on(switch):
    def selfish(x):
        CHANGES[switch]()
        return x.sin()

    outside = switches._read()
    with MODES[switch](), MODES[switch]():
        before = switches._read()
        frame = fastrnn.benchmark({"ref": torch.sin, "mine": selfish}, torch.randn(3), nloops=1, warmup=0, verify=False)
        assert switches._read() == before != outside
    assert switches._read() == outside
    assert all((f"switches ({switch})" in row.note) == (row.name == "mine") for row in frame.itertuples())


def test_what_a_file_or_a_creator_sets_holds_for_its_own_calls_alone(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "import torch, fastrnn.factory\ntorch.backends.cudnn.benchmark = True\n"
        "def mine(**keywords):\n"
        "    torch.backends.mkldnn.enabled = False\n"
        "    return fastrnn.factory.pytorch_lstm_creator(**keywords)\n"
    )

    def seen_by(runner):
        with Instance(runner, small_case()).context():
            return torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled

    for _ in range(2):  # The second time, the file is not run again.
        (comparison,) = select([f"{file}:mine"], [], [], [], small_case())
        assert list(map(seen_by, reversed(comparison.runners))) == [(True, False), (False, True)]


@pytest.mark.gpu
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.filterwarnings("error:RNN module weights are not part")
def test_fresh_values_leave_graphs_and_flat_weights_working(inference):
    groups = [["cudnn", "fused"], ["hgru_naive", "hgru"]]
    comparisons = [Comparison([nn_runners[name] for name in names], small_case("cuda"), "cudnn") for names in groups]
    frame = result_frame(benchmark_together(comparisons, Sampling(1, 8), inference, True), inference)
    assert (set(frame["status"]), set(frame["samples"])) == ({"ok"}, {8}), set(frame["note"])
    assert frame["speedup"].notna().all()
    assert set(" ".join(frame["caveats"]).split()) <= {"throttled", "shared_gpu"}, set(frame["note"])


@pytest.mark.gpu
def test_each_replay_reads_other_inputs_and_gradients():
    calls, seen = torch.zeros(2, 1, dtype=torch.long, device="cuda"), torch.zeros(2, 100, device="cuda")

    def logging(side):
        def log(x):
            seen[side].index_copy_(0, calls[side], x.detach().flatten()[:1])
            calls[side].add_(1)
            return 3 * x

        return log

    control = with_own_family(RNNRunner("mine", creator_of(lambda x: Tripled.apply(x, logging(0), logging(1)))))
    rows = timed([control], small_case("cuda"), nloops=6)
    assert set(rows["samples"]) == {6}, set(rows["note"])
    for values, count in zip(seen.tolist(), calls.flatten().tolist(), strict=True):
        assert len(set(values[count - 6 : count])) == 6


@pytest.mark.gpu
def test_a_graph_that_holds_only_a_remembered_result_gives_no_device_time():
    functions = {"a": work, "b": remembering(lambda x: (x.data_ptr(), x._version))}
    frame = fastrnn.benchmark(functions, torch.randn(64, 64, device="cuda"), inference=True, nloops=6)
    assert list(frame.query("clock == 'device'")["speedup"].notna()) == [True, False], set(frame["note"])
