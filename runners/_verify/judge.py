"""Scores the results of a runner's calls against one oracle."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from ...factory._case import ROUNDOFF
from .._core.outcome import Check
from .._core.runner import Instance
from .inputs import assign, restoring
from .oracle import GRADIENT, Distances, Form, Oracle, View
from .score import by_step, locate, norms, score
from .trials import Call, Trial, call

# One run of a yardstick shows its typical error only on many elements. On a few, it may be nearly exact by luck.
_FEW_ELEMENTS = 64
_REDRAWS_FOR_FEW, _REDRAWS_FOR_MANY = 12, 2
_NEAR_MISS = 4  # times the allowed error


class Judge:
    def __init__(self, instance: Instance, oracle: Oracle, gradients: bool, steps: bool = False) -> None:
        """With `steps`, checks carry their error at each time step."""
        self.instance, self.oracle, self._steps = instance, oracle, steps
        runner, case = instance.runner, instance.case
        self._view = View(runner.layout.omits, gradients)
        own = "tf32" if case.tf32 and runner.uses_tf32 else "fp32" if case.tf32 else case.precision
        is_lower = ROUNDOFF.get(runner.precision or "", 0) > ROUNDOFF.get(own, 0)
        self._precision = runner.precision if is_lower else "tf32" if own == "tf32" else None
        self._roundoff = ROUNDOFF.get(self._precision or own, 0)
        self.truth = oracle.truth(self._view, self._precision)

    @cached_property
    def forms(self) -> list[Form]:
        references = dict.fromkeys([self.oracle.family.reference, *self.instance.yardsticks()])
        forms = [Form(reference, self._precision) for reference in references]
        if self._precision == "tf32" and (self.instance.runner.truncates or self.instance.runner.precision):
            forms.append(forms[0]._replace(truncates=True))
        return forms

    @cached_property
    def _axes(self) -> Mapping[str, int]:
        return self.oracle.family.axes(self.instance.case)

    def yardsticks(self) -> list[Distances]:
        return self.oracle.distances(self.forms, self._view)

    def cancelling(self) -> list[int]:
        """The places of the leaves whose gradients cancel to zero, where the layout leaves them in order."""
        gradients = [one for name, one in self.truth.exact.items() if name.startswith(GRADIENT)]
        if [one.value.shape for one in gradients] != [leaf.shape for leaf in self.instance.leaves]:
            return []
        return [place for place, one in enumerate(gradients) if one.cancels]

    def call(self, trial: Trial) -> Call:
        return call(self.instance, self.oracle, self.truth, trial)

    def checks(self, called: Call, noise: Distances | None = None) -> list[Check]:
        """One for each output and gradient. `noise` is one more yardstick."""
        yardsticks = [*self.yardsticks(), *filter(None, [noise])]
        checks = {name: self._check(name, called, yardsticks) for name in self.truth.exact}
        for redraw in range(1, _REDRAWS_FOR_FEW + 1):
            failed = [check for check in checks.values() if check.verdict == "fail"]
            if not failed or not all(self._may_be_unlucky(check, redraw) for check in failed):
                break
            yardsticks += self.oracle.distances(self.forms, self._view, redraw)
            checks |= {check.tensor: self._check(check.tensor, called, yardsticks) for check in failed}
        return [self._located(check, called) for check in checks.values()]

    def own_noise(self, called: Call) -> Distances:
        """Rounding errors change with any change of the values, while a fault's error hardly does."""
        nearby = self.oracle.redrawn(1, "tf32")
        truth = nearby.truth(self._view)
        with restoring(self.instance):
            assign(self.instance, nearby.tensors)
            results = call(self.instance, nearby, truth, Trial()).results
        return {
            name: norms(exact.error_of(called.results[name]) - truth.exact[name].error_of(results[name]))
            for name, exact in self.truth.exact.items()
        }

    def _check(self, name: str, called: Call, yardsticks: list[Distances]) -> Check:
        if name in called.faults or name not in called.results:
            return Check(name, "fail", note=called.faults.get(name, "could not be taken from these outputs"))
        exact = self.truth.exact[name]
        honest = [distances[source] for distances in yardsticks for source in {name, exact.scale_of or name}]
        return score(name, called.results[name], exact, honest, self._roundoff)

    def _may_be_unlucky(self, check: Check, redraw: int) -> bool:
        if check.error is None or not check.allowed:
            return False
        if self.truth.exact[check.tensor].value.numel() < _FEW_ELEMENTS:
            return check.excess <= _NEAR_MISS**4
        return redraw <= _REDRAWS_FOR_MANY and check.excess <= _NEAR_MISS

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
