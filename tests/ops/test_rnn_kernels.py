"""The LSTM and GRU kernels against float64, with each way of exchanging results forced in turn."""

import contextlib
import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import PackedSequence

from fastrnn.ops import _rnn
from fastrnn.ops._rnn import chip, choice, plan, stack
from fastrnn.ops._rnn.tiling import Problem, Tiling, divide_up
from fastrnn.ops._runtime import graphs
from fastrnn.runners import DisableCuDNN

from ..helpers import TOLERANCE, assert_close

DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CELLS = ["lstm", "gru"]
EXCHANGES = ["Local", "Cluster", "Mailbox"]
INPUTS = 8


class Layer:
    """Seeded data for one layer, which runs on the kernels or in float64 through PyTorch."""

    def __init__(self, device, cell, precision, hidden, steps, batch, directions=1, packed=False, inputs=INPUTS):
        self.cell, self.precision, self.parts = cell, precision, 2 if cell == "lstm" else 1
        self.batch_sizes = self.order = None
        self.draw = functools.partial(torch.randn, device=device, dtype=DTYPES[precision])
        self.x = self.draw(steps, batch, inputs)
        if packed:
            lengths = torch.randint(1, steps + 1, (batch,))
            self.x, self.batch_sizes, self.order, _ = torch.nn.utils.rnn.pack_padded_sequence(
                self.x, lengths, False, False
            )
        self.state = [self.draw(directions, batch, hidden) for _ in range(self.parts)]
        gates = Problem(cell, precision, hidden).gates * hidden
        shapes = [(gates, inputs), (gates, hidden), (gates,), (gates,)] * directions
        self.weights = [self.draw(shape) / max(hidden, inputs) ** 0.5 for shape in shapes]
        self.cotangents = [self.draw(*self.x.shape[:-1], directions * hidden), *map(torch.randn_like, self.state)]

    def run(self, exact=False):
        """Outputs and gradients, by name."""
        dtype = torch.float64 if exact else self.x.dtype
        x, *rest = leaves = [t.detach().to(dtype).requires_grad_() for t in (self.x, *self.state, *self.weights)]
        state, weights = rest[: self.parts], rest[self.parts :]
        with cudnn_precision(self.precision):
            outputs = (self._pytorch if exact else self._kernels)(x, state, weights)
        grads = torch.autograd.grad(outputs, leaves, [g.to(dtype) for g in self.cotangents])
        names = ["y", *["h_n", "c_n"][: self.parts], "dx", *["dh0", "dc0"][: self.parts]]
        names += [f"d{name}{way}" for way in ("", "_reverse") for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
        return dict(zip(names, [t.detach() for t in (*outputs, *grads)], strict=False))

    def _kernels(self, x, state, weights):
        groups = [weights[start : start + 4] for start in range(0, len(weights), 4)]
        y, final = _rnn.layer(self.cell, x, state, groups, self.batch_sizes, self.order)
        return [y, *final]

    def _pytorch(self, x, state, weights):
        kind = torch.nn.LSTM if self.cell == "lstm" else torch.nn.GRU
        module = kind(x.shape[-1], state[0].shape[2], bidirectional=len(weights) == 8, device="meta")
        parameters = dict(zip(module._flat_weights_names, weights, strict=True))
        x = x if self.batch_sizes is None else PackedSequence(x, self.batch_sizes, self.order)
        with DisableCuDNN():
            y, final = torch.func.functional_call(module, parameters, (x, state if self.parts == 2 else state[0]))
        return [y if self.batch_sizes is None else y.data, *(final if self.parts == 2 else [final])]

    def check_repeats(self):
        first = self.run()
        for _ in range(30):
            torch.testing.assert_close(self.run(), first, rtol=0, atol=0)

    def check(self, slack=1):
        tolerance = slack * TOLERANCE[torch.float16 if self.precision == "tf32" else self.x.dtype]
        actual = self.run()
        for name, expected in self.run(exact=True).items():
            assert_close(actual[name], expected, tolerance, name)


@contextlib.contextmanager
def cudnn_precision(precision):
    switch = torch.backends.cudnn.rnn
    before, switch.fp32_precision = switch.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        yield
    finally:
        switch.fp32_precision = before


def force_plans(monkeypatch, best):
    monkeypatch.setattr(plan, "best", best)
    monkeypatch.setattr(stack, "prepared", stack.prepared.__wrapped__)
    monkeypatch.setattr(graphs, "_place", lambda x: None)  # A graph would go on with an earlier plan.
    monkeypatch.setattr(choice, "kind", lambda *_: "persistent")


@pytest.fixture(params=EXCHANGES)
def exchange(request, monkeypatch, cuda_kernel_device):
    """At hidden size 40, two teams of two tiles for each direction. Units, rows and tiles all have padding."""
    if request.param == "Cluster" and chip.describe(torch.empty(0, device=cuda_kernel_device).device).architecture < 90:
        pytest.skip("clusters need Hopper")

    def forced(found, problem, backward, batch, directions):
        tiling = Tiling(
            problem, backward, request.param, 64 if request.param == "Local" else 32, 8, 2 if backward else 4, 8
        )
        return plan.Plan(tiling, 3, 2, divide_up(batch, 6), 0)

    force_plans(monkeypatch, forced)


@pytest.fixture
def small(cuda_kernel_device, exchange):
    return functools.partial(Layer, cuda_kernel_device, hidden=40, steps=6, batch=8)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("cell", CELLS)
def test_each_exchange_matches(small, cell, precision):
    small(cell, precision, directions=2, packed=precision in ("fp32", "bf16")).check()


@settings(max_examples=12)
@given(st.data())
def test_any_plan_matches(cuda_kernel_device, data):
    cell, precision = data.draw(st.sampled_from(CELLS)), data.draw(st.sampled_from(list(DTYPES)))
    hidden, batch, directions = (data.draw(st.integers(1, most)) for most in (200, 20, 2))
    layer = Layer(
        cuda_kernel_device,
        cell,
        precision,
        hidden,
        data.draw(st.integers(1, 5)),
        batch,
        directions,
        data.draw(st.booleans()),
    )
    found, problem = chip.describe(layer.x.device), Problem(cell, precision, hidden)
    chosen = [
        data.draw(st.sampled_from(list(plan.plans(found, problem, way, batch, directions)))) for way in (False, True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        force_plans(patch, lambda found, problem, backward, *_: chosen[backward])
        layer.check()


@pytest.mark.parametrize(("cell", "precision"), [("lstm", "fp16"), ("gru", "fp32")])
def test_weights_that_overflow_the_registers(cuda_kernel_device, monkeypatch, cell, precision):
    def forced(found, problem, backward, batch, directions):
        tiling = Tiling(problem, backward, "Mailbox", 64, 8, 1 if backward else 2, 4)
        assert tiling.fragments > tiling.in_registers
        return plan.Plan(tiling, batch, 1, 1, 0)

    force_plans(monkeypatch, forced)
    Layer(cuda_kernel_device, cell, precision, hidden=330 if cell == "lstm" else 250, steps=3, batch=2).check()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scale", [1e-12, 1e6, 1e30])
def test_gradients_outside_fp16s_range(small, cell, scale):
    layer = small(cell, "tf32")
    layer.cotangents = [g * scale for g in layer.cotangents]
    layer.check()


def test_each_sequence_keeps_its_own_scale(small):
    layer = small("lstm", "tf32")
    scales = torch.logspace(-20, 15, 8, device=layer.x.device)[:, None]
    layer.cotangents = [g * scales for g in layer.cotangents]
    assert_close(layer.run()["dx"] / scales, layer.run(exact=True)["dx"] / scales, TOLERANCE[torch.float16])


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_states_and_weights_outside_fp16s_range(small, cell, scale):
    layer = small(cell, "tf32", steps=6 if scale > 1 else 1)
    layer.state[0] *= scale
    layer.weights[1] /= scale
    layer.check(slack=2)


@pytest.mark.parametrize(("cell", "precision"), [("lstm", "fp16"), ("lstm", "tf32"), ("gru", "tf32")])
@pytest.mark.parametrize("where", ["x", "h0", "dy"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_value_stays_in_its_sequence(small, cell, precision, where, value):
    layer = small(cell, precision, steps=3)
    clean = layer.run()
    {"x": layer.x, "h0": layer.state[0], "dy": layer.cotangents[0]}[where][0, 4] = value
    results, others = layer.run(), [0, 1, 2, 3, 5, 6, 7]
    assert not results["dx"][0, 4].isfinite().any()
    for name in "y", "h_n", "dx", "dh0":
        assert torch.equal(results[name][:, others], clean[name][:, others]), name


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([3, 2, 2], "adds up to 7"), ([3, 1, 2], "must not rise"), ([3, 3, 0], "positive"), ([4, 2], "for 3 sequences")],
)
def test_bad_batch_sizes_are_refused(cuda_kernel_device, sizes, message):
    layer = Layer(cuda_kernel_device, "lstm", "fp32", hidden=20, steps=2, batch=3)
    layer.x, layer.batch_sizes = layer.x.flatten(0, 1), torch.tensor(sizes)
    with pytest.raises(RuntimeError, match=message):
        layer.run()


def test_a_layout_longer_than_one_upload(cuda_kernel_device):
    layer = Layer(cuda_kernel_device, "gru", "fp32", hidden=1, steps=1100, batch=1)
    layer.x, layer.cotangents[0] = layer.x[:, 0], layer.cotangents[0][:, 0]
    layer.batch_sizes = torch.ones(1100, dtype=torch.int64)
    layer.check(slack=4)


@pytest.fixture
def set_cublas_precision():
    switch = torch.backends.cuda.matmul
    before = switch.fp32_precision
    yield functools.partial(setattr, switch, "fp32_precision")
    switch.fp32_precision = before


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_products_follow_cudnns_switch_and_not_cublass(cuda_kernel_device, set_cublas_precision, precision):
    layer, results = Layer(cuda_kernel_device, "lstm", precision, hidden=20, steps=8, batch=8), []
    for setting in "ieee", "tf32":
        set_cublas_precision(setting)
        layer.check()
        results.append(layer.run())
    assert all(torch.equal(results[0][name], results[1][name]) for name in results[0])


@pytest.mark.gpu
def test_pytorchs_products_keep_their_own_switch(set_cublas_precision):
    set_cublas_precision("tf32")
    square = torch.randn(256, 256, device="cuda")
    before = square @ square
    Layer("cuda", "lstm", "fp32", hidden=20, steps=2, batch=2).run()
    assert torch.equal(square @ square, before)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize(
    ("cell", "hidden", "batch"),
    [("lstm", 128, 300), ("lstm", 512, 64), ("lstm", 650, 20), ("gru", 1000, 33), ("gru", 200, 7), ("lstm", 2048, 7)],
)
def test_real_sizes(cell, hidden, batch, precision):
    layer = Layer("cuda", cell, precision, hidden, 20, batch, 2 if hidden == 200 else 1, packed=hidden in (200, 650))
    with cudnn_precision(precision):
        backend = _rnn.backend(cell, layer.x.device, layer.x.dtype, hidden, len(layer.state[0]), 2, batch, 8, False)
    if not backend.kernels:
        pytest.skip(backend.label)
    layer.check()


@pytest.mark.gpu
@pytest.mark.parametrize("cell", CELLS)
def test_a_very_long_sequence(cell):
    """The last steps equal a run of them alone from the state before, and the first get the same gradients."""
    layer = Layer("cuda", cell, "fp32", hidden=200, steps=65536, batch=2)
    whole, x, dy = layer.run(), layer.x, layer.cotangents[0]
    # These weights forget within 200 steps, so a window with that margin stands for the whole.
    for window, kept in (slice(-300, None), slice(200, None)), (slice(300), slice(100)):
        layer.x, layer.cotangents[0] = x[window], dy[window]
        expected = layer.run(exact=True)
        for name in "y", "dx":
            assert_close(whole[name][window][kept], expected[name][kept], TOLERANCE[torch.float32], name)


@pytest.mark.gpu
@pytest.mark.parametrize(("hidden", "batch"), [(128, 200), (512, 64), (1024, 32)])
def test_repeats_are_identical_beside_other_work(hidden, batch):
    layers = [
        Layer("cuda", "lstm", "bf16", hidden, 30, batch),
        Layer("cuda", "gru", "tf32", hidden, 30, batch, directions=2, packed=True),
    ]
    expected = [layer.run() for layer in layers]
    *streams, busy = (torch.cuda.Stream() for _ in range(3))
    square = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    differences = [torch.zeros((), device="cuda", dtype=torch.int64) for _ in layers]
    torch.cuda.synchronize()
    for _ in range(200):
        with torch.cuda.stream(busy):
            square @ square
        for layer, first, stream, count in zip(layers, expected, streams, differences, strict=True):
            with torch.cuda.stream(stream):
                count += sum((result != first[name]).sum() for name, result in layer.run().items())
    torch.cuda.synchronize()
    assert [count.item() for count in differences] == [0, 0]
