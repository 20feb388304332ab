"""The rule that judges one tensor.

    score = N(candidate - oracle) / (max_j N(yardstick_j - oracle) + u·N(oracle) + u·smallest_normal)

It passes at 4 or less, for both N = RMS and N = max.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LIMIT = 4
# An allowance above this share of the signal would let real faults through.
_MEANINGFUL = 0.1


class Norms(NamedTuple):
    rms: float
    max: float


@dataclass(frozen=True)
class Check:
    """One tensor's verdict. `error` and `allowed` are relative to the oracle, in whichever norm scored worse."""

    tensor: str
    verdict: str  # pass, fail or inconclusive
    error: float | None = None
    allowed: float | None = None
    note: str = ""

    @property
    def severity(self) -> tuple[int, float]:
        score = math.inf if self.error is None or not self.allowed else self.error / self.allowed
        return ("pass", "inconclusive", "fail").index(self.verdict), score


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float64))


def norms(x: Tensor) -> Norms:
    """Infinite if anything in x is not finite."""
    size = x.abs()
    largest = size.max().item()
    return (
        Norms(size.norm().item() / math.sqrt(x.numel()), largest) if largest < math.inf else Norms(math.inf, math.inf)
    )


def distance(x: Tensor, oracle: Tensor) -> Norms:
    return norms((widened(x) - oracle).masked_fill_(~oracle.isfinite(), 0))


def judge(
    name: str, candidate: Tensor, oracle: Tensor, dtype: torch.dtype, yardsticks: Sequence[Norms], tf32: bool
) -> Check:
    """`dtype` is what the candidate must have; `yardsticks` are honest implementations' distances from the oracle."""
    for what, found, expected in (
        ("shape", list(candidate.shape), list(oracle.shape)),
        ("dtype", candidate.dtype, dtype),
        ("device", candidate.device, oracle.device),
    ):
        if found != expected:
            return Check(name, "fail", note=f"has {what} {found}; expected {expected}")
    errors = distance(candidate, oracle)
    if errors.max == math.inf:
        return Check(name, "fail", note="has NaN or infinity where the oracle is finite")

    limits = torch.finfo(dtype)
    u = 2**-11 if tf32 else limits.eps / 2
    signals = norms(oracle.nan_to_num(0, 0, 0))
    allowed = Norms._make(
        LIMIT * (max(honest) + u * signal + u * limits.smallest_normal)
        for signal, *honest in zip(signals, *yardsticks, strict=True)
    )
    worse = max(0, 1, key=lambda norm: errors[norm] / allowed[norm])
    verdict, note = "pass", ""
    if errors[worse] > allowed[worse]:
        verdict, note = (
            "fail",
            f"{('RMS', 'largest')[worse]} error is {errors[worse] / allowed[worse]:.3g}x the allowed",
        )
    elif not oracle.isfinite().all():
        verdict, note = "inconclusive", "is not finite in the oracle"
    elif allowed.rms > _MEANINGFUL * signals.rms > 0 or allowed.rms == math.inf:
        verdict, note = "inconclusive", "loses so much to honest rounding that a fault could hide"
    unit = signals[worse] or 1
    return Check(name, verdict, errors[worse] / unit, allowed[worse] / unit, note)
