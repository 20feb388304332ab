"""The kernels for wide batches and for single steps, on a GPU or else in Triton's interpreter."""

import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves

from fastrnn import nn
from fastrnn.ops._rnn import choice, plan, small, stack
from fastrnn.ops._rnn.passes import Sizes
from fastrnn.ops._rnn.stepwise import tiling
from fastrnn.ops._rnn.stepwise.tiling import Tiling
from fastrnn.ops._rnn.tiling import Problem

from ..helpers import TOLERANCE, assert_close
from .test_rnn_kernels import CELLS, Layer, cudnn_precision
from .test_rnn_plan import H100


@pytest.fixture
def device(monkeypatch, cuda_kernel_device, kernel_device, poisoned):
    """Every batch counts as wide."""
    monkeypatch.setattr(plan, "LEAST_WIDE", 1)
    monkeypatch.setattr(choice, "kind", lambda *_: "stepwise")
    monkeypatch.setattr(choice, "can_launch_triton", lambda device: True)
    monkeypatch.setattr(stack, "prepared", stack.prepared.__wrapped__)
    return kernel_device


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(1, 3, 21), (1, 70, 40), (4, 70, 37)])
def test_against_float64(device, cell, precision, steps, batch, hidden):
    if precision == "bf16" and device == "cpu":
        pytest.skip("the interpreter has no bfloat16")
    Layer(device, cell, precision, hidden, steps, batch, directions=2, packed=True, inputs=13).check()


@pytest.mark.parametrize(("cell", "precision"), [("lstm", "tf32"), ("gru", "fp32"), ("gru", "fp16")])
def test_a_single_step_after_cublas(device, monkeypatch, cell, precision):
    monkeypatch.setattr(tiling, "operands", lambda *_: "multiplied")
    Layer(device, cell, precision, hidden=70, steps=1, batch=9, directions=2, packed=True, inputs=13).check()


@pytest.mark.parametrize(("cell", "precision", "batch"), [("lstm", "tf32", 1), ("gru", "fp16", 2), ("gru", "fp32", 4)])
@pytest.mark.parametrize("inputs", [16, 1100])
def test_a_few_sequences_are_multiplied_as_vectors(device, cell, precision, batch, inputs):
    Layer(device, cell, precision, hidden=8, steps=1, batch=batch, directions=2, inputs=inputs).check()


@pytest.mark.parametrize(
    ("precision", "batch", "hidden", "expected"),
    [
        ("tf32", 1, 1409, "vectors"),
        ("fp16", 4, 1409, "vectors"),
        ("fp16", 4, 1024, "given"),
        ("tf32", 16, 1024, "given"),
        ("tf32", 16, 87, "given"),
        ("tf32", 16, 1409, "multiplied"),
        ("fp16", 16, 1409, "staged"),
        ("tf32", 700, 1409, "staged"),
        ("fp16", 700, 1409, "staged"),
        ("fp16", 700, 1408, "multiplied"),
        ("fp16", 24, 2048, "given"),
        ("fp16", 128, 2048, "multiplied"),
        ("fp16", 256, 1000, "multiplied"),
        ("fp16", 256, 1024, "given"),
        ("fp16", 512, 1024, "staged"),
        ("tf32", 24, 1024, "given"),
        ("tf32", 56, 768, "staged"),
        ("tf32", 56, 1024, "multiplied"),
        ("tf32", 700, 1024, "staged"),
        ("fp32", 24, 650, "given"),
        ("fp32", 128, 650, "multiplied"),
        ("fp32", 256, 256, "multiplied"),
        ("fp32", 11, 1409, "multiplied"),
        ("fp32", 700, 1409, "staged"),
    ],
)
def test_large_ragged_weights_avoid_the_slow_products(precision, batch, hidden, expected):
    sizes = Sizes("lstm", (1, batch, hidden), (4 * hidden, hidden), 1, 1, batch, save=False)
    assert tiling.operands(H100, Problem("lstm", precision, hidden), sizes) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "precision"), [("lstm", "tf32"), ("gru", "bf16"), ("gru", "fp32")])
@pytest.mark.parametrize(("batch", "hidden"), [(11, 1544), (2000, 1001)])
def test_the_largest_tiles_of_a_single_step(cell, precision, batch, hidden):
    layer = Layer("cuda", cell, precision, hidden, steps=1, batch=batch, inputs=200)
    with torch.no_grad(), cudnn_precision(precision):
        y, *_ = layer._kernels(layer.x, layer.state, layer.weights)
    tolerance = TOLERANCE[torch.float16 if precision == "tf32" else y.dtype]
    assert_close(y, layer.run(exact=True)["y"], tolerance, "y")


IN_ONE_WAVE = [
    ("lstm", "fp16", 3, 8, 8),
    ("gru", "bf16", 70, 136, 520),
    ("lstm", "bf16", 56, 600, 24),
    ("gru", "fp16", 120, 760, 264),
    ("lstm", "tf32", 24, 516, 300),
    ("gru", "tf32", 50, 252, 1028),
]


def test_the_sizes_in_one_wave_reach_every_such_tile():
    tiles = set()
    for cell, precision, batch, hidden, inputs in IN_ONE_WAVE:
        problem = Problem(cell, precision, hidden)
        sizes = Sizes(cell, (1, batch, inputs), (problem.gates * hidden, hidden), 2, 1, batch, save=True)
        tiles.add(tiling.forward(H100, problem, sizes, tiling.operands(H100, problem, sizes))[:2])
    assert tiles == {(32, 8), (64, 8), (64, 16), (64, 32)}


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "precision", "batch", "hidden", "inputs"), IN_ONE_WAVE)
def test_a_single_step_in_one_wave(cell, precision, batch, hidden, inputs):
    Layer("cuda", cell, precision, hidden, steps=1, batch=batch, directions=2, inputs=inputs).check()


def test_tf32_operands_are_rounded_to_the_nearest(device):
    """The weights lie just under a power of two, and a cut would take 2^-11 off each."""
    layer = Layer(device, "lstm", "tf32", hidden=8, steps=1, batch=5, inputs=4)
    layer.x.copy_(torch.tensor([8.0, 8.0, 16.0, 0.0]))
    layer.weights[0].copy_(torch.tensor([1 - 2**-20, 1 - 2**-20, -1.0, 0.0]))
    torch.testing.assert_close(layer.run()["c_n"].double(), layer.run(exact=True)["c_n"], rtol=0, atol=2e-3)


@pytest.mark.parametrize("are_few", [False, True])
@pytest.mark.parametrize(("cell", "precision", "steps"), [("lstm", "tf32", 1), ("gru", "tf32", 1), ("gru", "fp16", 3)])
def test_the_biases_are_summed_beside_cublas(device, monkeypatch, are_few, cell, precision, steps):
    monkeypatch.setattr(small, "suits", lambda _: False)
    monkeypatch.setattr(small, "suits_biases", lambda _: are_few)
    Layer(device, cell, precision, hidden=21, steps=steps, batch=35, directions=2, inputs=13).check()


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("stride", [1, 2])
def test_x_and_dy_may_have_the_batch_first(device, precision, stride):
    layer = Layer(device, "lstm", precision, hidden=9, steps=3, batch=5, directions=2, inputs=13)
    layer.x, layer.cotangents[0] = (
        layer.draw(5, 3 * stride, x.shape[2])[:, ::stride].transpose(0, 1) for x in (layer.x, layer.cotangents[0])
    )
    layer.check()


@pytest.mark.parametrize(("precision", "splits"), [("fp32", 1), ("tf32", 2)])
def test_several_tiles_each_way(device, monkeypatch, precision, splits):
    monkeypatch.setattr(tiling, "forward", lambda *_: Tiling(16, 32, 4, 64, 2, splits))
    monkeypatch.setattr(tiling, "backward", lambda _, is_scaled: Tiling(8, 64 if is_scaled else 32, 4))
    Layer(device, "lstm", precision, hidden=50, steps=3, batch=37, directions=2, inputs=140).check()


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
def test_each_sequence_and_input_keeps_its_digits_in_tf32(device, cell, scale):
    layer = Layer(device, cell, "tf32", hidden=9, steps=3, batch=3)
    layer.x *= scale**0.5
    layer.weights[0] /= scale**0.5
    layer.x[..., 1] *= 1e-12
    layer.weights[0][:, 2] *= 1e-12
    for cotangent in layer.cotangents:
        cotangent[:, 1] *= scale
    actual, expected = layer.run(), layer.run(exact=True)
    for name, axes in {"y": (0, 2), "dx": (0,), "dh0": (0, 2), "dw_ih": (0,), "dw_hh": (0, 1), "db_hh": (0,)}.items():
        errors, sizes = (x.abs().amax(axes) for x in (actual[name] - expected[name], expected[name]))
        assert (errors < 2e-2 * sizes).all(), name


@pytest.mark.parametrize(("cell", "value"), [("lstm", torch.inf), ("lstm", 1e30), ("gru", 1e6)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_large_first_state_in_tf32(device, cell, value):
    layer = Layer(device, cell, "tf32", hidden=9, steps=3, batch=3)
    layer.state[0][0, 1, 2] = value
    torch.testing.assert_close(layer.run()["y"].double(), layer.run(exact=True)["y"], rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("trained", ["bias", "weight", "x"])
def test_with_some_gradients_in_tf32(device, kind, trained):
    layer, x = getattr(nn, kind)(5, 7, bias=trained != "weight", device=device), torch.randn(3, 4, 5, device=device)
    for name, weight in layer.named_parameters():
        weight.requires_grad_(trained in name)
    leaves = [leaf for leaf in (x.requires_grad_(trained == "x"), *layer.parameters()) if leaf.requires_grad]
    found = []
    for precision in "tf32", "fp32":
        with cudnn_precision(precision):
            found.append(torch.autograd.grad(layer(x)[0].sin().sum(), leaves))
    torch.testing.assert_close(*found, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize(("cell", "precision"), [("lstm", "tf32"), ("gru", "fp16")])
@pytest.mark.parametrize(("where", "value"), [("x", torch.nan), ("h0", torch.inf), ("dy", torch.nan)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_value_stays_in_its_sequence(device, cell, precision, where, value):
    layer = Layer(device, cell, precision, hidden=9, steps=2, batch=3)
    clean = layer.run()
    {"x": layer.x, "h0": layer.state[0], "dy": layer.cotangents[0]}[where][0, 1] = value
    results = layer.run()
    assert not results["dx"][0, 1].isfinite().any()
    for name in "y", "h_n", "dx", "dh0":
        assert torch.equal(results[name][:, ::2], clean[name][:, ::2]), name


@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16"])
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("batch", [3, 5])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_infinite_input_saturates(device, cell, precision, batch):
    layer = Layer(device, cell, precision, hidden=9, steps=1, batch=batch)
    layer.x[0, 1, 2] = -torch.inf
    torch.testing.assert_close(layer.run()["y"].double(), layer.run(exact=True)["y"], rtol=0, atol=5e-3)


@settings(max_examples=10)
@given(
    cell=st.sampled_from(["LSTM", "GRU"]),
    steps=st.integers(1, 3),
    options=st.fixed_dictionaries(
        {"num_layers": st.integers(1, 2), **dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())}
    ),
    flags=st.tuples(st.booleans(), st.booleans()),
    used=st.integers(0, 1),
)
def test_any_layer_is_torchs(device, cell, steps, options, flags, used):
    (has_state, is_packed), found = flags, []
    layer, peer = (getattr(home, cell)(5, 6, device=device, **options) for home in (nn, torch.nn))
    peer.double().load_state_dict(layer.state_dict())
    x, states = torch.randn(steps, 3, 5), torch.randn(2, options["num_layers"] * (1 + options["bidirectional"]), 3, 6)
    for module in layer, peer:
        leaves = [t.to(module.weight_hh_l0).requires_grad_() for t in (x.clone(), *states.clone())]
        given_x = leaves[0].transpose(0, 1) if options["batch_first"] else leaves[0]
        given_x = pack_padded_sequence(leaves[0], [1, steps, steps], enforce_sorted=False) if is_packed else given_x
        state = None if not has_state else tuple(leaves[1:]) if cell == "LSTM" else leaves[1]
        with cudnn_precision("fp32"):
            assert module is peer or re.search("in steps|one step", layer.backend(given_x, state))
            y, final = module(given_x, state)
            outputs = [y.data if is_packed else y, *tree_leaves(final)]
            grads = torch.autograd.grad(
                outputs[used].sin().sum(), [*leaves, *module.parameters()], materialize_grads=True
            )
        found.append([t.double() for t in (*outputs, *grads)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "precision"), [("lstm", "tf32"), ("gru", "fp16"), ("lstm", "bf16"), ("gru", "fp32")])
@pytest.mark.parametrize(("steps", "batch", "hidden"), [(30, 1030, 200), (1, 4096, 256), (9, 1604, 392), (1, 16, 640)])
def test_real_sizes_repeat_bit_for_bit(device, cell, precision, steps, batch, hidden):
    layer = Layer(device, cell, precision, hidden, steps, batch, directions=2, inputs=196)
    layer.check()
    layer.check_repeats()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("bits", [0x7FFFFFFF, 0x7F800001, -1])
def test_rounding_to_tf32_keeps_every_nan(device, bits):
    layer = Layer(device, "lstm", "tf32", hidden=8, steps=1, batch=5)
    layer.x.view(torch.int32)[0, 1, 2] = bits
    assert layer.run()["y"][0].isnan().all(1).tolist() == [False, True, False, False, False]
