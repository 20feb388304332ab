"""LSTM runners with planted faults."""

import functools
import itertools
import time

import torch

from fastrnn.factory import lstm_creator
from fastrnn.runners import DummyContext, RNNRunner, nn_runners


def changed(change):
    def creator(**keywords):
        bundle = lstm_creator(script=False, **keywords)
        calls = itertools.count()

        def forward(*inputs):
            y, (h, c) = bundle.forward(*inputs)
            return change(y=y, h=h, c=c, inputs=inputs, call=next(calls), honest=bundle.forward)

        return bundle._replace(forward=forward)

    return creator


def one_element_off(y, h, c, **_):
    y = y.clone()
    y[2, 1, 0] += 1e-4
    return y, (h, c)


def mutates(y, h, c, inputs, call, honest):
    if call == 4:
        inputs[0].data[0, 0, 0] += 1e-3
    return y, (h, c)


def raises(error, after=0):
    def change(y, h, c, call, **_):
        if call >= after:
            raise error
        return y, (h, c)

    return changed(change)


def sleeps(y, h, c, **_):
    time.sleep(0.05)
    return y, (h, c)


def with_backward(backward):
    return lambda **keywords: lstm_creator(script=False, **keywords)._replace(backward=backward)


def overwrites_gradient(y, h, c, **_):
    y.register_hook(lambda grad: (grad.clone(), grad.zero_())[0])
    return y, (h, c)


def cached(**keywords):
    bundle = lstm_creator(script=False, **keywords)
    return bundle._replace(forward=functools.partial(lambda out, *_: out, bundle.forward(*bundle.inputs)))


# Each with the tensor that the verdict must name.
WRONG = {
    "returns_nan": ("y", changed(lambda y, h, c, **_: (y * torch.nan, (h, c)))),
    "drops_state": ("h", changed(lambda y, **_: (y,))),
    "detaches_state": ("c", changed(lambda y, h, c, **_: (y, (h, c.detach())))),
    "stale_state": ("h", changed(lambda y, c, **_: (y, (y[-2:-1], c)))),
    "wrong_shape": ("h", changed(lambda y, h, c, **_: (y, (h[0], c)))),
    "wrong_dtype": ("y", changed(lambda y, h, c, **_: (y.double(), (h, c)))),
    "half_precision": ("y", changed(lambda y, h, c, **_: (y.half().float(), (h, c)))),
    "one_element": ("y", changed(one_element_off)),
    "scaled_gradient": ("grad x", changed(lambda y, h, c, **_: (y + (y - y.detach()) / 100, (h, c)))),
    "no_dx": ("grad x", changed(lambda inputs, honest, **_: honest(inputs[0].detach(), *inputs[1:]))),
    "wrong_at_first": ("y", changed(lambda y, h, c, call, **_: (y * (1.01 if call == 0 else 1), (h, c)))),
    "wrong_when_warm": ("y", changed(lambda y, h, c, call, **_: (y * (1.01 if call > 2 else 1), (h, c)))),
    "idle_backward": ("backward", with_backward(lambda y, grad: None)),
    "scaled_backward": ("backward", with_backward(lambda y, grad: y.backward(grad * 1.01))),
    "overwrites_gradient": ("y", changed(overwrites_gradient)),
    "mutates": ("x", changed(mutates)),
    "other_seed": ("x", lambda **keywords: lstm_creator(script=False, **keywords | {"seed": 5})),
}
OTHERS = {
    "crashes": raises(ZeroDivisionError("boom")),
    "crashes_while_timed": raises(ZeroDivisionError("boom"), after=40),
    "cached": cached,
    "hog": raises(torch.OutOfMemoryError()),
    "sleeps": changed(sleeps),
    "forward_only": lambda **keywords: lstm_creator(script=False, **keywords)._replace(backward=None),
    "=1+1": changed(lambda y, h, c, **_: (y, (h, c))),
}


def register(runners=nn_runners):
    for name, creator in (OTHERS | {name: creator for name, (_, creator) in WRONG.items()}).items():
        runners[name] = RNNRunner(name, creator, DummyContext)
