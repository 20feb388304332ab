"""Cells of every kind, compiled, against the plain loop in float64."""

import copy
import functools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only

from examples import cells
from fastrnn.nn import Recurrent

from .. import emulator
from .support import Cell, H, assert_same, check, loop, outcome, prepared, weight
from .zoo import ZOO

SAMPLES = {kind.__name__: kind for kind in cells.Cell.__subclasses__()}


def build(name):
    if name in ZOO:
        make, example = ZOO[name]
        return make(), example
    cell = SAMPLES[name](8)
    return cell, cell.example


def run(name, device, shapes):
    cell, example = build(name)
    layer = Recurrent(cell.double().to(device))
    for T, B in shapes:
        inputs = prepared(example(T, B), device=device)
        if device == "cuda" and name == "weight_norm_and_rms_norm":  # PyTorch's kernel takes a root in float32.
            twin = copy.deepcopy(cell).cpu()
            expected = outcome(
                functools.partial(loop, twin), twin, *[x.detach().cpu().requires_grad_() for x in inputs]
            )
            assert_same(outcome(layer, cell, *inputs), tree_map_only(torch.Tensor, torch.Tensor.cuda, expected))
        else:
            check(cell, *inputs, ("stepped", "cuda (no step waits"), layer, calls=2)


@pytest.mark.parametrize("name", [*SAMPLES, *ZOO])
def test_a_cell_equals_the_loop(name, place):
    """Several blocks of two lengths, and on a CPU a batch that then changes."""
    run(name, place, [(35, 3), (3, 4), (18, 5)] if place == "cpu" else [(35, 3)])


@pytest.mark.skipif(emulator.COMPILER is None, reason="Inductor needs g++ on a CPU")
def test_a_cell_equals_the_loop_through_inductor(fused_on_cpu):
    run("NormGru", "cpu", [(35, 3), (1, 3), (4, 5), (40, 7)])


UNARY = [
    torch.tanh,
    torch.sigmoid,
    torch.sin,
    F.relu,
    F.softplus,
    lambda v: v.softmax(1),
    lambda v: v - v.mean(0),
    lambda v: F.layer_norm(v, (H,)),
    lambda v: v.flip(1),
    lambda v: v.detach(),
    lambda v: v.t().contiguous().t(),
    lambda v: v[:, :1].expand(-1, H),
    lambda v: torch.cat(v.chunk(3, 1)[::-1], 1),
    torch.zeros_like,
]
BINARY = [
    torch.add,
    torch.mul,
    torch.sub,
    torch.maximum,
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a + b.sum(),
]


def interpret(m, x, state):
    values = [*x, *state, m.start.expand(x[0].shape)]
    for kind, choice, i, j in m.program:
        a, b = values[i % len(values)], values[j % len(values)]
        if kind == "unary":
            values.append(UNARY[choice % len(UNARY)](a))
        elif kind == "binary":
            values.append(BINARY[choice % len(BINARY)](a, b))
        elif kind == "linear":
            values.append((m.a, m.b)[choice % 2](a) + m.a(b))
        else:
            values.extend(m.wide(torch.cat([a, b], 1)).split(H, 1))
    y, other, first, second = (values[i % len(values)] for i in m.results)
    return (y, other), (values[-1].tanh(), first.tanh(), second if m.results[0] % 2 else second.sin())


places = st.integers(-4, 20)


@given(
    st.lists(
        st.tuples(st.sampled_from(["unary", "binary", "linear", "cat"]), st.integers(0, 99), places, places),
        min_size=2,
        max_size=8,
    ),
    st.tuples(places, places, places, places),
    st.lists(st.booleans(), min_size=5, max_size=5),
    st.sets(st.integers(0, 4), min_size=1),
)
@settings(max_examples=12, phases=[Phase.generate])  # Each example is traced, so shrinking would take minutes.
@pytest.mark.parametrize("place", ["cpu", "planned_for_gpu"], indirect=True)
def test_a_random_cell_equals_the_loop(place, program, results, frozen, used):
    torch.manual_seed(0)
    cell = Cell(interpret, program=program, results=results, wide=nn.Linear(2 * H, 2 * H), start=weight(H)).double()
    xs, state = prepared(([torch.randn(19, 3, H) for _ in range(2)], tuple(torch.randn(3, H) for _ in range(3))))
    for tensor, is_frozen in zip((xs[0], *state[:2], cell.a.weight, cell.wide.bias), frozen, strict=True):
        tensor.requires_grad_(not is_frozen)
    check(cell, xs, state, used=lambda results: [y for i, y in enumerate([*results[0], *results[1]]) if i in used])
