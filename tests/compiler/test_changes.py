"""What changes between calls, what a step does besides returning, and what is left to the plain loop."""

import copy
import functools
import gc
import random
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from fastrnn._compiler import capture
from fastrnn.nn import Recurrent

from .support import Cell, H, assert_same, check, loop, outcome, prepared, rnn, sequence

GAIN = 1.0


def configurable(m, x, h):
    h = m.activation(m.a(x) * m.scale * GAIN + m.b(h) * m.mask) + m.training
    return h, h


def unfreeze(cell, _):
    cell.b.bias.requires_grad_()


CHANGES = {
    "number": lambda cell, _: setattr(cell, "scale", 0.25),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 3.0),
    "function": lambda cell, _: setattr(cell, "activation", torch.sin),
    "submodule": lambda cell, _: setattr(cell, "b", nn.Sequential(nn.Linear(H, H), nn.ReLU()).double()),
    "parameter": lambda cell, _: setattr(cell.a, "weight", nn.Parameter(torch.randn(H, H).double())),
    "values": lambda cell, _: cell.a.weight.data.mul_(2),
    "layout": lambda cell, _: setattr(cell.b.weight, "data", torch.randn(H, H).double().t()),
    "tensor": lambda cell, _: setattr(cell, "mask", torch.rand(H).double()),
    "tie": lambda cell, _: setattr(cell.b, "weight", cell.a.weight),
    "bias": lambda cell, _: setattr(cell.a, "bias", None),
    "freezing": lambda cell, _: cell.a.requires_grad_(False),
    "unfreezing": unfreeze,
    "mode": lambda cell, _: cell.eval(),
    "parametrisation": lambda cell, _: parametrize.register_parametrization(cell.b, "weight", nn.Tanh()),
    "class": lambda _, patch: patch.setattr(Cell, "forward", rnn),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_next_call_follows_a_change(change, monkeypatch):
    cell = Cell(configurable, activation=torch.tanh, scale=0.5, mask=torch.ones(H).double()).double()
    cell.b.bias.requires_grad_(False)
    layer = check(cell, *sequence())
    CHANGES[change](cell, monkeypatch)
    check(cell, *sequence(), layer=layer)


def test_a_tie_that_is_undone_and_a_new_dtype_and_cell():
    cell = Cell(rnn).double()
    cell.b.weight = cell.a.weight
    layer = check(cell, *sequence())
    cell.b.weight = nn.Parameter(torch.randn(H, H).double())
    check(cell, *sequence(), layer=layer)
    check(cell.float(), *sequence(dtype=torch.float32), layer=layer, tolerance=1e-5)
    layer.cell = Cell(rnn).double()
    check(layer.cell, *sequence(), layer=layer)


def counts(m, x, h):
    m.count += 1
    return rnn(m, x * m.count, h)


def appends(m, x, h):
    m.seen.append(h.detach())
    return rnn(m, x, h)


def counts_in_a_buffer(m, x, h):
    m.calls.add_(1)
    return rnn(m, x + m.calls, h)


def clips_its_weight(m, x, h):
    m.b.weight.data.mul_(0.9)
    return rnn(m, x, h)


def normalises(m, x, h):
    return rnn(m, m.norm(x), h)


def normalises_by_hand(m, x, h):
    return rnn(m, F.batch_norm(x, m.norm.running_mean, m.norm.running_var, training=True), h)


def branches(m, x, h):
    if h.sum() > 0:
        h = -h
    return rnn(m, x, h)


def reads_a_number(m, x, h):
    return rnn(m, x * h.max().item(), h)


def selects(m, x, h):
    return rnn(m, x * h[h > 0].sum(), h)


def draws_in_python(m, x, h):
    return rnn(m, x * random.uniform(0, 1), h)


class Recording(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.total.add_(grad.abs().sum())
        return grad, None


def records_in_backward(m, x, h):
    return rnn(m, x, Recording.apply(h, m.calls))


def hooks_a_tensor(m, x, h):
    y, h = rnn(m, x, h)
    h.register_hook(lambda grad: m.seen.append(grad))
    return y, h


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counts, "changes an attribute"),
        (appends, "changes an attribute"),
        (counts_in_a_buffer, "in place"),
        (clips_its_weight, "in place"),
        (normalises, "in place"),
        (normalises_by_hand, "in place"),
        (branches, "control flow"),
        (reads_a_number, "values"),
        (selects, "values"),
        (draws_in_python, "Python's random"),
        (hooks_a_tensor, ""),
        (records_in_backward, "backward updates"),
    ],
)
def test_the_plain_loop_has_the_same_results_and_effects(function, reason):
    ours = Cell(function, count=0, seen=[], calls=torch.zeros(()), norm=nn.BatchNorm1d(H)).double()
    theirs, layer, (xs, h) = copy.deepcopy(ours), Recurrent(ours), sequence()
    label = layer.backend(xs, h)
    assert label.startswith("pytorch (") and reason in label
    assert function in (draws_in_python, hooks_a_tensor, records_in_backward) or "test_changes.py:" in label
    with pytest.raises(RuntimeError, match=f"backend='stepped' cannot be used: .*{reason}"):
        Recurrent(ours, backend="stepped")(xs, h)
    results = []
    for cell, run in (ours, layer), (theirs, functools.partial(loop, theirs)):
        random.seed(0)
        results.append([outcome(run, cell, xs, h) for _ in range(2)])
        results[-1] += [cell.count, cell.seen, cell.calls, dict(cell.state_dict())]
    assert_same(*results)


def test_a_state_that_is_updated_in_place():
    cell, (xs, h) = Cell(lambda m, x, h: (m.a(h.add_(x)), h)).double(), sequence()
    with torch.no_grad():
        ours, theirs = h.clone(), h.clone()
        assert_same((Recurrent(cell)(xs, ours), ours), (loop(cell, xs, theirs), theirs))


def updates_its_dict(m, x, state):
    state["h"] = rnn(m, x, state["h"])[1]
    return state["h"], state


def test_a_dict_that_is_updated():
    cell, (xs, h) = Cell(updates_its_dict).double(), sequence()
    ours, theirs = {"h": h}, {"h": h}
    assert_same((Recurrent(cell)(xs, ours), ours), (loop(cell, xs, theirs), theirs))
    for backend in "stepped", "pytorch":
        last = Recurrent(cell, backend=backend)(xs, {"h": h}, [2, 2, 2])[1]
        assert_same(last, loop(cell, xs[:2], {"h": h})[1])


def test_a_hook_that_only_clips_while_the_batch_changes():
    def clips(m, x, h):
        _, h = rnn(m, x, h)
        h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return h, h

    cell = Cell(clips).double()
    for B in 6, 4:
        check(cell, *sequence(B=B), backend="")


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x, h: (F.one_hot(x.long()[:, 0], 3), h), "range|smaller|one_hot"),
        (lambda m, x, h: (torch.linalg.inv(torch.diag_embed(x - 3)), h), "singular"),
    ],
)
def test_an_operations_own_check_still_raises(function, message):
    layer, xs = Recurrent(Cell(function), backend="stepped"), torch.ones(5, 3, H)
    layer(xs, xs[0])
    xs[2] = 3
    with pytest.raises(RuntimeError, match=message):
        layer(xs, xs[0])


def test_a_refusal_does_not_outlast_its_cause():
    cell = Cell(rnn).double()
    parametrize.register_parametrization(cell.b, "weight", nn.Tanh())
    with parametrize.cached():
        Recurrent(cell)(*sequence())
    check(cell, *sequence())


def test_explain_shows_the_line():
    assert "if h.sum() > 0:" in Recurrent(Cell(branches).double()).explain(*sequence())


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "global"])
def test_a_hook_that_comes_later_runs_at_every_step(kind):
    cell, calls = Cell(rnn).double(), []
    layer = check(cell, *sequence())
    add = nn.modules.module.register_module_forward_hook if kind == "global" else getattr(cell.b, f"register_{kind}")
    with add(lambda module, *_: calls.append(module)):
        outcome(layer, cell, *sequence())
        assert "hook" in layer.backend(*sequence())
    assert calls.count(cell.b) == 5
    check(cell, *sequence(), layer=layer)


def test_a_hook_on_a_module_outside_the_cell():
    outside = nn.Tanh()
    cell = Cell(lambda m, x, h: rnn(m, outside(x), h)).double()
    layer = check(cell, *sequence())
    outside.register_forward_hook(lambda module, inputs, y: 2 * y)
    check(cell, *sequence(), layer=layer, backend="")


def test_a_cell_that_can_be_captured_in_eval_mode_only():
    cell = Cell(normalises, norm=nn.BatchNorm1d(H)).double()
    layer = check(cell, *sequence(), backend="pytorch")
    check(cell.eval(), *sequence(), layer=layer)


def test_an_attribute_that_never_stops_changing(monkeypatch):
    monkeypatch.setitem(capture.DYNAMO_OPTIONS, "recompile_limit", 2)
    cell, other = (Cell(configurable, activation=torch.tanh, scale=1.0, mask=1).double() for _ in range(2))
    layer = Recurrent(cell)
    for cell.scale, backend in (0.1, "stepped"), (0.2, "stepped"), (0.3, "pytorch (the cell or its"), (0.4, "pytorch"):
        check(cell, *sequence(), layer=layer, backend=backend)
    check(other, *sequence())


@pytest.mark.parametrize(
    ("function", "state", "backend"),
    [
        (lambda m, x, h: rnn(m, x, h.double()), lambda: torch.randn(3, H), "stepped"),
        (rnn, lambda: torch.randn(1, H).double(), "stepped"),
        (lambda m, x, s: (x, [m.a(x) + (0 if s[0] is None else s[0])]), lambda: (None,), "stepped"),
        (
            lambda m, x, s: (s["a"], {"b": s["a"] * x, "a": s["b"]}),
            lambda: {"a": sequence()[1], "b": sequence()[1]},
            "stepped",
        ),
        (lambda m, x, h: (m.a(h.mean(0)), torch.cat([h, x])), lambda: sequence()[1], "pytorch (the state's shapes"),
        (lambda m, x, s: (m.a(sum(s)), [*s, x]), lambda: [sequence()[1]], "pytorch (the state's shapes"),
        (lambda m, x, s: (s[0], (m.a(x) * s[1], s[1] + 1)), lambda: (sequence()[1], 0), "pytorch (the state holds"),
    ],
    ids=["dtype", "broadcast", "none", "key order", "growing", "growing list", "python number"],
)
def test_a_state_that_changes_its_kind(function, state, backend):
    cell = Cell(function).double()
    layer = check(cell, sequence()[0], state(), backend=backend)
    check(cell, sequence(T=1)[0], state(), backend="", layer=layer)


def test_many_shapes_take_few_traces(place, monkeypatch):
    made = []
    monkeypatch.setattr(capture, "Programs", lambda step, make=capture.Programs: made.append(step) or make(step))
    cell = Cell(rnn).double().to(place)
    layer = Recurrent(cell, batch_first=True)
    for T in range(1, 51):
        xs, h = prepared((torch.randn(B := T % 20 + 1, T, H), torch.randn(B, H)), device=place)
        h.requires_grad_(T % 2 == 0)
        expected = outcome(lambda xs, h: loop(cell, xs.transpose(0, 1), h)[1], cell, xs, h)
        assert_same(outcome(lambda xs, h: layer(xs, h)[1], cell, xs, h), expected)
    assert len(made) == 3  # The first batch size, any other, and 1


def test_a_cell_is_not_kept_alive():
    cell = Cell(rnn).double()
    check(cell, *sequence())
    references = weakref.ref(cell), weakref.ref(cell.a.weight)
    del cell
    gc.collect()
    assert [reference() for reference in references] == [None, None]
