"""Faults that fit around any forward. Each takes the honest one and its time axis, and returns the faulty one."""

import itertools

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

CHUNK = 16
FAULTS = {}


def fault(kind, name):
    return lambda plant: FAULTS.setdefault(name, (kind, plant))[1]


def on_output(kind, name):
    """For a function of the first output, time first, that returns a changed one."""

    def register(change):
        def plant(forward, time):
            def faulty(*arguments):
                (y, *others), structure = tree_flatten(forward(*arguments))
                return tree_unflatten([change(y.movedim(time, 0).clone()).movedim(0, time), *others], structure)

            return faulty

        return fault(kind, name)(plant)

    return register


def on_input(kind, name):
    def register(change):
        return fault(kind, name)(lambda forward, time: lambda x, *others: forward(change(x, time), *others))

    return register


def as_reals(function, x):
    return torch.view_as_complex(function(torch.view_as_real(x))) if x.is_complex() else function(x)


@on_input("Formula", "undeclared lower precision")
def _(x, time):
    lower = torch.float8_e5m2 if x.itemsize == 2 else torch.float16
    return x + (as_reals(lambda x: x.to(lower).to(x.dtype), x.detach()) - x.detach())


@on_output("State", "leak across the batch")
def _(y):
    return y + y.roll(1, 1) / 50


@on_output("State", "future leaks into the past")
def _(y):
    return y + torch.cat([y[1:], torch.zeros_like(y[:1])]) / 50


@on_output("Edges", "ragged last chunk dropped")
def _(y):
    y[max(len(y) // CHUNK * CHUNK, CHUNK) :] = 0
    return y


@on_output("Edges", "wrong at T = 1")
def _(y):
    return y * 0.9 if len(y) == 1 else y


@fault("Edges", "unmasked tail of an odd width")
def _(forward, time):
    def faulty(x, *others):
        # As a vector load would, it takes in what lies behind each row, and hopes that a zero weight hides it.
        width = -(-x.shape[-1] // 8) * 8
        room = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset() - x.numel()
        if not x.is_contiguous() or room < width - x.shape[-1]:
            return forward(x, *others)
        rows = x.detach().as_strided((*x.shape[:-1], width), x.stride())
        return forward(x + (rows * 0).sum(-1, keepdim=True), *others)

    return faulty


@on_output("Edges", "one element wrong")
def _(y):
    y[tuple(size // 3 for size in y.shape)] += 0.1 * y.detach().abs().max()
    return y


@on_input("Edges", "strides ignored")
def _(x, time):
    return x + (x.detach().as_strided(x.shape, torch.empty(x.shape, device="meta").stride()) - x.detach())


@on_output("Edges", "output partly unwritten")
def _(y):
    out = torch.empty_like(y)
    out[..., :-1] = y[..., :-1]
    return out


@on_input("Gradients", "input's gradient missing")
def _(x, time):
    return x.detach()


@on_output("Gradients", "a step's gradient skipped")
def _(y):
    y[len(y) // 2] = y[len(y) // 2].detach()
    return y


@on_input("Gradients", "gradient scaled by 1.01")
def _(x, time):
    x = x.clone()
    if x.requires_grad:
        x.register_hook(lambda grad: grad * 1.01)
    return x


@fault("Gradients", "saved tensors overwritten by a second forward")
def _(forward, time):
    workspace = {}

    class Saving(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *leaves):
            workspace["saved"] = [x.detach().requires_grad_() for x in leaves]
            return tuple(tree_flatten(workspace["run"](leaves))[0])

        @staticmethod
        def backward(ctx, *grads):
            with torch.enable_grad():
                outputs = tree_flatten(workspace["run"](workspace["saved"]))[0]
            return torch.autograd.grad(outputs, workspace["saved"], grads)

    def faulty(*arguments):
        leaves, structure = tree_flatten(arguments)
        workspace["run"] = lambda leaves: forward(*tree_unflatten(leaves, structure))
        y, *state = Saving.apply(*leaves)
        return (y, tuple(state)) if state else y

    return faulty


class _Scribbling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, grad):
        return (grad.clone(), grad.zero_())[0]


@on_output("Gradients", "incoming gradient overwritten")
def _(y):
    return _Scribbling.apply(y)


@fault("Conduct", "input mutated")
def _(forward, time):
    def faulty(x, *others):
        out = forward(x.clone(), *others)
        x.data.select(time, -1).mul_(0.5)
        return out

    return faulty


@fault("Conduct", "result cached from an earlier call")
def _(forward, time):
    cache = {}

    def faulty(x, *others):
        earlier = cache.setdefault((x.data_ptr(), x.shape), x.detach().clone())
        return forward(earlier + (x - x.detach()), *others)

    return faulty


@fault("Conduct", "differs between calls")
def _(forward, time):
    calls = itertools.count()
    return lambda x, *others: forward(x * (0.9 if next(calls) % 4 == 2 else 1), *others)


@on_output("Conduct", "NaN")
def _(y):
    y[-1, 0] = torch.nan
    return y


@on_output("Conduct", "wrong dtype")
def _(y):
    return y.to(torch.promote_types(y.dtype, torch.float64))


@fault("Conduct", "output missing")
def _(forward, time):
    return lambda *arguments: tuple(tree_flatten(forward(*arguments))[0][:-1])
