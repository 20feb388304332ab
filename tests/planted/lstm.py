from functools import partial

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from .anywhere import CHUNK

TIME = 0
FAULTS = {
    "Formula": [
        *("gates swapped", "bias dropped", "bias doubled", "wrong scale", "hidden clamp"),
        *("cheap activation", "tanh from a sigmoid"),
    ],
    "State": [
        "initial state ignored",
        "final state one step stale",
        "carry lost between chunks",
        "layer weights reused",
    ],
    "Edges": ["overflow under saturated gates"],
    "Gradients": [
        "gradient cut at chunk borders",
        "final state's gradient ignored",
        "initial state's gradient missing",
    ],
}
_TANH = {
    "cheap activation": lambda x: (x * (27 + x * x) / (27 + 9 * x * x)).clamp(-1, 1),
    "tanh from a sigmoid": lambda x: 2 * torch.sigmoid(2 * x) - 1,
    "overflow under saturated gates": lambda x: torch.expm1(2 * x) / (torch.expm1(2 * x) + 2),
}


def forward(x, state, *params, fault=None, gates=None, wide=None, sigmoid=torch.sigmoid):
    """`gates` makes the four gates' inputs, and `wide` is the dtype of sums and states."""
    dtype, tanh, finals = x.dtype, _TANH.get(fault, torch.tanh), []
    wide = wide or dtype
    for layer in range(len(params) // 4):
        w_ih, w_hh, b_ih, b_hh = (p.to(wide) for p in params[4 * layer : 4 * layer + 4])
        if fault == "layer weights reused":
            w_hh = params[1] + 0 * w_hh
        bias = b_ih + b_hh * {"bias dropped": 0, "bias doubled": 2}.get(fault, 1)
        h, c = (s[layer].to(wide) for s in state)
        c = c * 0 if fault == "initial state ignored" else c
        c = c.detach() + 0 * c if fault == "initial state's gradient missing" else c
        outputs = []
        for t, x_t in enumerate(x.to(wide)):
            if t and t % CHUNK == 0:
                c = {"carry lost between chunks": c * 0, "gradient cut at chunk borders": c.detach()}.get(fault, c)
            operand, stale = h.to(dtype).to(wide), c
            summed = gates(x_t, operand, w_ih, w_hh) if gates else F.linear(x_t, w_ih) + F.linear(operand, w_hh)
            i, f, g, o = ((summed * 1.02 if fault == "wrong scale" else summed) + bias).chunk(4, -1)
            i, f = (f, i) if fault == "gates swapped" else (i, f)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            c = c.clamp(-10, 10) if fault == "hidden clamp" else c
            h = sigmoid(o) * tanh(c)
            outputs.append(h)
        c = {"final state one step stale": stale, "final state's gradient ignored": c.detach() + 0 * c}.get(fault, c)
        x = torch.stack(outputs).to(dtype)
        finals.append((h.to(dtype), c.to(dtype)))
    return x, tuple(map(torch.stack, zip(*finals, strict=True)))


def packed(sequences, state, *params, leaks=False):
    ys, hs, cs = [], [], []
    for b, sequence in enumerate(sequences):
        h, c = (s[:, b : b + 1] for s in state)
        y, (h, c) = forward(sequence[:, None], (h, c + cs[-1] / 10 if leaks and cs else c), *params)
        for collected, one in (ys, y[:, 0]), (hs, h), (cs, c):
            collected.append(one)
    return pad_sequence(ys), (torch.cat(hs, 1), torch.cat(cs, 1))


def _one_product(x, h, w_ih, w_hh):
    return F.linear(torch.cat([x, h], -1), torch.cat([w_ih, w_hh], -1))


def _split_sums(x, h, w_ih, w_hh):
    first, second = map(F.linear, h.chunk(2, -1), w_hh.chunk(2, -1))
    return second + F.linear(x, w_ih) + first


def _library(x, state, *params):
    y, h, c = torch.lstm(x, [s.contiguous() for s in state], params, True, len(params) // 4, 0.0, True, False, False)
    return y, (h, c)


HONEST = {
    "eager loop": forward,
    "one product for x and h": partial(forward, gates=_one_product),
    "hidden product split in two": partial(forward, gates=_split_sums, wide=torch.float32),
    "fused, with fp32 sums and states": partial(forward, wide=torch.float32),
    "sigmoid from tanh": partial(forward, wide=torch.float32, sigmoid=lambda x: torch.tanh(x / 2) / 2 + 0.5),
    "PyTorch's own": _library,
}
