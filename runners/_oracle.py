"""A family's true results for one case, and how far honest code strays from them. Computed once for all runners."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ..factory._case import Case
from ..factory._family import Family, Reference, Tensors
from ._contexts import tf32_switches
from ._runner import Instance, is_floating
from ._score import Norms, distance, widened


def gradient_name(name: str) -> str:
    return f"grad {name}"


@dataclass(frozen=True)
class Expectation:
    values: Tensors  # outputs and gradients in float64
    dtypes: dict[str, torch.dtype]
    yardsticks: list[dict[str, Norms]]
    tf32: bool


class Oracle:
    def __init__(self, family: Family, case: Case) -> None:
        self.family, self.case = family, case
        self._cotangents: Tensors = {}
        self._exact: dict[object, Tensors] = {}
        self._yardsticks: dict[object, dict[str, Norms]] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    @cached_property
    def tensors(self) -> Tensors:
        return {name: tensor.detach() for name, tensor in self.family.draw(self.case).items()}

    def cotangent(self, name: str) -> Tensor:
        """The random gradient that goes into an output."""
        return self._cotangents[name]

    def expect(self, instance: Instance, gradients: bool) -> Expectation:
        runner = instance.runner
        view = runner.layout.omits, gradients
        tf32 = self.case.tf32 and runner.uses_tf32
        references = self.family.reference, *instance.yardsticks()
        for reference in references:
            if (reference, tf32, view) in self._yardsticks:
                continue
            with tf32_switches(tf32):
                results = self._evaluate(reference, self.tensors, *view)
            self._dtypes = {name: result.dtype for name, result in results.items()} | self._dtypes
            # This follows a yardstick, because the cotangents must be rounded to the outputs' own dtypes.
            if view not in self._exact:
                wide = {name: widened(x) if is_floating(x) else x for name, x in self.tensors.items()}
                self._exact[view] = self._evaluate(self.family.reference, wide, *view)
            exact = self._exact[view]
            self._yardsticks[reference, tf32, view] = {name: distance(results[name], exact[name]) for name in exact}
        yardsticks = [self._yardsticks[reference, tf32, view] for reference in references]
        return Expectation(self._exact[view], self._dtypes, yardsticks, tf32)

    def _evaluate(self, reference: Reference, tensors: Tensors, omits: tuple[str, ...], gradients: bool) -> Tensors:
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items() if gradients and is_floating(x)}
        with torch.set_grad_enabled(gradients):
            outputs = reference(tensors | leaves, self.case)
        if not self._cotangents:
            self._draw_cotangents(outputs)
        outputs = {name: y for name, y in outputs.items() if name not in omits}
        results = {name: y.detach() for name, y in outputs.items()}
        if gradients:
            cotangents = [self._cotangents[name].to(y.dtype) for name, y in outputs.items()]
            grads = torch.autograd.grad(list(outputs.values()), list(leaves.values()), cotangents)
            results |= {gradient_name(name): grad for name, grad in zip(leaves, grads, strict=True)}
        return results

    def _draw_cotangents(self, outputs: Tensors) -> None:
        # Another seed than the data's, or the first cotangent would equal the first input.
        generator = torch.Generator(self.case.device).manual_seed((self.case.seed or 0) ^ 0x5EED)
        for name, y in outputs.items():
            drawn = torch.complex64 if y.is_complex() else torch.float32
            self._cotangents[name] = torch.randn(y.shape, generator=generator, dtype=drawn, device=y.device).to(y.dtype)
