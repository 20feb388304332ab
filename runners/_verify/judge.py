"""Scores the results of a runner's calls against one oracle."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ...factory._case import ROUNDOFF
from ...factory._regimes import Tensors
from .._core.outcome import GRADIENT, Check
from .._core.runner import Instance
from .calls import Call, call
from .oracle import Distances, Form, Oracle, View
from .rounding import explained
from .score import by_step, locate, score
from .trials import PLAIN, Trial

# One run of a yardstick shows its typical error only on many elements. On a few, it may be nearly exact by luck.
_FEW_ELEMENTS = 64
_REDRAWS_FOR_FEW, _REDRAWS_FOR_MANY = 12, 2
_NEAR_MISS = 4  # times the allowed error


class Judge:
    def __init__(self, instance: Instance, oracle: Oracle, gradients: bool, steps: bool = False) -> None:
        """With `steps`, checks carry their error at each time step."""
        self.instance, self.oracle, self._steps = instance, oracle, steps
        runner, case = instance.runner, instance.case
        self.view = View(runner.layout.omits, gradients)
        own = "tf32" if case.tf32 and runner.uses_tf32 else "fp32" if case.tf32 else case.precision
        is_lower = ROUNDOFF.get(runner.precision or "", 0) > ROUNDOFF.get(own, 0)
        self.precision = runner.precision if is_lower else "tf32" if own == "tf32" else None
        self._roundoff = ROUNDOFF.get(self.precision or own, 0)
        self.is_fp32 = self._roundoff == ROUNDOFF["fp32"]
        self.truth = oracle.truth(self.view, self.precision)

    @cached_property
    def forms(self) -> list[Form]:
        references = dict.fromkeys([self.oracle.family.reference, *self.instance.yardsticks()])
        forms = [Form(reference, self.precision) for reference in references]
        if self.precision == "tf32" and (self.instance.runner.truncates or self.instance.runner.precision):
            forms.append(forms[0]._replace(truncates=True))
        return forms

    @cached_property
    def _axes(self) -> Mapping[str, int]:
        return self.oracle.family.axes(self.instance.case)

    def yardsticks(self) -> list[Distances]:
        return self.oracle.distances(self.forms, self.view)

    def cancelling(self) -> list[int]:
        """The places of the leaves whose gradients cancel to zero, where the layout leaves them in order."""
        gradients = [one for name, one in self.truth.exact.items() if name.startswith(GRADIENT)]
        if [one.value.shape for one in gradients] != [leaf.shape for leaf in self.instance.leaves]:
            return []
        return [place for place, one in enumerate(gradients) if one.cancels]

    def call(self, trial: Trial, cotangents: Tensors | None = None) -> Call:
        return call(self.instance, self.oracle, self.truth, trial, cotangents)

    def checks(self, called: Call) -> list[Check]:
        """One for each output and gradient."""
        return explained(self, called, self.scores(called))

    def scores(self, called: Call, noise: Distances | None = None) -> list[Check]:
        """Against the yardsticks alone. `noise` is one more of them."""
        yardsticks = [*self.yardsticks(), *filter(None, [noise])]
        checks = {
            name: self._check(name, called, yardsticks) for name in self.truth.exact if name not in called.unasked
        }
        for redraw in range(_REDRAWS_FOR_FEW + 1):
            failed = [check for check in checks.values() if check.verdict == "fail"]
            if not failed or not all(self._may_be_unlucky(check, redraw) for check in failed):
                break
            forms = [*self.forms * bool(redraw), *[self.forms[0]._replace(sums_in_order=True)] * self.is_fp32]
            yardsticks += self.oracle.distances(forms, self.view, redraw)
            checks |= {check.tensor: self._check(check.tensor, called, yardsticks) for check in failed}
        return [self._located(check, called) for check in checks.values()]

    def allowed(self, name: str) -> Check:
        """What a result without any error would get."""
        exact = self.truth.exact[name]
        return self._check(name, Call(PLAIN, {name: exact.value.to(exact.dtype)}), self.yardsticks())

    def _check(self, name: str, called: Call, yardsticks: list[Distances]) -> Check:
        if name in called.faults or name not in called.results:
            return Check(name, "fail", note=called.faults.get(name, "could not be taken from these outputs"))
        exact = self.truth.exact[name]
        honest = [distances[source] for distances in yardsticks for source in {name, exact.scale_of or name}]
        return score(name, called.results[name], exact, honest, self._roundoff)

    def _may_be_unlucky(self, check: Check, redraw: int) -> bool:
        if check.error is None or not check.allowed:
            return False
        is_few = self.truth.exact[check.tensor].value.numel() < _FEW_ELEMENTS
        if is_few or (redraw == 0 and self.is_fp32):
            return check.excess <= _NEAR_MISS**4
        # Saturated gates can leave only a few elements sensitive.
        redraws = _REDRAWS_FOR_MANY if check.excess > 2 else _REDRAWS_FOR_FEW // 2
        return check.excess <= _NEAR_MISS and redraw <= redraws

    def _located(self, check: Check, called: Call) -> Check:
        if check.limits is None or not (self._steps or check.verdict == "fail"):
            return check
        error = self.truth.exact[check.tensor].error_of(called.results[check.tensor])
        axis = self._axes.get(check.tensor.removeprefix(GRADIENT))
        return replace(
            check,
            place=locate(error, check.limits, axis) if check.verdict == "fail" else None,
            by_step=by_step(error, check.limits, axis) if self._steps and axis is not None and error.numel() else (),
        )
