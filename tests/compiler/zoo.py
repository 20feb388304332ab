"""Cells of many kinds. Each entry makes the cell, and the sequence and first state for T steps of B sequences."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from .support import Cell, H, rnn, weight

ZOO = {}


def vectors(T, B):
    return torch.randn(T, B, H), torch.randn(B, H)


def two_states(T, B):
    return torch.randn(T, B, H), (torch.randn(B, H), torch.randn(B, H))


def cell(example=vectors, members=dict):
    def register(function):
        ZOO[function.__name__] = lambda: Cell(function, **members()), example
        return function

    return register


@cell(
    lambda T, B: (torch.randn(T, B, 2, 4, 4), (torch.randn(B, 3, 4, 4), torch.randn(B, 3, 4, 4))),
    lambda: {"conv": nn.Conv2d(5, 12, 3, padding=1), "norm": nn.GroupNorm(4, 12)},
)
def conv_lstm(m, x, state):
    h, c = state
    i, f, g, o = m.norm(m.conv(torch.cat([x, h], 1))).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return F.max_pool2d(h, 2), (h, c)


@cell(members=lambda: {"conv": nn.Conv1d(2, 2, 3, padding=1, groups=2), "up": nn.ConvTranspose1d(2, 1, 2, 2)})
def convolutions_around(m, x, h):
    h = torch.tanh(m.conv(x.view(-1, 2, 3)).flatten(1) + m.b(h))
    return m.up(h.view(-1, 2, 3)), h


@cell(members=lambda: {"u": weight(H, 2), "v": weight(2, H)})
def low_rank(m, x, h):
    h = torch.tanh(x + h @ (m.u @ m.v).softmax(0))
    return h, h


@cell(members=lambda: {"w": weight(H, H)})
def matrix_exponential(m, x, h):
    h = torch.tanh(m.a(x) + h @ torch.matrix_exp(m.w - m.w.t()))
    return h, h


@cell(members=lambda: {"w": weight(H, H)})
def cayley(m, x, h):
    skew, eye = m.w - m.w.t(), torch.eye(H, dtype=h.dtype, device=h.device)
    h = torch.tanh(x + h @ torch.linalg.solve(eye + skew, eye - skew))
    return h, h


@cell(members=lambda: {"hyper": nn.Linear(H, H * H)})
def matrix_from_x(m, x, h):
    h = torch.tanh(torch.einsum("bij,bj->bi", m.hyper(x).unflatten(1, (H, H)), h))
    return h, h


@cell(lambda T, B: (torch.randn(T, B, H), torch.randn(B, H, H)))
def fast_weights(m, x, memory):
    k = F.normalize(m.a(x), dim=-1)
    error = m.b(x) - (k.unsqueeze(1) @ memory).squeeze(1)
    memory = 0.9 * memory + k[:, :, None] * error[:, None, :]
    return torch.einsum("bi,bij->bj", x, memory), memory


@cell(members=lambda: {"gates": nn.ModuleList(nn.Linear(H, H) for _ in range(3))})
def linear_for_each_gate(m, x, h):
    r, z, n = (gate(h) for gate in m.gates)
    z = torch.sigmoid(z + m.a(x))
    h = z * h + (1 - z) * torch.tanh(m.b(x) + r.sigmoid() * n)
    return h, h


@cell(members=lambda: {"w": weight(3 * H, 2 * H)})
def slices_of_three_parts(m, x, h):
    gates = torch.cat([h, x, h * h], -1) @ m.w
    h = torch.sigmoid(gates[:, :H]) * torch.tanh(gates[..., -H:])
    return h, h


@cell(members=lambda: {"w": weight(2 * H, H), "bias": weight(2 * H)})
def unbound_gates(m, x, h):
    z, n = torch.addmm(m.bias, h, m.w.t(), beta=0.5, alpha=2).view(h.shape[0], 2, H).unbind(1)
    h = torch.lerp(h, torch.tanh(n + x), z.sigmoid())
    return h, h


@cell()
def mixes_its_batch(m, x, h):
    x = (x - x.mean(0)) / x.shape[0] ** 0.5
    h = torch.tanh(m.a(x) + m.b(h.roll(1, 0)))
    return (h.softmax(0), h.sum()), h


@cell(members=lambda: {"norm": nn.BatchNorm1d(H, track_running_stats=False), "frozen": nn.BatchNorm1d(H).eval()})
def batch_statistics(m, x, h):
    h = torch.tanh(m.norm(m.a(x)) + m.frozen(m.b(h)))
    return h, h


@cell(
    lambda T, B: (torch.randint(9, (T, B)), torch.randn(B, H)),
    lambda: {"embedding": nn.Embedding(9, H, padding_idx=0), "table": weight(9, H), "out": nn.Linear(H, 9)},
)
def tokens(m, x, h):
    h = torch.tanh(m.embedding(x) + m.table[x] * m.b(h))
    return {"logits": m.out(h).log_softmax(-1), "loss": F.cross_entropy(m.out(h), x)}, h


@cell(
    lambda T, B: (torch.randn(T, B, H), (torch.randn(B, H), torch.randint(H, (B,)))),
    lambda: {"embedding": nn.Embedding(H, H)},
)
def greedy_decoder(m, x, state):
    h, token = state
    h = torch.tanh(x + m.embedding(token) + m.b(h))
    token = m.a(h).argmax(1)
    return (h, token), (h, token)


@cell(
    lambda T, B: (
        {"x": torch.randn(T, B, H), "done": torch.rand(T, B) < 0.3, "dt": torch.rand(T)},
        {"h": torch.randn(B, H), "age": torch.zeros(B, dtype=torch.long), "on": torch.rand(B) < 0.5},
    )
)
def integers_and_booleans(m, x, state):
    age = torch.where(x["done"], 0, state["age"] + 1)
    h = torch.tanh(m.a(x["x"]) * x["dt"] + m.b(state["h"]).masked_fill(state["on"][:, None], 0) / (1 + age[:, None]))
    return [h, age, None], {"h": h, "age": age, "on": state["on"] ^ x["done"]}


@cell()
def y_is_x_the_old_state_and_a_parameter(m, x, h):
    return (x, h, m.a.bias, h), rnn(m, x, h)[1]


@cell(two_states)
def states_swap(m, x, state):
    return m.a(x) * state[0], (state[1], state[0])


@cell(two_states)
def delay_line(m, x, state):
    return torch.tanh(m.b(state[1])), (m.a(x), state[0])


@cell(two_states)
def one_tensor_for_two_states(m, x, state):
    h = torch.tanh(m.a(x + state[0]) + m.b(state[1]))
    return h, (h, h)


@cell()
def no_recurrence(m, x, h):
    return m.a(x) * h, h


@cell()
def ignores_x(m, x, h):
    h = torch.tanh(m.b(h))
    return h, h


@cell(two_states)
def detached_trace(m, x, state):
    h, trace = state
    with torch.no_grad():
        trace = 0.5 * trace + h
    h = torch.tanh(m.a(x) + m.b(h.detach()) + h * trace + m.a(h.round()))
    return h, (h, trace)


@cell()
def in_place(m, x, h):
    gates = m.a(x)
    gates += m.b(h)
    new = torch.zeros_like(h)
    new[:, :2] = gates[:, :2].sigmoid()
    new[:, 2:] = F.relu(gates[:, 2:] * 1, inplace=True)
    new[:, 0].mul_(2)
    return new, new


@cell(members=lambda: {"scale": torch.tensor(0.5), "gain": nn.Parameter(torch.tensor(0.7))})
def literals(m, x, h):
    signs = torch.tensor([1.0, -1.0] * (H // 2), dtype=h.dtype, device=h.device)
    h = torch.tanh(m.a(x)[:, [5, 0, 1, 2, 3, 4]] * m.scale + m.gain * signs * m.b(h) / torch.tensor(2.0).sqrt())
    return h, h


@cell(members=lambda: {"c": parametrizations.weight_norm(nn.Linear(H, H)), "norm": nn.RMSNorm(H)})
def weight_norm_and_rms_norm(m, x, h):
    h = F.silu(m.norm(m.c(h) + m.c(x)))
    return F.gelu(h), h


@cell(lambda T, B: (torch.randn(T, B, H), (torch.randn(B, H), torch.randn(B, 4, H))))
def attends_to_a_window(m, x, state):
    h, window = state
    window = torch.cat([window[:, 1:], m.a(x)[:, None]], 1)
    h = F.scaled_dot_product_attention(m.b(h)[:, None, None], window[:, None], window[:, None])[:, 0, 0]
    return h, (h, window)


@cell()
def sorts_and_sums(m, x, h):
    top, places = m.a(x).topk(2, 1)
    h = torch.tanh(m.b(h).cumsum(1).scatter(1, places, top) + h.amax(1, keepdim=True) + F.pad(h[:, 1:], (0, 1)))
    return h.sort(1).values.logsumexp(1), h


@cell(lambda T, B: (torch.randn(T, B, H), torch.randn(B, H, dtype=torch.complex128)), lambda: {"angle": weight(H)})
def complex_diagonal(m, x, z):
    z = torch.polar(torch.sigmoid(m.angle), m.angle) * z + torch.complex(m.a(x), m.b(x))
    return z.real, z


class Clipped(torch.autograd.Function):
    """Its backward is not linear, so it must be taken step by step even for a parameter."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1) + 0.01


@cell()
def clips_gradients(m, x, h):
    h = torch.tanh(F.linear(x, Clipped.apply(m.a.weight)) + m.b(Clipped.apply(h)))
    return h, h


@cell(
    lambda T, B: (torch.randn(T, B, H), (torch.randn(B, H), torch.randn(B, H), torch.randn(B, H))),
    lambda: {"gru": nn.GRUCell(H, H), "lstm": nn.LSTMCell(H, H, bias=False), "rnn": nn.RNNCell(H, H)},
)
def stacked_torch_cells(m, x, state):
    g = m.gru(x, state[0])
    h, c = m.lstm(g, state[1:])
    return m.rnn(h, g), (g, h, c)


@cell()
def kalman_gain_and_one_hot(m, x, h):
    spread = torch.eye(H, dtype=h.dtype, device=h.device) + h[:, :, None] * h[:, None, :]
    h = torch.tanh((torch.linalg.inv(spread) @ m.a(x)[..., None])[..., 0] + F.one_hot(h.argmax(1), H))
    return h, h


@cell()
def checkpoints(m, x, h):
    return checkpoint(lambda x, h: rnn(m, x, h), x, h, use_reentrant=False)
