"""The generated kernels, on a GPU or else in the emulator, against the plain loop in float64."""

import copy
import functools
import itertools
import random
import re

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from examples import cells
from fastrnn._compiler import hoisted
from fastrnn._unsupported import Unsupported
from fastrnn.nn import Recurrent
from fastrnn.ops._rnn.generated import launch, plan

from .cores import CORES, ONE, H
from .support import Cell, assert_same, loop, outcome, prepared, weight

SAMPLES = [kind.__name__ for kind in cells.Cell.__subclasses__() if kind is not cells.AttentionDecoder]
TOLERANCES = {"fp32": 2e-5, "tf32": 4e-3, "fp16": 1e-2, "bf16": 8e-2}
DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@pytest.fixture
def device(cuda_kernel_device, monkeypatch):
    """Whatever a kernel leaves unwritten is NaN."""
    monkeypatch.setattr(launch.Kernel, "__call__", _poisoning(launch.Kernel.__call__))
    return cuda_kernel_device


def _poisoning(call):
    def poisoned(kernel, steps, sequences, order, matrices, arrays):
        count = len(kernel.layout.schedule.inputs)
        for x in arrays[count:]:
            if x.is_floating_point() and all(x.data_ptr() != given.data_ptr() for given in arrays[:count]):
                x.fill_(torch.nan)
        call(kernel, steps, sequences, order, matrices, arrays)

    return poisoned


def build(name, width=H):
    if name in CORES:
        make, example = CORES[name]
        return make(), example
    cell = getattr(cells, name)(width)
    return cell, cell.example


def in_float64(tree):
    return tree_map_only(torch.Tensor, lambda x: x.detach().double() if x.is_floating_point() else x, tree)


def check(cell, example, device, precision="fp32", calls=1, layer=None, lengths=None, slack=1, **options):
    """Returns the layer. Its second call is recorded, and its third replayed."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    dtype = DTYPES.get(precision, torch.float32)
    layer = layer or Recurrent(cell.to(device, dtype), backend="persistent", **options)
    plain = Recurrent(copy.deepcopy(cell).double(), backend="pytorch", **options)
    for _ in range(calls):
        given = prepared(example(), dtype, device)
        found = outcome(functools.partial(layer, lengths=lengths), cell, *given)
        exact = prepared(in_float64(given), device=device)
        expected = outcome(functools.partial(plain, lengths=lengths), plain.cell, *exact)
        assert_same(in_float64(found), in_float64(expected), slack * TOLERANCES[precision])
    assert re.fullmatch(r"cuda \((?!.*stepped).*\)", layer.backend(*given, lengths))
    return layer


pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastrnn")


@pytest.mark.parametrize("name", [*SAMPLES, *CORES])
def test_a_cell_equals_the_loop(name, device):
    cell, example = build(name)
    check(cell, lambda: example(5, 3), device, calls=3)


def test_a_state_may_have_as_many_heads_as_sequences(device):
    cell, example = build("heads_on_the_first_axis")
    check(cell, lambda: example(3, 2), device)


def test_a_norm_that_is_written_out_waits_no_more_often(device):
    cell, example = build("a_norm_by_hand_for_each_gate")
    text = Recurrent(cell.to(device)).explain(*prepared(example(2, 3), torch.float32, device))
    assert re.findall(r"rounds of messages (\d+)", text) == ["2", "2"]


def spread(monkeypatch, seed, is_clustered):
    """A tiling at random, with several blocks and often several waves."""
    draw = random.Random(seed)

    def best(found, schedule, precision, batch):
        layouts = plan.layouts(found, schedule, precision, draw.choice([1, batch, 4 * batch]))
        wanted = is_clustered and found.architecture >= 90
        return draw.choice([x for x in layouts if x.team > 1 and x.tiling.is_clustered == wanted])

    monkeypatch.setattr(plan, "best", best)


@pytest.mark.parametrize("is_clustered", [False, True])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("Lstm", "fp16"),
        ("LayerNormLstm", "fp32"),
        ("heads_a_norm_and_a_reset", "fp32"),
        ("ResetFirstGru", "bf16"),
        ("projection", "tf32"),
        ("heads_and_a_norm_across_them", "tf32"),
    ],
)
def test_any_tiling_gives_the_same(name, precision, is_clustered, device, monkeypatch):
    spread(monkeypatch, name + str(is_clustered), is_clustered)
    cell, example = build(name, 84)
    check(cell, lambda: example(4, 19), device, precision)


@pytest.mark.parametrize(("name", "reverse"), [("NormGru", True), ("Spiking", False)])
def test_each_sequence_stops_at_its_length(name, reverse, device):
    cell, example = build(name)
    lengths = [11, 1, 6]

    def padded():
        xs, state = example(11, 3)
        return xs.masked_fill((torch.arange(11)[:, None] >= torch.tensor(lengths))[..., None], torch.nan), state

    check(cell, padded, device, lengths=lengths, reverse=reverse)


def test_sizes_may_change_from_call_to_call(device):
    cell, example = build("NormGru")
    layer = None
    for T, B in (4, 3), (1, 3), (2, 4), (3, 3), (3, 3), (3, 4), (3, 3):
        layer = check(cell, functools.partial(example, T, B), device, layer=layer)


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_a_state_may_grow_past_what_float16_holds(precision, device):
    """Each sequence has its own scale, so a small one keeps its digits beside it."""

    def growing(m, x, h):
        h = F.relu(2 * h + h @ m.u + x)
        return h, h

    cell = Cell(growing, u=nn.Parameter(torch.rand(H, H) / H)).to(device)
    xs, h = torch.zeros(16, 2, H, device=device), torch.rand(2, H, device=device)
    h[1] *= 1e-12
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    with torch.no_grad():
        found, _ = Recurrent(cell, backend="persistent")(xs, h)
        expected, _ = loop(cell.double(), xs.double(), h.double())
    assert expected[-1, 0].min() > 1e5
    torch.testing.assert_close(found.double(), expected, rtol=TOLERANCES[precision], atol=0)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_a_nan_stays_in_its_sequence(is_clustered, device, monkeypatch):
    spread(monkeypatch, 0, is_clustered)
    cell, example = build("NormGru")
    xs, h = prepared(example(4, 3), torch.float32, device)
    with torch.no_grad():
        xs[1, 1, 0], xs[2, 2, 0] = torch.nan, torch.inf
        found, expected = Recurrent(cell.to(device), backend="persistent")(xs, h), loop(cell, xs, h)
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_dropout_is_drawn_afresh_and_kept_for_backward(device):
    def dropping(m, x, h):
        h = h + F.dropout(x + 0 * m.b(h), 0.5)
        return h, h

    layer = Recurrent(Cell(dropping, b=nn.Linear(H, H)).to(device), backend="persistent")
    masks = []
    for _ in range(4):
        xs = torch.ones(6, 3, H, device=device, requires_grad=True)
        ys, h = layer(xs, torch.zeros(3, H, device=device))
        masks += ys.diff(dim=0, prepend=torch.zeros_like(ys[:1])).unbind()
        assert torch.equal(torch.autograd.grad(h.sum(), xs)[0], torch.stack(masks[-6:]))
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(masks, 2))


def test_backward_may_run_twice_and_after_another_forward(device):
    cell, example = build("Lstm")
    layer = Recurrent(cell.to(device), backend="persistent")
    for _ in range(3):
        xs, state = prepared(example(5, 3), torch.float32, device)
        ys, _ = layer(xs, state)
        layer(xs * 2, state)
        expected = torch.autograd.grad(loop(cell, xs, state)[0].square().sum(), xs)
        for keeps in True, False:
            assert_same(torch.autograd.grad(ys.square().sum(), xs, retain_graph=keeps), expected, 2e-5)
    (zeros,) = torch.autograd.grad(layer(xs, state)[0].sgn().sum(), xs)
    assert not zeros.any()


@pytest.mark.parametrize("name", ["NormGru", "weight_on_the_left"])
def test_products_over_all_steps_on_turned_copies(name, device, monkeypatch):
    monkeypatch.setattr(hoisted, "LEAST_ROWS", 0)
    monkeypatch.setattr(hoisted, "LEAST_WORK", 0)
    cell, example = build(name)
    check(cell, lambda: example(4, 3), device, "tf32", calls=3)


def test_a_caller_may_compile_it(device):
    cell, example = build("LiGru")
    layer = Recurrent(cell.to(device), backend="persistent")
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for T in 4, 6:
        xs, h = prepared(example(T, 3), torch.float32, device)
        assert_same(outcome(compiled, cell, xs, h), outcome(functools.partial(loop, cell), cell, xs, h), 2e-5)


def test_autocast(device):
    cell, example = build("LayerNormLstm")
    layer = Recurrent(cell.to(device))
    xs, state = prepared(example(4, 3), torch.float32, device)
    with torch.autocast(device, torch.float16):
        assert layer.backend(xs, state).startswith("cuda")
        found, expected = (outcome(run, cell, xs, state) for run in (layer, functools.partial(loop, cell)))
    assert_same(found, expected, 3e-2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda h: h.cumsum(1), "no rule for cumsum, at test_persistent.py"),
        (lambda h: h - h.mean(0), "mixes the sequences"),
        (lambda h: h.flip(0), "mixes the sequences"),
        (lambda h: h + F.pad(h[:, 1:], (0, 1)), "elements of|no regular way"),
        (lambda h: h @ (h.t() @ h), "both factors"),
        (lambda h: h.double().sin().float(), "float64"),
    ],
)
def test_what_the_kernels_cannot_take_is_stepped_with_the_reason(change, reason, device):
    def step(m, x, h):
        h = torch.tanh(x + m.b(change(h)))
        return h, h

    cell = Cell(step, b=nn.Linear(H, H)).to(device)
    xs, h = prepared(ONE(3, 3), torch.float32, device)
    layer = Recurrent(cell)
    assert re.match(rf"stepped \(.*({reason})", layer.explain(xs, h))
    assert_same(layer(xs, h), loop(cell, xs, h), 1e-4)
    with pytest.raises(Unsupported, match=reason):
        Recurrent(cell, backend="persistent")(xs, h)


def test_a_backward_that_sums_over_the_batch_is_stepped_alone(device):
    def timed(m, x, state):
        h, time = state
        h = torch.tanh(m.b(h) + x * time.cos())
        return h, (h, time + 0.5)

    cell = Cell(timed, b=nn.Linear(H, H)).to(device)
    layer, (xs, h) = Recurrent(cell), prepared(ONE(3, 3), torch.float32, device)
    for wanted in False, True:
        state = h, torch.zeros((), device=device, requires_grad=wanted)
        assert_same(outcome(layer, cell, xs, state), outcome(functools.partial(loop, cell), cell, xs, state), 2e-5)
        label = layer.backend(xs, state)
        assert label.startswith("cuda") and ("backward is stepped: the step mixes" in label) == wanted


def test_weights_that_do_not_fit_are_stepped(device):
    width = 4096 if device == "cuda" else 1024
    layer = Recurrent(nn.LSTMCell(8, width, device=device))
    assert layer.backend(torch.zeros(2, 2, 8, device=device)) == "stepped (the core is too large for the chip)"


def test_a_kernel_that_cannot_be_built_is_no_error(device, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of registers")

    monkeypatch.setattr(launch.Kernel, "__init__", fail)
    cell, example = build("LiGru")
    layer, given = Recurrent(cell.to(device)), prepared(example(3, 3), torch.float32, device)
    with pytest.warns(UserWarning, match="could not be built: out of registers"):
        found = outcome(layer, cell, *given)
    assert_same(found, outcome(functools.partial(loop, cell), cell, *given), 2e-5)
    assert "forward is stepped: the kernel could not be built" in layer.backend(*given)


def test_the_source_has_the_cells_names_as_plain_text(device):
    def step(m, x, h):
        float_, größe = (m.b(h) + x.repeat(1, 2)).chunk(2, 1)
        me = torch.sigmoid(float_)
        shared = me * größe.tanh()
        return shared, shared

    cell = Cell(step, b=nn.Linear(H, 2 * H))
    layer = check(cell, lambda: ONE(3, 3), device)
    source = layer.explain(*prepared(ONE(3, 3), torch.float32, device)).partition("as CUDA C++")[2]
    assert "me_, sigmoid(float_[u])" in source and "shared_, me_[u] * tanh_[u]" in source


UNARY = [
    torch.tanh,
    torch.sigmoid,
    F.softplus,
    lambda v: v.softmax(1),
    lambda v: F.layer_norm(v, (H,), eps=0.1),
    lambda v: v * v.view(-1, 2, H // 2).mean(2).repeat_interleave(H // 2, 1),
    lambda v: v.detach(),
    lambda v: torch.cat(v.chunk(2, 1)[::-1], 1),
    torch.zeros_like,
]
BINARY = [torch.add, torch.mul, lambda a, b: torch.lerp(a, b, 0.3), lambda a, b: a + b.mean(1, keepdim=True)]


def interpret(m, x, state):
    values = [x, *state]
    for kind, choice, i, j in m.program:
        a, b = values[i % len(values)], values[j % len(values)]
        if kind == "unary":
            values.append(UNARY[choice % len(UNARY)](a))
        elif kind == "binary":
            values.append(BINARY[choice % len(BINARY)](a, b))
        elif kind == "heads":
            values.append(torch.einsum("bhk,hkj->bhj", a.view(-1, 2, H // 2), m.r).flatten(1) + b)
        else:
            values.extend(m.wide(torch.cat([a, b], 1)).split(H, 1))
    y, second = (values[i % len(values)] for i in m.results)
    return y, (values[-1].tanh(), second.sin())


places = st.integers(-3, 8)
steps = st.tuples(st.sampled_from(["unary", "binary", "heads", "cat"]), st.integers(0, 99), places, places)


@given(st.lists(steps, min_size=3, max_size=7), st.tuples(places, places), st.booleans())
@settings(max_examples=10, phases=[Phase.generate])  # Each example is compiled, so shrinking would take minutes.
def test_a_random_cell_equals_the_loop(device, program, results, reverse):
    torch.manual_seed(0)
    members = {"wide": nn.Linear(2 * H, 2 * H), "r": weight(2, H // 2, H // 2)}
    cell = Cell(interpret, program=program, results=results, **members)
    example = torch.randn(4, 3, H), (torch.randn(3, H), torch.randn(3, H))
    check(cell, lambda: example, device, reverse=reverse)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "B", "width", "precision"),
    [
        *[(name, 64, 512, "tf32") for name in SAMPLES],
        ("LayerNormLstm", 700, 200, "bf16"),
        ("NormGru", 5, 1500, "fp16"),
        ("Lstm", 33, 650, "fp32"),
    ],
)
def test_results_repeat_bit_for_bit_on_a_busy_gpu(name, B, width, precision, device):
    cell, example = build(name, width)
    dtype = DTYPES.get(precision, torch.float32)
    torch.backends.cuda.matmul.fp32_precision = "tf32" if precision == "tf32" else "ieee"
    layer, given = Recurrent(cell.to(device, dtype), backend="persistent"), prepared(example(20, B), dtype, device)
    first, other, load = tree_leaves(outcome(layer, cell, *given)), torch.cuda.Stream(), torch.randn(2048, 2048).cuda()
    differences = torch.zeros((), dtype=torch.long, device=device)
    for repeat in range(200):
        with torch.cuda.stream(other):
            for _ in range(repeat % 3):
                load @ load
        for a, b in zip(first, tree_leaves(outcome(layer, cell, *given)), strict=True):
            differences += (a != b).sum()
    assert differences == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Lstm", "LayerNormLstm"])
def test_it_runs_in_a_callers_cuda_graph(name, device):
    cell, example = build(name, 512)
    layer, stream = Recurrent(cell.to(device), backend="persistent"), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        xs, state = prepared(example(6, 64), torch.float32, device)
        outcome(layer, cell, xs, state)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            found = outcome(layer, cell, xs, state)
        for _ in range(2):
            xs.detach().normal_()
            graph.replay()
            assert_same(found, outcome(functools.partial(loop, cell), cell, xs, state), 1e-4)
