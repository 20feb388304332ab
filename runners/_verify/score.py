"""The rule that judges one tensor.

    score = N(candidate - oracle) / (max_j N(yardstick_j - oracle) + u·N(oracle) + u·smallest_normal)

It passes at 4 or less, for both N = RMS and N = max.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...factory._bundle import is_floating, widened
from .._core.outcome import Check, Norms, Place

LIMIT = 4
# An allowance above this share of the signal would let real faults through.
_MEANINGFUL = 0.1
# The oracle is float64 itself, so it cannot show what honest float64 code loses.
_LEAST_ROUNDOFF = 2**-40
# A mask's value is at most about -10,000, and this many times larger than any other.
_MASK, _MASK_GAP = 9000, 100


def has_failure(checks: Sequence[Check]) -> bool:
    return any(check.verdict == "fail" for check in checks)


@dataclass(frozen=True)
class Exact:
    """One of the oracle's tensors."""

    value: Tensor
    dtype: torch.dtype  # that a runner's must have
    signal: Norms
    is_finite: bool
    weights: Tensor | None = None  # for each element's error
    scale_of: str | None = None  # for a zero gradient, the one that lends it a signal and honest errors
    cancels: bool = False  # a gradient that is zero but for float64's rounding

    @classmethod
    def of(cls, value: Tensor, dtype: torch.dtype, may_be_masked: bool = False) -> "Exact":
        signal = norms(value)
        is_finite = signal.max < math.inf
        signal = signal if is_finite else norms(value.nan_to_num(0, 0, 0))
        if may_be_masked and dtype.is_floating_point and signal.max > _MASK:
            # A mask of -1e9, and its rounding, would hide any error in the elements beside it.
            value = value.masked_fill(value == torch.finfo(value.dtype).min, torch.finfo(dtype).min)
            finite = value.nan_to_num(0, 0, 0)
            masked = finite < finite.min() / 2
            mask, rest = -finite.min().item(), norms(finite.masked_fill(masked, 0)).max
            if 0 < _MASK_GAP * rest < mask:
                weights = torch.ones_like(value).masked_fill_(masked, rest / mask)
                return cls(value, dtype, norms(finite * weights), is_finite, weights)
        return cls(value, dtype, signal, is_finite)

    def error_of(self, x: Tensor) -> Tensor:
        if not is_floating(x):
            return (x != self.value).double()
        error = x - self.value if self.weights is None else (x - self.value).mul_(self.weights)
        if self.is_finite:
            return error
        return error.masked_fill_(self.value.isnan() | (self.value.isinf() & ~x.isfinite()), 0)


def norms(x: Tensor) -> Norms:
    """Infinite if anything in x is not finite."""
    if x.numel() == 0:
        return Norms(0, 0)
    x = (widened(x).abs() if x.is_complex() else x.double()).flatten()
    length, least, most = torch.stack([x.norm(), *x.aminmax()]).tolist()
    largest = max(most, -least)
    return Norms(length / math.sqrt(x.numel()), largest) if largest < math.inf else Norms(math.inf, math.inf)


def distance(x: Tensor, other: Tensor) -> Norms:
    return norms(x - widened(other) if is_floating(x) else x != other)


def malformed(candidate: Tensor, exact: Exact) -> str | None:
    for what, found, expected in (
        ("shape", list(candidate.shape), list(exact.value.shape)),
        ("dtype", candidate.dtype, exact.dtype),
        ("device", candidate.device, exact.value.device),
    ):
        if found != expected:
            return f"has {what} {found}; expected {expected}"
    return None


def _only_masked(candidate: Tensor, oracle: Tensor) -> bool:
    """-inf in both is a mask. Whatever else is not finite in the oracle is an overflow."""
    return bool((oracle.isfinite() | ((oracle == -math.inf) & (candidate == -math.inf))).all())


def score(name: str, candidate: Tensor, exact: Exact, yardsticks: Sequence[Norms], roundoff: float) -> Check:
    """`yardsticks` are honest implementations' distances from the oracle; `roundoff` is the declared precision's u."""
    if complaint := malformed(candidate, exact):
        return Check(name, "fail", note=complaint)
    errors = norms(exact.error_of(candidate))
    if not (exact.dtype.is_floating_point or exact.dtype.is_complex):
        note = "differs, and whole numbers must be exact" if errors.max else ""
        return Check(name, "fail" if note else "pass", errors.rms, 0, note, limits=Norms(0, 0))

    numbers = torch.finfo(exact.dtype)
    u = max(roundoff, numbers.eps / 2, _LEAST_ROUNDOFF)
    allowed = Norms._make(
        LIMIT * (max(honest) + u * signal + u * numbers.smallest_normal)
        for signal, *honest in zip(exact.signal, *yardsticks, strict=True)
    )
    if errors.max == math.inf:
        if (exact.value.isfinite() & ~candidate.isfinite()).any():
            return Check(name, "fail", note="has NaN or infinity where the oracle is finite", limits=allowed)
        return Check(name, "fail", note="is finite where the oracle is infinite", limits=allowed)
    worse = max(0, 1, key=lambda norm: errors[norm] / allowed[norm])
    unit = exact.signal[worse] or 1
    error, limit = errors[worse] / unit, allowed[worse] / unit
    verdict, note = "pass", ""
    if errors[worse] > allowed[worse]:
        verdict, note = "fail", f"has {('an RMS', 'a largest')[worse]} error of {error:.2e}; allowed is {limit:.2e}"
    elif not (exact.is_finite or _only_masked(candidate, exact.value)):
        verdict, note = "inconclusive", "is not finite in the oracle"
    elif allowed.rms > _MEANINGFUL * exact.signal.rms > 0 or allowed.rms == math.inf:
        verdict, note = "inconclusive", "loses so much to honest rounding that a fault could hide"
    return Check(name, verdict, error, limit, note, limits=allowed)


def locate(error: Tensor, limits: Norms, time_axis: int | None) -> Place:
    size = _size(error)
    worst = tuple(int(index) for index in torch.unravel_index(size.argmax(), size.shape))
    spans = []
    for axis in range(size.ndim):
        slices = _by_index(size, axis)
        wrong = slices.amax(1) > limits.max
        if not wrong.any():
            # No one element stands out, so the RMS failed.
            wrong = slices.square().mean(1) > limits.rms**2
        indices = wrong.nonzero().flatten().tolist() or [worst[axis]]
        spans.append((indices[0], indices[-1]))
    return Place(worst, tuple(spans), tuple(size.shape), time_axis)


def by_step(error: Tensor, limits: Norms, time_axis: int) -> tuple[float, ...]:
    return tuple((_by_index(_size(error), time_axis).amax(1) / limits.max).tolist())


def _size(error: Tensor) -> Tensor:
    return error.abs().nan_to_num(math.inf, math.inf)


def _by_index(size: Tensor, axis: int) -> Tensor:
    return size.movedim(axis, 0).reshape(size.shape[axis], -1)
