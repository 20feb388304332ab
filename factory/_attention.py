"""What the families of linear attention share. Their tensors are [B, T, numHeads, H / numHeads]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ._bundle import ModelDef, simple_backward, simple_backward_setup
from ._case import Case
from ._compilers import Function
from ._family import Tensors
from ._regimes import few_tokens
from ._steps import checkpointed


def bundle_of(attention: Function, tensors: Tensors) -> ModelDef:
    """`attention` returns o and the final state."""

    def forward(*inputs: Tensor) -> Any:
        return attention(*inputs)[0]

    inputs = [x.requires_grad_() for x in tensors.values()]
    return ModelDef(inputs, [], forward, simple_backward_setup, simple_backward)


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"expected {', '.join(choices[:-1])} or {choices[-1]}")
        return text

    return parse


def uneven_heads(family: str, case: Case) -> str | None:
    if case.hiddenSize % case.numHeads:
        return f"{family} needs a hiddenSize that numHeads divides, not {case.hiddenSize} and {case.numHeads}"
    return None


def few_heads(case: Case) -> Case:
    heads = min(case.numHeads, 4)
    return replace(few_tokens(case), numHeads=heads, hiddenSize=case.hiddenSize // case.numHeads * heads)


def draw_gates(shape: Sequence[int], case: Case) -> Tensor:
    """In fp32, with a mean of -0.8."""
    return F.logsigmoid(torch.randn(shape, device=case.device, dtype=torch.float32))


def mixed_gates(drawn: Tensor) -> Tensor:
    """Across the channels, or else the heads, gates average from -0.05 to -26."""
    return drawn * torch.logspace(5, -4, drawn.shape[-1], base=2, device=drawn.device)


def by_channel(gates: Tensor) -> Tensor:
    return gates if gates.ndim == 4 else gates[..., None]


def in_spans(span: Function, tensors: Sequence[Tensor], steps: int | None = None) -> Tensors:
    """`span` takes tokens with time first, and a state or None. It returns their o and the next state.

    Checkpointed every sqrt(T) steps by default: plain autograd would keep a [K, V] state for every token.
    """
    q, _, v, *_ = tensors
    outputs, state, step = [], None, checkpointed(span, q.shape[-1] * v.numel())
    for tokens in zip(*(x.transpose(0, 1).split(steps or math.isqrt(q.shape[1])) for x in tensors), strict=True):
        o, state = step(*tokens, state)
        outputs.append(o)
    return {"o": torch.cat(outputs).transpose(0, 1)}
