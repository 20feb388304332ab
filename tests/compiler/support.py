import functools
import warnings

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from fastrnn.nn import Recurrent

H = 6


class Cell(nn.Module):
    """`function(self, x, state)` with two Linears, `a` and `b`, and whatever else is given."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.a, self.b = function, nn.Linear(H, H), nn.Linear(H, H)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x, state):
        return self.function(self, x, state)


def rnn(m, x, h):
    h = torch.tanh(m.a(x) + m.b(h))
    return h, h


def weight(*shape):
    return nn.Parameter(torch.randn(shape) / 3)


def sequence(T=5, B=3, dtype=torch.float64, device="cpu"):
    return prepared((torch.randn(T, B, H), torch.randn(B, H)), dtype, device)


def prepared(tree, dtype=torch.float64, device="cpu"):
    def prepare(x):
        return x.to(device, dtype).requires_grad_() if x.is_floating_point() else x.to(device)

    return tree_map_only(torch.Tensor, prepare, tree)


def loop(cell, xs, state):
    leaves, layout = tree_flatten(xs)
    ys = []
    for x in zip(*leaves, strict=True):
        y, state = cell(tree_unflatten(x, layout), state)
        ys.append(y)
    return tree_map(lambda *steps: None if steps[0] is None else torch.stack(steps), *ys), state


def outcome(run, cell, xs, state, used=lambda results: results):
    """The results, and the gradient, or None, of each input and parameter."""
    results = run(xs, state)
    outputs = [y for y in tree_leaves(used(results)) if torch.is_tensor(y) and y.requires_grad]
    leaves = [x for x in (*tree_leaves((xs, state)), *cell.parameters()) if torch.is_tensor(x) and x.requires_grad]
    grads = [
        torch.arange(y.numel(), device=y.device).view(y.shape).add(i).double().sin().to(y.dtype)
        for i, y in enumerate(outputs)
    ]
    return results, torch.autograd.grad(outputs, leaves, grads, allow_unused=True) if outputs else ()


def assert_same(ours, theirs, tolerance=1e-9):
    (ours, layout), (theirs, their_layout) = tree_flatten(ours), tree_flatten(theirs)
    assert layout == their_layout
    for a, b in zip(ours, theirs, strict=True):
        if not torch.is_tensor(b):
            assert a == b
            continue
        scale = max(1.0, b.detach().abs().max().item()) if b.is_floating_point() and b.numel() else 1.0
        torch.testing.assert_close(a, b, rtol=0, atol=tolerance * scale)


def check(cell, xs, state, backend="stepped", layer=None, tolerance=1e-9, calls=1, **options):
    """The layer takes that back end, without a warning, and returns what the loop does."""
    layer = layer or Recurrent(cell)
    expected = outcome(functools.partial(loop, cell), cell, xs, state, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="fastrnn")
        for _ in range(calls):
            assert_same(outcome(layer, cell, xs, state, **options), expected, tolerance)
        assert layer.backend(xs, state).startswith(backend), layer.explain(xs, state)
    return layer
