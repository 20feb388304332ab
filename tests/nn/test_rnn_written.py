"""Projections, RNN and `reset`. The emulator compiles for each set of options, so tests share layers where they can."""

import contextlib
import functools
import itertools
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves

from fastrnn.nn import GRU, LSTM, RNN, convert
from fastrnn.ops._rnn import chip, costs, written
from fastrnn.ops._rnn.generated import plan
from fastrnn.ops._rnn.written import choice, operation, products

from ..helpers import TOLERANCE, assert_close, assert_matches, transposing_saved_tensors
from .rnn_helpers import FP32, H, I, as_hx, assert_like_torch, assert_same, original, random_state

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:RNN module weights are not part of")

H100 = chip.Chip(90, 132, 227 * 1024, (0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7))
T, B, LENGTHS = 5, 3, [2, 5, 4]
PROJECTED, RELU = functools.partial(LSTM, proj_size=7), functools.partial(RNN, nonlinearity="relu")
KINDS = {"lstm": LSTM, "projected": PROJECTED, "gru": GRU, "tanh": RNN, "relu": RELU}


def kinds(*names):
    return pytest.mark.parametrize("kind", [KINDS[name] for name in names or KINDS], ids=names or list(KINDS))


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def replanned():
    """For tests that change what the choices rest on."""

    def forget():
        for cached in written._choose, choice._layout, operation._prepared:
            cached.cache_clear()

    forget()
    yield
    forget()


def some_resets(device):
    """At the first step, at the last, twice in a row, and in the padding of LENGTHS."""
    return torch.tensor([[1, 0, 0], [0, 0, 1], [1, 0, 1], [0, 0, 0], [0, 1, 1]], dtype=torch.bool, device=device)


def run(layer, x, *state, reset=None, lengths=None, enforce_sorted=False):
    """x, y and reset have time first, whatever the layer wants."""
    if layer.batch_first:
        reset = reset if reset is None else reset.t()
    if lengths is not None:
        y, final = layer(pack_padded_sequence(x, lengths, enforce_sorted=enforce_sorted), as_hx(state), reset=reset)
        return [pad_packed_sequence(y)[0], *tree_leaves(final)]
    axis = int(layer.batch_first)
    y, final = layer(x.movedim(0, axis), as_hx(state), reset=reset)
    return [y.movedim(axis, 0), *tree_leaves(final)]


def in_pieces(layer, x, *state, reset, lengths=None):
    """torch.nn's layer on each stretch between resets. Only the outer stretches meet the given and the final state."""
    theirs, ys, finals = original(layer), [], []
    state = state or [torch.zeros_like(part) for part in random_state(layer, x.shape[1])]
    is_reverse = (torch.arange(len(state[0]), device=x.device) % (1 + layer.bidirectional) == 1)[:, None]
    for b, length in enumerate(lengths or [len(x)] * x.shape[1]):
        flags, pieces = reset[:length, b].tolist(), []
        for start, end in itertools.pairwise([0, *(t for t in range(1, length) if flags[t]), length]):
            is_given = torch.where(is_reverse, end == length, not flags[start])
            pieces.append(
                tree_leaves(theirs(x[start:end, b], as_hx([part[:, b].where(is_given, 0) for part in state])))
            )
        ys.append(torch.cat([piece[0] for piece in pieces]))
        finals.append(
            [first.where(is_reverse, last) for first, last in zip(pieces[0][1:], pieces[-1][1:], strict=True)]
        )
    return [nn.utils.rnn.pad_sequence(ys), *(torch.stack(parts, 1) for parts in zip(*finals, strict=True))]


def assert_resets(layer, *inputs, reset, lengths=None, wrap=lambda layer: layer, **options):
    assert_matches(
        lambda m, *given: run(wrap(m), *given, reset=reset, lengths=lengths, **options),
        lambda m, *given: in_pieces(m, *given, reset=reset, lengths=lengths),
        *inputs,
        module=layer,
    )


def compiled(layer, backend="aot_eager", **options):
    return torch.compile(layer, fullgraph=True, backend=backend, **options)


def inputs_of(layer, steps=T, batch=B):
    return torch.randn(steps, batch, layer.input_size).to(layer.weight_ih_l0), *random_state(layer, batch)


@kinds("projected", "tanh")
def test_a_stack_is_torch_nn(cuda_kernel_device, kind, poisoned):
    layer = kind(I, H, 2, bidirectional=True, device=cuda_kernel_device)
    x, *state = inputs_of(layer)
    assert layer.backend(x).startswith("cuda (generated")
    assert_like_torch(layer, x, *state)
    assert_like_torch(layer, x)


def test_packed_without_biases(cuda_kernel_device, poisoned):
    layer = RELU(I, H, 2, bias=False, device=cuda_kernel_device)
    assert_like_torch(layer, *inputs_of(layer), lengths=LENGTHS)
    assert_like_torch(layer, inputs_of(layer)[0], lengths=[5, 4, 1], enforce_sorted=True)


@kinds("projected", "gru")
def test_reset_in_a_packed_stack(rnn_device, kind, poisoned):
    layer, reset = kind(I, H, 2, bidirectional=True, batch_first=True, device=rnn_device), some_resets(rnn_device)
    assert_resets(layer, *inputs_of(layer), reset=reset, lengths=LENGTHS)
    assert_resets(layer, inputs_of(layer)[0], reset=reset.repeat(2, 1), lengths=[5, 4, 1], enforce_sorted=True)


@kinds("lstm", "relu")
def test_reset(rnn_device, kind, poisoned):
    layer, reset = kind(I, H, 2, device=rnn_device), some_resets(rnn_device)
    x, *state = inputs_of(layer)
    assert_resets(layer, x, *state, reset=reset)
    layer.batch_first = True
    assert_resets(layer, x, reset=reset)
    alone = layer(x[:, 2], as_hx([part[:, 2] for part in state]), reset=reset[:, 2])
    assert_same(alone, [result[:, 2] for result in run(layer, x, *state, reset=reset)], FP32)


@kinds()
def test_the_loop_in_float64(hardware, kind):
    layer = kind(I, H, 2, bias=False, bidirectional=True, device=hardware, dtype=torch.float64)
    x, *state = inputs_of(layer)
    reason = "cpu" if hardware == "cpu" else "float64"
    assert layer.backend(x, reset=some_resets(hardware)) == f"pytorch ({reason}; a plain loop, for reset)"
    assert_resets(layer, x, *state, reset=some_resets(hardware))


@kinds("lstm", "relu")
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nothing_crosses_a_reset(rnn_device, kind, poison):
    layer, reset = kind(I, H, 2, device=rnn_device), torch.zeros(T, B, dtype=torch.bool, device=rnn_device)
    x, *state = inputs_of(layer)
    reset[0] = True
    assert_resets(layer, x, *[part.fill_(poison) for part in state], reset=reset)

    reset[2], x[1] = True, poison
    y = layer(x.requires_grad_(), reset=reset)[0][2:]
    expected = original(layer)(x[2:])[0]
    assert_same(*[[z, torch.autograd.grad(z.sum(), x)[0][2:]] for z in (y, expected)], FP32)

    y = layer(x := torch.randn_like(x).requires_grad_(), reset=reset)[0][2:]
    assert not torch.autograd.grad(y, x, torch.full_like(y, poison))[0][:2].any()


@pytest.mark.parametrize(("kind", "dtype"), [(PROJECTED, torch.bfloat16), (GRU, torch.float16)], ids=["bf16", "fp16"])
def test_16_bits_and_autocast(rnn_device, kind, dtype):
    layer, reset = kind(I, H, device=rnn_device, dtype=dtype), some_resets(rnn_device)
    x, *state = inputs_of(layer)
    assert_resets(layer, x, *state, reset=reset)
    expected = run(layer, x, *state, reset=reset)
    with torch.autocast(rnn_device, dtype):
        found = run(layer.float(), x.float(), *[part.float() for part in state], reset=reset)
    assert {result.dtype for result in found} == {dtype}
    assert_same(found, expected)


def test_tf32_without_gradients(cuda_kernel_device, monkeypatch):
    layer = PROJECTED(I, H, device=cuda_kernel_device)
    x = inputs_of(layer)[0]
    expected = original(layer)(x)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    assert "tf32" in layer.backend(x)
    with torch.no_grad():
        assert_same(layer(x), expected, 3e-3)


def test_unused_results_frozen_weights_and_other_strides(cuda_kernel_device, poisoned):
    layer = PROJECTED(I, H, bidirectional=True, device=cuda_kernel_device)
    x = inputs_of(layer)[0]

    def last_cell_state(m, x):
        # cuDNN refuses saved tensors with other strides.
        with contextlib.nullcontext() if type(m) is torch.nn.LSTM else transposing_saved_tensors():
            return m(x)[1][1]

    assert_like_torch(layer, x, use=last_cell_state)
    layer.requires_grad_(False).weight_hr_l0_reverse.requires_grad_()
    assert_same(
        *[torch.autograd.grad(m(x)[0].sum(), layer.weight_hr_l0_reverse) for m in (layer, original(layer))], FP32
    )


def test_reset_may_be_refilled_before_backward(rnn_device):
    layer, reset = LSTM(I, H, device=rnn_device), some_resets(rnn_device)
    x = inputs_of(layer)[0].requires_grad_()
    expected, y = torch.autograd.grad(layer(x, reset=reset)[0].sum(), x), layer(x, reset=reset)[0]
    reset.zero_()
    assert_same(torch.autograd.grad(y.sum(), x), expected)


def test_dropout(rnn_device):
    layer, reset = LSTM(I, H, 2, dropout=0.5, device=rnn_device), some_resets(rnn_device)
    x = inputs_of(layer)[0]
    assert not torch.equal(layer(x, reset=reset)[0], layer(x, reset=reset)[0])
    assert_same(run(layer.eval(), x, reset=reset), in_pieces(layer, x, reset=reset), FP32)


def test_directions_in_turn(cuda_kernel_device, monkeypatch, replanned, poisoned):
    best = plan.best
    monkeypatch.setattr(plan, "best", lambda chip, one, *rest: best(chip, one, *rest) if one.core.heads == 1 else None)
    layer, reset = PROJECTED(I, H, bidirectional=True, device=cuda_kernel_device), some_resets(cuda_kernel_device)
    x, *state = inputs_of(layer)
    assert "directions in turn" in layer.backend(x, reset=reset)
    assert_resets(layer, x, *state, reset=reset, lengths=LENGTHS)


@pytest.mark.parametrize("form", ["NT", "NN", "TN"])
@pytest.mark.parametrize("shape", [(8, 12, 16), (5, 12, 16), (8, 7, 16), (8, 12, 9)], ids=str)
def test_staged_products(cuda_kernel_device, form, shape, monkeypatch, poisoned):
    monkeypatch.setattr(products, "_LEAST_TO_PAD", 0)
    monkeypatch.setattr(products, "_LEAST_TO_TRANSPOSE", 0)
    (m, n, k), like = shape, torch.ones(1, device=cuda_kernel_device)

    def inside_wider(rows, columns, stored="N"):
        if stored == "T":
            return inside_wider(columns, rows).t()
        return torch.randn(rows, 2 * columns, device=cuda_kernel_device)[:, columns:]

    left, right, out = matrices = inside_wider(m, k, form[0]), inside_wider(k, n, form[1]), inside_wider(m, n)
    strides = tuple(max(matrix.stride()) for matrix in matrices)
    product = products.Product(form, shape, strides, "tf32", like.dtype, like.device, 90)
    product(like, *[matrix.data_ptr() for matrix in matrices])
    assert_close(out, left.double() @ right.double(), 3e-3)


def test_cudnn_takes_the_batches_that_suit_it_unless_there_is_a_reset(cuda_kernel_device, monkeypatch, replanned):
    monkeypatch.setattr(costs, "cudnn_step", lambda *_: 0)
    layer = RELU(I, H, device=cuda_kernel_device)
    x = inputs_of(layer)[0]
    assert layer.backend(x) == f"pytorch (cuDNN suits a batch of {B} at this size)"
    assert_same(layer(x), original(layer)(x))
    assert layer.backend(x, reset=some_resets(cuda_kernel_device)).startswith("cuda (")


def test_choices_on_an_h100(monkeypatch):
    monkeypatch.setattr(chip, "describe", lambda device: H100)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    speech = LSTM(640, 2048, proj_size=640, bidirectional=True, device="meta")
    assert speech.backend(torch.empty(418, 16, 640, device="meta")).startswith("cuda (generated")
    huge, x = GRU(I, 8192, device="meta"), torch.empty(T, B, I, device="meta")
    label = "pytorch (weights too large for the chip; a plain loop, for reset)"
    assert huge.backend(x, reset=some_resets("meta")) == label


def test_the_loop_has_second_derivatives_and_transforms(rnn_device, monkeypatch):
    layer, reset = GRU(I, H, device=rnn_device), some_resets(rnn_device)
    x = inputs_of(layer)[0].requires_grad_()
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    (first,) = torch.autograd.grad(layer(x, reset=reset)[0].sum(), x, create_graph=True)
    assert torch.autograd.grad(first.square().sum(), layer.weight_hh_l0)[0].any()
    assert_same(torch.func.grad(lambda x: layer(x, reset=reset)[0].sum())(x), first, FP32)


@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_export_takes_the_loop(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")  # Export reads the older, joint switch.
    layer, reset = LSTM(I, H), some_resets("cpu")
    x = inputs_of(layer)[0]
    program = torch.export.export(layer, (x,), {"reset": reset})
    assert "torch.ops.fastrnn" not in program.graph_module.code
    assert_same(program.module()(x, reset=~reset), layer(x, reset=~reset))


def test_compiled_reset(rnn_device):
    layer, reset = GRU(I, H, 2, bidirectional=True, batch_first=True, device=rnn_device), some_resets(rnn_device)
    x, *state = inputs_of(layer)
    assert_resets(layer, x, *state, reset=reset, lengths=LENGTHS, wrap=compiled)
    assert_resets(layer, x, reset=reset, lengths=[5, 4, 1], enforce_sorted=True, wrap=compiled)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_compiled_projection(cuda_kernel_device, backend):
    layer = PROJECTED(I, H, bidirectional=True, device=cuda_kernel_device)
    x, *state = inputs_of(layer)
    assert_resets(layer, x, *state, reset=some_resets(x.device), lengths=LENGTHS, wrap=lambda m: compiled(m, backend))


def test_compiled_without_a_known_batch(rnn_device):
    layer = RELU(I, H, bias=False, device=rnn_device)
    packed = pack_padded_sequence(inputs_of(layer)[0], [5, 4, 1])
    results = [tree_leaves(m(packed))[::4] for m in (compiled(layer), original(layer))]
    assert_same(*[[found, torch.autograd.grad(found[0].sum(), layer.weight_hh_l0)] for found in results], FP32)


def test_new_sizes_do_not_compile_again(rnn_device):
    layer, counter = RNN(I, H, bidirectional=True, device=rnn_device), CompileCounterWithBackend("aot_eager")
    function = compiled(layer, counter)
    for steps, batch in (2, 4), (5, 3), (6, 4):
        x = inputs_of(layer, steps, batch)[0]
        assert_same(function(x), layer(x), FP32)
    assert counter.frame_count == 2
    assert ("pytorch_rnn" in counter.graphs[-1].code) == layer.backend(x).startswith("pytorch")


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda reset: reset.tolist(), TypeError, "reset must be a boolean tensor, got list"),
        (lambda reset: reset.float(), TypeError, r"reset has dtype torch\.float32; expected torch\.bool"),
        (lambda reset: reset.to("meta"), ValueError, "reset is on device meta"),
        (lambda reset: reset.t(), ValueError, r"reset has shape \[3, 5\]; expected .*\[T, B\]"),
        (lambda reset: reset[1:], ValueError, r"reset has shape \[4, 3\]"),
        (lambda reset: reset[:, :1], ValueError, r"reset has shape \[5, 1\]"),
        (lambda reset: reset[..., None], ValueError, r"reset has shape \[5, 3, 1\]"),
    ],
)
def test_a_bad_reset(rnn_device, spoil, error, message):
    layer = GRU(I, H, device=rnn_device)
    for lengths in None, LENGTHS:
        with pytest.raises(error, match=message):
            run(layer, *inputs_of(layer), reset=spoil(some_resets(rnn_device)), lengths=lengths)


def test_other_bad_arguments_with_reset(rnn_device):
    layer, reset = LSTM(I, H, device=rnn_device), some_resets(rnn_device)
    x, h, c = inputs_of(layer)
    with pytest.raises(RuntimeError, match="input_size"):
        layer(x[..., 1:], reset=reset)
    with pytest.raises(RuntimeError, match="no time steps"):
        layer(x[:0], reset=reset[:0])
    with pytest.raises(RuntimeError, match=r"c has shape \[1, 1, 20\]; expected \[1, 3, 20\]"):
        layer(x, (h, c[:, :1]), reset=reset)
    with pytest.raises(RuntimeError, match=r"c has dtype torch\.float64"):
        layer(x, (h, c.double()), reset=reset)
    with pytest.raises(TypeError, match="hx must be a pair"):
        layer(x, h, reset=reset)
    with pytest.raises(RuntimeError, match="batch_sizes"):
        layer(PackedSequence(x[0], torch.tensor([3, 1])), reset=reset)
    assert layer(x[:, :0], reset=reset[:, :0])[0].shape == (T, 0, H)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_rnn_is_made_converted_and_scripted_like_torch_nn():
    layers, x = [], torch.randn(B, T, I)
    for kind in RNN, nn.RNN:
        torch.manual_seed(0)
        layers.append(kind(I, H, 2, "relu", False, True))
    ours, theirs = layers
    assert repr(ours) == repr(theirs)
    assert vars(ours).keys() == vars(theirs).keys()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(pickle.loads(pickle.dumps(ours))(x), theirs(x))
    with pytest.warns(UserWarning, match=r"torch\.nn\.RNN replaces this layer"):
        assert_same(torch.jit.script(nn.Sequential(ours))(x), theirs(x))
    assert type(convert(theirs)) is RNN
    for options in {"nonlinearity": "gelu"}, {"proj_size": 2}:
        with pytest.raises(ValueError, match=next(iter(options))):
            RNN(I, H, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32", "fp16", "bf16"])
@pytest.mark.parametrize(
    ("kind", "sizes", "options", "batch", "resets"),
    [
        (LSTM, (640, 2048), {"proj_size": 640, "bidirectional": True}, 16, False),
        (LSTM, (257, 650, 2), {"proj_size": 130, "bidirectional": True}, 21, True),
        (LSTM, (256, 256), {}, 300, True),
        (GRU, (512, 512), {"bidirectional": True}, 64, True),
        (RNN, (512, 1024, 2), {}, 32, False),
    ],
    ids=["speech", "ragged", "lstm", "gru", "rnn"],
)
def test_real_sizes(kind, sizes, options, batch, resets, precision, monkeypatch, replanned):
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32)
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32" if precision == "tf32" else "ieee")
    monkeypatch.setitem(TOLERANCE, torch.float32, 3e-3 if precision == "tf32" else 2e-5)
    monkeypatch.setattr(costs, "cudnn_step", lambda *_: float("inf"))
    layer = kind(*sizes, **options, device="cuda", dtype=dtype)
    x, *state = inputs_of(layer, 67, batch)
    reset = torch.rand(67, batch, device="cuda") < 0.03 if resets else None
    if "too large" in (label := layer.backend(x, reset=reset)):
        pytest.skip(label)
    assert label.startswith("cuda (generated")
    # In float64 the layer is torch.nn's, or the loop, which other tests hold to torch.nn's.
    for lengths in None, [67, *torch.randint(1, 67, [batch - 1]).tolist()]:
        both = functools.partial(run, reset=reset, lengths=lengths)
        assert_matches(both, both, x, *state, module=layer)
