"""Input regimes: the values and sizes, beside the requested case, at which a family's runners are verified."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ._bundle import is_floating
from ._case import Case

Tensors = dict[str, Tensor]


@dataclass(frozen=True, eq=False)
class Regime:
    """A change to the family's small case."""

    name: str
    # From the seeded tensors to new values for some of them.
    values: Callable[[Tensors, Case], Tensors] | None = None
    _: KW_ONLY
    sizes: Mapping[str, int] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    # Multiplies the gradients that go into the outputs, except in fp16, which lacks the range.
    gradient_scale: float = 1
    # For a random function: from its outputs to what it drew, as further tensors for the reference.
    # It raises ValueError if that is implausible.
    reveal: Callable[[Tensors], Tensors] | None = None
    # Its values come from the inputs' domains, which are inferred where the runner declares none.
    inferred: bool = False

    def case(self, small: Case) -> Case:
        case = small.resized(**self.sizes)
        return replace(case, options={**case.options, **self.options})


# 131 steps cross the borders of chunks of up to 128, and leave a ragged last one.
ODD = Regime("odd", sizes={"seqLength": 131, "miniBatch": 5, "inputSize": 23, "hiddenSize": 39, "numHeads": 3})
SHORT = Regime("T1", sizes={"seqLength": 1}), Regime("T3", sizes={"seqLength": 3})
# For a runner that refuses odd widths, as kernels for tensor cores often do.
RAGGED = Regime("ragged", sizes={"seqLength": 131, "miniBatch": 5})
SIZE_REGIMES = (*SHORT, ODD, RAGGED)
TINY = 2.0**-10

# Each takes the function that gives its values.
long_memory = partial(Regime, "long_memory")
saturated = partial(Regime, "saturated", gradient_scale=2.0**20)
tiny = partial(Regime, "tiny", gradient_scale=2.0**-30)
DOMAIN_REGIMES = long_memory(inferred=True), saturated(inferred=True)
DOMAINS = {
    "gate": "in 0..1",
    "log_gate": "at most 0",
    "unit": "made of rows of norm 1",
    "positive": "above 0",
    "real": "any number",
}


def scaled(factor: float, *prefixes: str) -> Callable[[Tensors, Case], Tensors]:
    """Multiplies the tensors whose names start so."""
    return lambda tensors, case: {name: x * factor for name, x in tensors.items() if name.startswith(prefixes)}


def few_tokens(case: Case) -> Case:
    """Widths stay, so that a kernel compiled for them is the one that is tried."""
    return replace(case, seqLength=min(case.seqLength, 128), miniBatch=min(case.miniBatch, 4))


def few_tokens_and_weights(case: Case) -> Case:
    return few_tokens(case).resized(inputSize=min(case.inputSize, 512), hiddenSize=min(case.hiddenSize, 512))


def shrunk(tensors: Tensors, by: float, seed: int) -> Tensors:
    """Each floating value loses a random share of up to `by`, which keeps signs, zeros, gates and unit rows as such."""
    results: Tensors = {}
    for name, x in tensors.items():
        if is_floating(x):
            generator = torch.Generator(x.device).manual_seed(seed + len(results))
            share = torch.rand(x.shape, generator=generator, device=x.device, dtype=torch.float32)
            moved = x * share.mul_(-by).add_(1)
            results[name] = (moved / moved.norm(dim=-1, keepdim=True) if has_unit_rows(x) else moved).to(x.dtype)
    return results


def other_values(x: Tensor) -> Tensor:
    """In the same domain."""
    x = x.detach()
    return x if not is_floating(x) else x.roll(1, -1) if has_unit_rows(x) else x / 2


def has_unit_rows(x: Tensor) -> bool:
    if x.ndim == 0 or x.numel() == 0 or x.shape[-1] == 1:
        return False
    norms = torch.linalg.vector_norm(x.detach(), dim=-1, dtype=torch.promote_types(x.dtype, torch.float32))
    return bool(((norms - 1).abs() <= max(2 * torch.finfo(x.dtype).eps, 1e-4)).all())
