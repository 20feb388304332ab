"""A family's true results for one case, and how far honest code strays from them. Computed once for all runners."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..._unsupported import Unsupported
from ...factory._bundle import is_floating, widened
from ...factory._case import DTYPES, ROUNDOFF, Case
from ...factory._family import Family, Reference, Tensors
from ...factory._regimes import Regime, other_values, shrunk
from .._core.contexts import tf32_switches
from .._core.errors import ReferenceFailed, Unverifiable, UserError, describe, is_out_of_memory
from .._core.outcome import GRADIENT, Norms
from .arithmetic import in_float64, summing_in_order, truncating_products
from .score import Exact, distance, norms

DEFAULT = Regime("default")
_RESIDUE = 1e-12  # of a sum that cancels in float64, as a share of the largest gradient
_WITHOUT_CASTS: WeakKeyDictionary[Family, set[object]] = WeakKeyDictionary()  # references, with their options
Distances = dict[str, Norms]
# Goes around work that is no runner's own, so that none is blamed for it.
SharedWork = Callable[[], AbstractContextManager[object]]


class View(NamedTuple):
    """What is asked of a runner."""

    omits: tuple[str, ...]
    gradients: bool


class Form(NamedTuple):
    """A yardstick, and the arithmetic that it runs in."""

    reference: Reference
    precision: str | None = None  # as RNNRunner's; None is the tensors' own
    truncates: bool = False
    sums_in_order: bool = False
    keeps_casts: bool = False  # in fp64


@dataclass(frozen=True)
class Truth:
    exact: dict[str, Exact]  # outputs, then gradients
    outputs: tuple[str, ...]
    unconnected: frozenset[str] = frozenset()  # outputs that carry no gradient


class Oracle:
    def __init__(
        self, family: Family, case: Case, regime: Regime = DEFAULT, shared_work: SharedWork = nullcontext
    ) -> None:
        self.family, self.case, self.regime, self._shared_work = family, case, regime, shared_work
        self._redrawn: Callable[[Tensors], Tensors] = lambda tensors: tensors
        self.cotangents: Tensors = {}
        self._constants: Tensors = {}
        self._truths: dict[View, Truth] = {}
        self._distances: dict[tuple[int, Form, View], Distances] = {}

    @cached_property
    def tensors(self) -> Tensors:
        """The seeded values, which every creator must start from, as the regime changes them."""
        with self._running_reference():
            self.case.reseed()
            tensors = {name: tensor.detach() for name, tensor in self.family.draw(self.case).items()}
            changed = self.regime.values(tensors, self.case) if self.regime.values else {}
            return self._redrawn(tensors | {name: x.to(tensors[name].dtype) for name, x in changed.items()})

    def given(self, constants: Tensors) -> "Oracle":
        """The same, with further tensors for the reference that have no gradient."""
        oracle = Oracle(self.family, self.case, self.regime, self._shared_work)
        oracle._constants = constants
        return oracle

    def redrawn(self, number: int, precision: str | None) -> "Oracle":
        """Values moved by a few roundings: the results hardly change, and every rounding error is drawn anew."""
        oracle, by = self.given(self._constants), 8 * ROUNDOFF.get(precision or self.case.precision, ROUNDOFF["fp32"])
        oracle._redrawn = lambda tensors: tensors | shrunk(tensors, by, 1000 * number)
        return oracle

    @cached_property
    def unchanged(self) -> "Oracle":
        """For the seeded values, with this regime's gradients."""
        return Oracle(self.family, self.case, replace(self.regime, values=None), self._shared_work)

    @cached_property
    def ignores_modes(self) -> bool:
        """Whether the reference gives the same outputs in eval mode without gradients as it does in training."""
        serving = replace(self.case, options={**self.case.options, "training": False})
        leaves = {name: x.detach().requires_grad_(is_floating(x)) for name, x in self.tensors.items()}
        with suppress(UserError, Unsupported), self._running_reference():
            with torch.no_grad():
                served = self.family.reference(self.tensors, serving)
            with torch.enable_grad():
                trained = {name: y.detach() for name, y in self.family.reference(leaves, self.case).items()}
            return all(distance(served[name], y).rms <= 2**-21 * norms(y).rms for name, y in trained.items())
        return False

    def depends_on_scale(self) -> bool:
        """Whether `other_values` of every input and parameter change the outputs."""
        others = {name: other_values(x) for name, x in self.tensors.items()}
        with self._running_reference(), torch.no_grad():
            before, after = (self.family.reference(tensors, self.case) for tensors in (self.tensors, others))
        return any(distance(after[name], y).rms > 0.1 * norms(y).rms for name, y in before.items())

    def disagreement(self, yardstick: Reference) -> tuple[str, float]:
        """The tensor in which it differs most from the reference when both run in float64, and the relative RMS."""
        view = View((), any(map(is_floating, self.tensors.values())))
        exact = self.truth(view).exact
        errors = self._measure(self._evaluate(Form(yardstick, "fp64"), view)[0], view)
        shares = {name: errors[name].rms / one.signal.rms for name, one in exact.items() if one.signal.rms}
        return max(shares.items(), key=lambda item: item[1], default=("", 0))

    def truth(self, view: View, precision: str | None = None) -> Truth:
        """A yardstick runs first, for the dtypes. `precision` says which one will be wanted anyway."""
        if view not in self._truths:
            form = Form(self.family.reference, "tf32" if precision == "tf32" else None)
            results, unconnected = self._evaluate(form, view)
            wide, _ = self._evaluate(Form(form.reference, "fp64"), view)
            exact = {
                name: Exact.of(wide[name], result.dtype, not name.startswith(GRADIENT))
                for name, result in results.items()
            }
            outputs = tuple(name for name in exact if not name.startswith(GRADIENT))
            self._truths[view] = Truth(_with_scales_for_zeros(exact, results), outputs, unconnected)
            self._distances[0, form, view] = self._measure(results, view)
        return self._truths[view]

    def distances(self, forms: Sequence[Form], view: View, redraw: int = 0) -> list[Distances]:
        missing = [form for form in forms if (redraw, form, view) not in self._distances]
        if missing and redraw:
            found = self.redrawn(redraw, missing[0].precision).distances(missing, view)
            self._distances |= {(redraw, form, view): one for form, one in zip(missing, found, strict=True)}
        elif missing:
            self.truth(view, missing[0].precision)
            for form in missing:
                if (0, form, view) not in self._distances:
                    self._distances[0, form, view] = self._measure(self._evaluate(form, view)[0], view)
        return [self._distances[redraw, form, view] for form in forms]

    def _measure(self, results: Tensors, view: View) -> Distances:
        exact = self._truths[view].exact
        if [x.shape for x in results.values()] != [one.value.shape for one in exact.values()]:
            raise ReferenceFailed("a yardstick's outputs differ from the reference's in number or shape")
        return {name: norms(one.error_of(x)) for (name, one), x in zip(exact.items(), results.values(), strict=True)}

    def _evaluate(self, form: Form, view: View) -> tuple[Tensors, frozenset[str]]:
        tensors = {name: _in_precision(x, form.precision) for name, x in self.tensors.items()}
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if view.gradients and is_floating(x)}
        arithmetic: Callable[[], AbstractContextManager[None]]
        arithmetic = truncating_products if form.truncates else summing_in_order if form.sums_in_order else nullcontext
        casts: list[object] = []
        known = _WITHOUT_CASTS.setdefault(self.family, set())
        key = form.reference, repr(self.case.options)
        may_cast = self.family.may_cast or form.reference is not self.family.reference
        if is_watched := form.precision == "fp64" and may_cast and not form.keeps_casts:
            arithmetic = partial(in_float64, None if key in known else casts)
        is_lowered = form.precision in ("fp16", "bf16")
        hint = f"; it ran in the declared {form.precision}, so pass what it closes over as inputs" if is_lowered else ""
        with self._running_reference(hint), tf32_switches(form.precision == "tf32"):
            with torch.set_grad_enabled(view.gradients), arithmetic():
                outputs = form.reference(tensors | leaves | self._constants, self.case)
            if not isinstance(outputs, dict) or not outputs or not all(isinstance(y, Tensor) for y in outputs.values()):
                raise ReferenceFailed(f"the reference of {self.family.name} returned no tensors by name")
            self.cotangents = self.cotangents or self._draw_cotangents(outputs)
            # A yardstick need not know the reference's names.
            outputs = dict(zip(self.cotangents, outputs.values(), strict=False))
            results = {name: y.detach() for name, y in outputs.items() if name not in view.omits}
            attached = {name: outputs[name] for name in results if outputs[name].requires_grad}
            unconnected = results.keys() - attached.keys()
            if attached and leaves:
                cotangents = [self.cotangents[name].to(y.dtype) for name, y in attached.items()]
                with arithmetic():
                    grads = torch.autograd.grad([*attached.values()], [*leaves.values()], cotangents, allow_unused=True)
                for (name, x), grad in zip(leaves.items(), grads, strict=True):
                    results[GRADIENT + name] = torch.zeros_like(x) if grad is None else grad.to_dense()
        if is_watched and view.gradients and not casts:
            known.add(key)
        return results, frozenset(unconnected)

    def _draw_cotangents(self, outputs: Tensors) -> Tensors:
        scale = self.regime.gradient_scale
        scale = math.copysign(1, scale) if self.case.dtype == torch.float16 else scale
        cotangents: Tensors = {}
        for name, y in outputs.items():
            # Another seed than the data's, or the first cotangent would equal the first input.
            generator = torch.Generator(y.device).manual_seed(((self.case.seed or 0) ^ 0x5EED) + len(cotangents))
            drawn = torch.complex64 if y.is_complex() else torch.float32
            values = torch.randn(y.shape, generator=generator, dtype=drawn, device=y.device)
            cotangents[name] = values.mul_(scale).to(y.dtype)
        return self._redrawn(cotangents)

    @contextmanager
    def _running_reference(self, hint: str = "") -> Iterator[None]:
        try:
            with self._shared_work():
                yield
        except (Unsupported, UserError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise Unverifiable("the float64 oracle or a yardstick does not fit in memory") from error
            raise ReferenceFailed(f"the reference or a yardstick raised {describe(error)}{hint}") from error


class Oracles:
    """One for each distinct set of sizes and values."""

    def __init__(self, family: Family, shared_work: SharedWork = nullcontext) -> None:
        self.family, self._shared_work = family, shared_work
        self._known: dict[object, Oracle] = {}

    def get(self, case: Case, regime: Regime = DEFAULT) -> Oracle:
        key = repr(case), regime.values, regime.gradient_scale, regime.inferred
        return self._known.setdefault(key, Oracle(self.family, case, regime, self._shared_work))


def _in_precision(x: Tensor, precision: str | None) -> Tensor:
    if precision == "fp64":
        return widened(x)
    return x.to(DTYPES[precision]) if precision and x.is_floating_point() and x.itemsize > 2 else x


def _with_scales_for_zeros(exact: dict[str, Exact], rounded: Tensors) -> dict[str, Exact]:
    """Honest code may find a zero gradient as a difference, which leaves a rounding error of the others' size."""
    gradients = {name: one.signal for name, one in exact.items() if name.startswith(GRADIENT)}
    largest = max((signal.max for signal in gradients.values()), default=0)

    def is_zero(name: str) -> bool:
        """The oracle may find it as a difference too, as for a bias before a norm. A real value survives rounding."""
        size = gradients[name].max
        return not size or (size < _RESIDUE * largest and norms(rounded[name]).max > size / math.sqrt(_RESIDUE))

    zeros = list(filter(is_zero, gradients))
    others = sorted(gradients.keys() - zeros, key=lambda name: (gradients[name], name))
    if not others:
        return exact
    usual = others[(len(others) - 1) // 2]
    like_usual = partial(replace, signal=gradients[usual], scale_of=usual)
    return exact | {name: like_usual(exact[name], cancels=bool(gradients[name].max)) for name in zeros}
