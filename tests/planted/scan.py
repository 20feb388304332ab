from functools import partial

import torch

from fastrnn.ops import linear_scan

from .anywhere import CHUNK

TIME = 0
FAULTS = {
    "Formula": ["wrong scale", "decay off by one step", "hidden clamp"],
    "State": ["carry lost between chunks"],
    "Edges": ["overflow under saturated gates"],
    "Gradients": ["gradient cut at chunk borders"],
}


def forward(a, x, fault=None):
    if fault == "overflow under saturated gates":
        return _by_chunks(a, x, _by_division)
    a = a.roll(1, 0) if fault == "decay off by one step" else a
    a = a.sgn() * a.abs().clamp(min=1e-4) if fault == "hidden clamp" else a
    h, states = torch.zeros_like(x[0]), []
    for t, (a_t, x_t) in enumerate(zip(a, x, strict=True)):
        if t % CHUNK == 0:
            h = {"carry lost between chunks": h * 0, "gradient cut at chunk borders": h.detach()}.get(fault, h)
        h = a_t * h + x_t * (1.001 if fault == "wrong scale" else 1)
        states.append(h)
    return torch.stack(states)


def _by_chunks(a, x, within, size=CHUNK):
    """`within` gives a chunk's running products of a, and its states from zero."""
    h, states = torch.zeros_like(x[0]), []
    for chunk in zip(a.split(size), x.split(size), strict=True):
        decay, own = within(*chunk)
        states.append(own + decay * h)
        h = states[-1][-1]
    return torch.cat(states)


def _by_division(a, x):
    decay = a.cumprod(0)
    return decay, decay * (x / decay).cumsum(0)


def _by_doubling(a, x):
    distance = 1
    while distance < len(x):
        x = torch.cat([x[:distance], x[distance:] + a[distance:] * x[:-distance]])
        a = torch.cat([a[:distance], a[distance:] * a[:-distance]])
        distance *= 2
    return a, x


def _in_log_space(a, x):
    sums = a.log().cumsum(0)
    earlier = torch.ones(len(x), len(x), dtype=torch.bool, device=x.device).tril()[..., None, None]
    weights = (sums[:, None] - sums).where(earlier, 0).exp() * earlier
    return sums.exp(), (weights * x).sum(1)


HONEST = {
    "eager loop": forward,
    "doubling over all of time": lambda a, x: _by_doubling(a, x)[1],
    "doubling in chunks of 16": partial(_by_chunks, within=_by_doubling),
    "log space in chunks of 8": partial(_by_chunks, within=_in_log_space, size=8),
    "log space in chunks of 64": partial(_by_chunks, within=_in_log_space, size=64),
    "fastrnn's own": linear_scan,
}
