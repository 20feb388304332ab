"""Autograd's features, and random draws."""

import functools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from examples import cells
from fastrnn._compiler import function
from fastrnn.nn import Recurrent

from .support import Cell, H, assert_same, check, loop, outcome, prepared, rnn, sequence
from .zoo import ZOO


def singular_output(m, x, h):
    _, h = rnn(m, x, h)
    return (h, (m.head(h) * 0).sqrt()), h


@pytest.mark.parametrize("used", [lambda r: r[0][0], lambda r: r[1]], ids=["y", "state"])
def test_an_unused_output_gives_neither_nan_nor_zeros(used):
    cell = Cell(singular_output, head=nn.Linear(H, H)).double()
    layer = check(cell, *sequence(), used=used)
    assert outcome(layer, cell, *sequence(), used=used)[1][-2:] == (None, None)


def test_only_what_depends_on_a_gradient_requires_one():
    cell = Cell(lambda m, x, s: ((m.a(x), x + s[1]), (m.b(s[0]), s[1] + 1))).double()
    (y, z), (h, count) = Recurrent(cell)(torch.randn(4, 3, H).double(), (torch.randn(3, H).double(),) * 2)
    assert [t.requires_grad for t in (y, z, h, count)] == [True, False, True, False]
    assert not Recurrent(cell.requires_grad_(False))(y.detach(), (count, count))[0][0].requires_grad


def test_gradients_accumulate_and_results_may_be_overwritten(place):
    def train(run, cell):
        xs, h = sequence(T=20, device=place)
        (first, h), (second, _) = run(xs, (h, h)), run(2 * xs, (h, -h))
        loss = (first.relu_() * second).sum() + h[1].sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return xs.grad, [p.grad for p in cell.parameters()]

    results = []
    for wrap in Recurrent, lambda cell: functools.partial(loop, cell):
        torch.manual_seed(0)
        cell = cells.Lstm(H).double().to(place)
        results.append(train(wrap(cell), cell))
    assert_same(*results)


def test_a_weight_that_changes_before_backward_raises():
    cell = Cell(rnn).double()
    ys, _ = Recurrent(cell)(*sequence())
    with torch.no_grad():
        cell.b.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        ys.sum().backward()


NOISY = {
    "dropout": lambda m, x, h: rnn(m, F.dropout(x, 0.3), F.dropout(h, 0.4)),
    "weight dropout": lambda m, x, h: rnn(m, x, h @ F.dropout(m.b.weight, 0.5)),
    "noise": lambda m, x, h: rnn(m, x * torch.randn_like(h), h * torch.empty_like(h).uniform_()),
    "bernoulli": lambda m, x, h: rnn(m, x, h * torch.bernoulli(h.sigmoid().detach())),
    "sample": lambda m, x, h: rnn(m, x, h + m.a.weight[torch.multinomial(h.softmax(1), 1)[:, 0]]),
}


def seeded(run):
    def call(*args):
        torch.manual_seed(1)
        return run(*args)

    return call


@pytest.mark.parametrize("name", NOISY)
def test_backward_uses_the_draws_of_forward(name, place):
    cell, (xs, h) = Cell(NOISY[name]).double().to(place), sequence(T=34, device=place)
    layer = Recurrent(cell, backend="stepped")
    first = outcome(seeded(layer), cell, xs, h)
    for _ in range(2):
        assert_same(outcome(seeded(layer), cell, xs, h), first, tolerance=0)
    assert not torch.equal(layer(xs, h)[0], first[0][0])
    assert torch.autograd.gradcheck(lambda xs, h: seeded(layer)(xs, h)[0], (xs, h), fast_mode=True)
    # The loop that create_graph runs gets the same draws.
    gradients = [
        torch.autograd.grad(seeded(layer)(xs, h)[0].sum(), (xs, h), create_graph=flag) for flag in (False, True)
    ]
    assert_same(*gradients)


def test_each_step_has_fresh_draws(place):
    layer = Recurrent(Cell(lambda m, x, h: (F.dropout(x, 0.25), h)), backend="stepped")
    xs = torch.ones(130, 8, 32, device=place)
    ys = torch.cat([layer(xs, xs[0])[0] for _ in range(3)])
    assert len(ys.flatten(1).unique(dim=0)) == 390
    assert ys.unique().tolist() == pytest.approx([0, 4 / 3]) and (ys == 0).float().mean().item() == pytest.approx(
        0.25, abs=0.01
    )


def test_asking_for_the_back_end_draws_nothing():
    layer, (xs, h) = Recurrent(Cell(NOISY["dropout"]).double()), sequence()
    before = torch.get_rng_state()
    assert layer.backend(xs, h[:1]) == "stepped (cpu)"
    assert torch.equal(torch.get_rng_state(), before)


def penalty(run, xs, state):
    (gradient,) = torch.autograd.grad(run(xs, state)[0].square().sum(), xs, create_graph=True)
    return gradient


def jacobian(run, xs, state):
    return torch.autograd.functional.jacobian(lambda xs: run(xs, state)[0], xs, vectorize=True)


def forward_mode(run, xs, state):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(xs, xs.detach()), state)[0]).tangent


def on_cpu(run, xs, state):
    with torch.autograd.graph.save_on_cpu():
        return run(xs, state)


USES = {
    "create_graph": penalty,
    "jacobian": jacobian,
    "forward mode": forward_mode,
    "func.grad": lambda run, xs, state: torch.func.grad(lambda xs: run(xs, state)[0].sum())(xs),
    "vmap": lambda run, xs, state: torch.vmap(lambda xs: run(xs, state))(torch.stack([xs, -xs])),
    "checkpoint": lambda run, xs, state: checkpoint(run, xs, state, use_reentrant=False),
    "save_on_cpu": on_cpu,
    "no_grad": lambda run, xs, state: torch.no_grad()(run)(xs, state),
    "inference_mode": lambda run, xs, state: torch.inference_mode()(run)(xs, state),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_of_autograd(use, place):
    cell, (xs, h) = Cell(rnn).double().to(place), sequence(device=place)
    ours, theirs = (functools.partial(USES[use], run) for run in (Recurrent(cell), functools.partial(loop, cell)))
    for _ in range(2):
        assert_same(outcome(ours, cell, xs, h), outcome(theirs, cell, xs, h))
    check(cell, xs, h)


@pytest.mark.parametrize("kind", [cells.Spiking, cells.AttentionDecoder])
def test_second_derivatives(kind):
    cell = kind(H).double()
    xs, state = prepared(cell.example(4, 3))
    ours, theirs = (functools.partial(penalty, run) for run in (Recurrent(cell), functools.partial(loop, cell)))
    assert_same(outcome(ours, cell, 3 * xs, state), outcome(theirs, cell, 3 * xs, state))


def test_second_derivatives_through_weights_that_were_swapped_in():
    cell, (xs, h) = Cell(rnn).double(), sequence()

    def adapted(layer, xs, h):
        weights = {name: 2 * p for name, p in layer.named_parameters()}
        ys, _ = torch.func.functional_call(layer, weights, (xs, h + weights["cell.a.bias"]))
        return torch.autograd.grad(ys.square().sum(), list(weights.values()), create_graph=True)

    ours, theirs = (functools.partial(adapted, Recurrent(cell, backend=name)) for name in ("stepped", "pytorch"))
    assert_same(outcome(ours, cell, xs, h), outcome(theirs, cell, xs, h))


def test_products_are_hoisted_and_merged():
    """Each further step costs one product forward and one backward, however the cell spells them."""
    for cell in ZOO["linear_for_each_gate"][0](), cells.NormGru(H):
        layer, counts = Recurrent(cell.double()), []
        for T in 200, 400:
            outcome(layer, cell, *sequence(T=T))
            with torch.profiler.profile() as profile:
                outcome(layer, cell, *sequence(T=T))
            counts.append(sum(event.name in ("aten::mm", "aten::addmm", "aten::bmm") for event in profile.events()))
        assert counts[1] - counts[0] == 400


class Normalised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad / grad.norm() + 0.1


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("used", [lambda r: r[0], lambda r: r[1][0], lambda r: r[1][2]], ids=["y", "h", "delayed"])
def test_a_last_state_without_a_gradient_is_not_given_zeros(used, reverse, place):
    def delays(m, x, state):
        _, h = rnn(m, x, state[0] * state[2])
        return h, (h, Normalised.apply(m.a(x)), Normalised.apply(state[1]))

    def looped(xs, state):
        ys, state = loop(cell, xs.flip(0) if reverse else xs, state)
        return ys.flip(0) if reverse else ys, state

    cell = Cell(delays).double().to(place)
    for T in 1, 2, 20:
        xs, state = sequence(T=T, device=place)[0], tuple(sequence(device=place)[1] for _ in range(3))
        ours = outcome(Recurrent(cell, reverse=reverse, backend="stepped"), cell, xs, state, used)
        assert_same(ours, outcome(looped, cell, xs, state, used))


@pytest.mark.parametrize("lengths", [None, [5, 1, 2]])
@pytest.mark.parametrize("kind", cells.Cell.__subclasses__())
def test_ordinary_cells_need_one_backward_scan(kind, lengths, monkeypatch):
    launches, cell = [], kind(8).double()
    monkeypatch.setattr(function, "launch", lambda *args, run=function.launch: launches.append(1) or run(*args))
    outcome(functools.partial(Recurrent(cell), lengths=lengths), cell, *prepared(cell.example(5, 3)), lambda r: r[0])
    assert len(launches) == 2


@pytest.mark.parametrize(("T", "expected"), [(1, [False, True, False]), (2, [False, True, True]), (3, [True] * 3)])
def test_a_state_requires_a_gradient_once_one_has_reached_it(T, expected):
    cell, xs = Cell(lambda m, x, s: (s[1].sin(), (m.a(x), s[0].sin()))), torch.randn(T, 3, H)
    ys, state = Recurrent(cell, backend="stepped")(xs, (xs[0], xs[0]))
    assert [x.requires_grad for x in (ys, *state)] == expected
