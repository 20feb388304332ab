"""Tells rounding from a fault, for an error that no yardstick explains. Rounding is inconclusive, and never wrong.

Moving the inputs by a few roundings draws every rounding error anew, and hardly changes a fault's error.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ..._unsupported import Unsupported
from .._core.errors import UserError
from .._core.outcome import Check, Norms
from .._select.own_family import reference_of
from .arithmetic import noting_dtypes
from .calls import Call, call
from .inputs import assign, restoring
from .oracle import Distances, Form
from .score import distance, norms

if TYPE_CHECKING:
    from .judge import Judge

_NEAR = 4  # times the allowed error
_BELOW_16_BITS = 1e-4  # A hidden cast to tf32 or fp16 is rounding too, and loses more than this.
_GROSS = 0.1  # A stale result's error moves with the inputs too.
_FLOAT64_GAINS = 1e-6  # at least, over fp32
_NUDGES = 4
_UNEXPLAINED = (
    "which may be rounding: if the code computes in fewer digits than its tensors have, declare precision=; "
    "if it sums in another order, pass an honest form of that algorithm in yardsticks="
)
_JUMPS = (
    "which changes wholly when the inputs move by a few roundings, as at a threshold or in chaos; "
    "try a shorter seqLength or another seed"
)


def explained(judge: "Judge", called: Call, checks: list[Check]) -> list[Check]:
    """The checks, with their failures made inconclusive if all of them may be rounding."""
    failed = [check for check in checks if check.verdict == "fail"]
    if not failed or not all(check.error is not None and check.allowed for check in failed):
        return checks
    # We chose an inferred regime's values, and the code need not be accurate on them, only the same function.
    is_inferred = judge.oracle.regime.inferred
    if _may_be_rounding(judge, called, failed, is_inferred):
        cause = _UNEXPLAINED
    elif judge.oracle.family.may_jump and _jumps(judge, called, failed):
        cause = _JUMPS
    else:
        return checks
    doubt: dict[str, Any] = {"verdict": "inconclusive", "decides": not is_inferred}
    return [replace(one, note=f"{one.note}, {cause}", **doubt) if one in failed else one for one in checks]


def noise_of(judge: "Judge", called: Call, number: int = 1, precision: str | None = None) -> Distances:
    """How far each error moves with the inputs. One that just goes away was no noise, as when a cache is refreshed."""
    errors = _errors_nearby(judge, called, number, precision)
    return {name: Norms(*map(min, norms(before - after), norms(4 * after))) for name, before, after in errors}


def _errors_nearby(
    judge: "Judge", called: Call, number: int, precision: str | None = None
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each tensor's name, its error, and its error once the inputs have moved."""
    nearby = judge.oracle.redrawn(number, precision or judge.precision)
    truth = nearby.truth(judge.view, judge.precision)
    with restoring(judge.instance):
        assign(judge.instance, nearby.tensors)
        results = call(judge.instance, nearby, truth, called.trial).results
    for name in results.keys() & called.results.keys():
        yield name, judge.truth.exact[name].error_of(called.results[name]), truth.exact[name].error_of(results[name])


def _jumps(judge: "Judge", called: Call, failed: list[Check]) -> bool:
    """A value that rounds to the other side of a threshold leaves an error of any size, and only at these inputs.

    A stale result's error may go away too, but does not come back with them.
    """
    left = {check.tensor for check in failed}
    for number in range(1, _NUDGES + 1):
        errors = _errors_nearby(judge, called, number)
        left -= {
            name for name, before, after in errors if norms(before).rms / 2 <= norms(before - after).rms < math.inf
        }
        if not left:
            return _repeats(judge, called, failed)
    return False


def _may_be_rounding(judge: "Judge", called: Call, failed: list[Check], is_inferred: bool) -> bool:
    if judge.is_fp32 and not (failed := [check for check in failed if check.excess > _NEAR]):
        return True
    far = [check for check in failed if check.excess > _NEAR]
    if not (judge.is_fp32 or is_inferred) and _rounds_to_8_bits(judge, called):
        return False
    if far and not _repeats(judge, called, far):
        return False
    if is_inferred and _is_exact_in_float64(judge, called, failed, undoing_casts=True):
        return True
    shares = [_share(judge, called, check) for check in far]
    if any(share > _GROSS for share in shares):
        return False
    large = [check for check, share in zip(far, shares, strict=True) if share > _BELOW_16_BITS and not is_inferred]
    if not _is_noise(judge, called, failed):
        return False
    return not large or _is_exact_in_float64(judge, called, large, undoing_casts=False)


def _share(judge: "Judge", called: Call, check: Check) -> float:
    """The relative error. Saturation can make a result vanish, but not the rounding of terms that cancel in it."""
    if judge.oracle.regime.name != "saturated":
        return check.error or 0
    usual = judge.oracle.unchanged.truth(judge.view, judge.precision).exact[check.tensor].signal.max
    return min(check.error or 0, _error(judge, called, check).max / usual if usual else math.inf)


def _error(judge: "Judge", called: Call, check: Check) -> Norms:
    return norms(judge.truth.exact[check.tensor].error_of(called.results[check.tensor]))


def _rounds_to_8_bits(judge: "Judge", called: Call) -> bool:
    """No declared precision covers that, though it may lose only a few times what bf16 does."""
    with suppress(Exception), noting_dtypes() as dtypes:
        judge.call(replace(called.trial, poisoned=False))
        return any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes)
    return False


def _repeats(judge: "Judge", called: Call, failed: list[Check]) -> bool:
    """A race, or memory that nothing wrote, also gives errors that move."""
    again = judge.call(called.trial).results
    return all(
        check.tensor in again and distance(again[check.tensor], called.results[check.tensor]).rms <= check.limits.rms
        for check in failed
        if check.limits
    )


def _is_noise(judge: "Judge", called: Call, failed: list[Check]) -> bool:
    errors = {check.tensor: _error(judge, called, check) for check in failed}
    for number in range(1, _NUDGES + 1):
        noise = noise_of(judge, called, number)
        errors = {name: error for name, error in errors.items() if noise.get(name, Norms(0, 0)).rms < error.rms / 2}
        if not errors:
            return True
    return False


def _is_exact_in_float64(judge: "Judge", called: Call, failed: list[Check], undoing_casts: bool) -> bool:
    """Plain PyTorch code can show so that it is the reference's function. A kernel cannot, and raises."""
    form = Form(reference_of(judge.instance.runner.creator), "fp64", keeps_casts=not undoing_casts)
    try:
        (errors,) = judge.oracle.distances([form], judge.view)
    except (UserError, Unsupported):
        return False
    return all(
        errors[check.tensor].rms <= max(check.limits.rms / 100, _FLOAT64_GAINS * _error(judge, called, check).rms)
        for check in failed
        if check.limits
    )
