"""Cells that the persistent back end must take, in many spellings. Each entry is as in zoo.py."""

import torch
from torch import nn
from torch.nn import functional as F

from .support import Cell, weight

CORES = {}
H, HEADS, D = 40, 2, 20


def states(*shapes):
    def example(T, B):
        state = tuple(torch.randn(B, *shape) / 2 for shape in shapes)
        return torch.randn(T, B, H), state if len(state) > 1 else state[0]

    return example


ONE, TWO = states((H,)), states((H,), (H,))


def core(example=ONE, **members):
    """A pair of sizes stands for a Linear, and a list for a parameter's shape."""

    def make(member):
        return (
            nn.Linear(*member)
            if isinstance(member, tuple)
            else weight(*member)
            if isinstance(member, list)
            else member()
        )

    def register(function):
        given = {"a": (H, H), "b": (H, H)} | members
        CORES[function.__name__] = lambda: Cell(function, **{name: make(x) for name, x in given.items()}), example
        return function

    return register


def lstm(i, f, g, o, c):
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return h, (h, c)


@core(a=(H, 3 * H), v=[2, H])
def sru(m, x, c):
    u, f, r = m.a(x).view(-1, 3, H).unbind(1)
    f, r = torch.sigmoid(f + m.v[0] * c), torch.sigmoid(r + m.v[1] * c)
    c = f * c + (1 - f) * u
    return r * c + (1 - r) * x, c


@core(TWO, a=(H, 4 * H), b=(H, 4 * H), peep=[2, H], out=[H])
def peepholes_with_slices(m, x, state):
    h, c = state
    z = m.a(x) + m.b(h)
    i, f = (z[:, 2 * H :].view(-1, 2, H) + c[:, None] * m.peep).sigmoid().unbind(1)
    c = f * c + i * z[:, :H].tanh()
    h = torch.sigmoid(z[:, H : 2 * H] + m.out * c) * c.tanh()
    return h, (h, c)


@core(TWO, a=(H, 4 * H), b=(H, 4 * H))
def interleaved_gates(m, x, state):
    return lstm(*(m.a(x) + m.b(state[0])).view(-1, H, 4).unbind(2), state[1])


@core(TWO, gates=lambda: nn.ModuleList(nn.Linear(2 * H, H) for _ in range(4)))
def a_linear_for_each_gate(m, x, state):
    return lstm(*(gate(torch.cat([state[0], x], 1)) for gate in m.gates), state[1])


@core(TWO, a=(3 * H, H))
def two_states_through_one_product(m, x, state):
    y, z = state
    z = z + 0.1 * (torch.tanh(m.a(torch.cat([x, y, z], 1))) - y - z)
    return y + 0.1 * z, (y + 0.1 * z, z)


@core(TWO, a=(H, 4 * H), r=[4, H, H])
def a_stack_of_matrices_for_the_gates(m, x, state):
    return lstm(*(torch.matmul(state[0], m.r / 2) + m.a(x).view(-1, 4, H).transpose(0, 1)), state[1])


@core(w=[2 * H, H])
def weight_on_the_left(m, x, h):
    z, n = (m.w @ h.t()).t().chunk(2, 1)
    h = torch.lerp(h, (n + x).tanh(), z.sigmoid())
    return h, h


@core(states((24,), (H,)), a=(H, 4 * H), b=(24, 4 * H), out=(H, 24))
def projection(m, x, state):
    h, (_, c) = lstm(*(m.a(x) + m.b(state[0])).chunk(4, 1), state[1])
    return (h := m.out(h)), (h, c)


@core(TWO, first=lambda: nn.GRUCell(H, H), second=lambda: nn.RNNCell(H, H, nonlinearity="relu"))
def two_layers(m, x, state):
    low = m.first(x, state[0])
    return (high := m.second(low, state[1])), (low, high)


@core(TWO, a=(H, 4 * H), b=(H, 4 * H), gain=[4, H])
def a_norm_by_hand_for_each_gate(m, x, state):
    z = (m.a(x) + m.b(state[0])).view(-1, 4, H)
    mean = z.mean(-1, keepdim=True)
    return lstm(*(m.gain * (z - mean) / ((z - mean).pow(2).mean(-1, keepdim=True) + 1e-5).sqrt()).unbind(1), state[1])


@core(norm=lambda: nn.RMSNorm(H))
def rms_norm_and_std(m, x, h):
    z = m.b(m.norm(h)) + x
    h = F.gelu(z / (z.std(1, keepdim=True) + 1))
    return F.normalize(h), h


@core(norm=lambda: nn.BatchNorm1d(H).eval(), act=lambda: nn.PReLU(H), b=(H, 2 * H))
def batch_norm_in_eval_and_glu(m, x, h):
    h = m.act(m.norm(F.glu(m.b(h)))) + x
    return h, h.log_softmax(1) / 4


@core(b=lambda: nn.utils.parametrizations.weight_norm(nn.Linear(H, 2 * H)), w=[H, H])
def weight_norm_maxout_and_assignment(m, x, h):
    z = m.b(h).view(-1, H, 2).max(2).values + torch.addmm(x, h, m.w, alpha=0.5)
    z = z.clamp(min=-1).nan_to_num()
    z = z - z.min(1, keepdim=True)[0] / 4  # Many are equal, and the first gets the gradient.
    z[z > 1] = 0.5
    return z, z


@core(gate=(H, 1))
def softmax_and_a_gate_for_the_sequence(m, x, h):
    h = torch.lerp(h, (m.b(h) + x).softmax(1) * 9, m.gate(h).sigmoid())
    return h / h.abs().amax(1, keepdim=True), h


@core(
    lambda T, B: ((torch.randn(T, B, H), torch.rand(T, B) < 0.3), (torch.randn(B, H), torch.randn(B, H))),
    a=(H, 4 * H),
    r=[HEADS, D, 4 * D],
    norm=lambda: nn.GroupNorm(HEADS, H),
)
def heads_a_norm_and_a_reset(m, x, state):
    x, done = x
    h, c = (torch.where(done[:, None], 0, s) for s in state)
    z = torch.bmm(h.view(-1, HEADS, D).transpose(0, 1), m.r).transpose(0, 1) + m.a(x).view(-1, HEADS, 4 * D)
    h, (_, c) = lstm(*(gate.flatten(1) for gate in z.chunk(4, 2)), c)
    return h, (m.norm(h), c)


@core(states((HEADS, D)), r=[HEADS, D, D], decay=[HEADS, 1])
def heads_and_a_norm_across_them(m, x, h):
    z = torch.einsum("bhk,hkj->bhj", h, m.r) + x.view(-1, HEADS, D)
    h = m.decay.sigmoid() * h + F.layer_norm(z, (HEADS, D)).tanh()
    return h, h


@core(lambda T, B: (torch.randn(T, B, H), torch.randn(HEADS, B, D)), r=[HEADS, D, D])
def heads_on_the_first_axis(m, x, h):
    h = torch.baddbmm(x.view(-1, HEADS, D).transpose(0, 1), h, m.r).tanh()
    return h, h


@core(
    lambda T, B: (
        torch.randn(T, B, H),
        (torch.randn(B, H), torch.rand(B, H), torch.zeros(B, dtype=torch.long), torch.tensor(3)),
    )
)
def a_mask_and_counters_in_the_state(m, x, state):
    h, mask, count, time = state
    h = torch.tanh(m.b(h * mask) + x + (time % -3).cos()) / (1 + count[:, None])
    return (h, x, h > 0), (h, mask, count + (x[:, 0] > 0), time + 1)


@core(lambda T, B: (torch.randn(T, B, H), torch.randn(B, 1)), a=(H, 2), b=(1, 2))
def one_unit(m, x, h):
    z, n = (m.a(x) + m.b(h)).chunk(2, 1)
    return h, z.sigmoid() * h + n.tanh()


ACTIVATIONS = [
    *(F.elu, F.selu, F.celu, F.silu, F.mish, F.softplus, F.softsign, F.leaky_relu, F.relu6, F.logsigmoid),
    *(F.hardtanh, F.hardsigmoid, F.hardswish, F.softshrink, F.tanhshrink, torch.erf, torch.atan, torch.expm1),
    lambda v: F.gelu(v, approximate="tanh"),
    lambda v: v.clamp(-0.3, 0.4) + v.clamp(min=0.1) + v.sign() * v.floor() + v % 0.3,
    lambda v: (v.abs() + 1) ** 1.5 + 2**v + (v.square() + 1).rsqrt() + (v.abs() + 1).log() + 1 / (v**4 + 1),
    lambda v: torch.addcmul(v, v.sin(), v.cos(), value=0.5).masked_fill((v > 0.2) & ~(v > 0.6), 0.25),
    lambda v: torch.logaddexp(v, -v) + torch.minimum(v, v * v) + torch.sub(v, v.tanh(), alpha=2),
]


@core()
def every_activation(m, x, h):
    v = x / 2 + h
    h = sum(function(v * (1 + i / 50)) for i, function in enumerate(ACTIVATIONS)) / 100
    return h, h
