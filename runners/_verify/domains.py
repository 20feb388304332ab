"""Long-memory and saturated values for a function that fastrnn does not know, within each input's domain."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._values import unknown_name
from ...factory._bundle import is_floating, widened
from ...factory._case import Case
from ...factory._regimes import DOMAIN_REGIMES, DOMAINS, TINY, Tensors, has_unit_rows
from .._core.contents import held_tensors
from .._core.errors import UserError, called_from
from .._core.outcome import Check
from .._core.runner import Instance, RNNRunner
from .inputs import inputs_of
from .oracle import Oracle
from .trials import Trial

_SHIFT = 6.0  # A sigmoid of this remembers for 400 steps.
_NEARLY = 1 / 256
_LONGEST = 2048  # steps, for long memory


class DomainError(UserError):
    """What `domains` declares does not fit the inputs."""


def with_domain_trials(trials: list[Trial], runner: RNNRunner) -> list[Trial]:
    """A family that was written out gets them too, if the runner declares domains and it has none of its own."""
    names = {trial.regime.name for trial in trials}
    return [Trial(regime) for regime in DOMAIN_REGIMES if runner.domains and regime.name not in names] + trials


def in_domains(trial: Trial, instance: Instance, oracle: Oracle, infers: bool) -> tuple[Trial, list[Check]]:
    """The trial with its values, unless it has none to change, and a skipped check for what it leaves untried."""
    regime, tensors = trial.regime, oracle.tensors
    declared = _declared(instance, tensors)
    if instance.runner.domains == {}:
        return trial, [Check("", "skipped", note="domains={} turns inference off", minor=True)]
    axes, inputs = oracle.family.axes(instance.case), {id(x) for x in inputs_of(instance)}
    inputs_by_name = {name: x for name, x in zip(tensors, instance.tensors, strict=False) if id(x) in inputs}
    inferred = {name: _inferred(tensors[name]) for name in inputs_by_name if name not in declared}
    domains = {name: domain for name, domain in (inferred | declared).items() if domain in _CHANGES[regime.name]}
    # --cell has no way to declare them.
    reasons, see = [], "" if instance.runner.cell else " (see domains=)"
    if unknown := [name for name, domain in inferred.items() if domain is None]:
        reasons.append(f"other values of {', '.join(unknown)}, whose domain is not plain{see}")
    if regime.name == "long_memory":
        # A gate that the function computes is held open through its inputs and biases. Its matrices stay as they are.
        per_step = axes or _like_the_first(inputs_by_name)
        domains = {name: one for name, one in domains.items() if one != "real" or name in per_step}
        domains |= {name: "real" for name, x in tensors.items() if _is_bias(x) and name not in declared | domains}
        if not {"gate", "log_gate"} & set(domains.values()):
            reasons.append(f"setting a gate directly, as no input looks like one{see}")
        if not axes and any(len(_long_axes(tensors[name])) == 2 for name in domains):
            reasons.append("time as the last of two axes (see time_axis=)")
    untried = [Check("", "skipped", note=", and ".join(reasons) or "no input has a range to move in", minor=True)]
    if not infers:
        domains, untried = {name: one for name, one in domains.items() if name in declared}, []
    if not domains:
        return trial, untried
    is_inferred = not domains.keys() <= declared.keys()
    values = _Values(regime.name, tuple(domains.items()), tuple(axes.items()))
    longer = regime.name == "long_memory" and "seqLength" in oracle.family.sizes
    sizes = {"seqLength": min(instance.case.seqLength, _LONGEST)} if longer else {}
    regime = replace(regime, values=values, sizes=sizes, inferred=is_inferred)
    advice = " (declare them with domains=, or pass domains={{}})" * bool(see)
    about = f"on values from inferred domains{advice}" * is_inferred
    return replace(trial, regime=regime, about=about, optional=is_inferred, minor=is_inferred), untried * bool(reasons)


@dataclass(frozen=True)
class _Values:
    """Equal ones share their oracle."""

    regime: str
    domains: tuple[tuple[str, str | None], ...]
    time_axes: tuple[tuple[str, int], ...]

    def __call__(self, tensors: Tensors, case: Case) -> Tensors:
        generator, changed = torch.Generator().manual_seed(case.seed or 0), {}
        for name, domain in self.domains:
            x = widened(tensors[name])
            change, axis = _CHANGES[self.regime][domain], dict(self.time_axes).get(name)
            may_be_any = self.regime == "long_memory" and axis is None and len(_long_axes(x)) > 2
            rank = _votes(x, generator) if may_be_any else _channel_ranks(x, axis, generator)
            new = x.sgn() * change(x.abs(), rank) if x.is_complex() and domain == "gate" else change(x, rank)
            # Zeros may be a mask or padding, except in a bias. A gate must not be rounded to 0 either.
            new = new.where((x != 0) | (x.ndim < 2 and domain == "real"), 0)
            least = torch.finfo(tensors[name].dtype).smallest_normal
            changed[name] = new.where(new.abs() >= least, x.sgn() * least) if domain in ("gate", "positive") else new
        return changed


def _channel_ranks(x: Tensor, time_axis: int | None, generator: torch.Generator) -> Tensor:
    """0, 1, 2, ... shuffled among the channels, and the same at every step. Without a time axis, along the last."""
    if time_axis is None:
        last = max((axis for axis, size in enumerate(x.shape) if size > 1 and (axis or x.ndim == 1)), default=None)
        shape = [size if axis == last else 1 for axis, size in enumerate(x.shape)]
    else:
        shape = [1 if axis == time_axis else size for axis, size in enumerate(x.shape)]
    return torch.randperm(math.prod(shape), generator=generator, device="cpu").view(shape).to(x.device)


def _votes(x: Tensor, generator: torch.Generator) -> Tensor:
    """0 or 1, by a majority of three axes. Whichever axis is time, some channels keep to 0 and some to 1."""
    shapes = ([size if axis == voter else 1 for axis, size in enumerate(x.shape)] for voter in _long_axes(x)[-3:])
    votes = (torch.randperm(max(shape), generator=generator, device="cpu").view(shape) % 2 for shape in shapes)
    return (sum(votes, torch.tensor(0, device="cpu")) // 2).to(x.device)


def _long_axes(x: Tensor) -> list[int]:
    return [axis for axis, size in enumerate(x.shape) if size > 1]


def _spread(rank: Tensor) -> Tensor:
    """From 1 down to nearly 0."""
    return 1 - rank.double() / rank.numel()


# What each regime does in each domain. Which end of a gate remembers is not known, so channels take turns at both.
_CHANGES: dict[str, dict[str | None, Callable[[Tensor, Tensor], Tensor]]] = {
    "long_memory": {
        "gate": lambda x, rank: torch.where(rank % 2 == 0, 1 - (1 - x) * _NEARLY, x * _NEARLY),
        "log_gate": lambda x, rank: x * _NEARLY,
        "positive": lambda x, rank: x * _NEARLY,  # as a step size or a rate of decay
        "real": lambda x, rank: x + _SHIFT * (1 - (2 * rank) % 3),
    },
    "saturated": {
        "gate": lambda x, rank: x * 1e-6 ** _spread(rank),
        "log_gate": lambda x, rank: x * (25 / x[x.isfinite()].mean().abs().clamp(1e-3, 25)) ** _spread(rank),
        "positive": lambda x, rank: x * 16,
        "real": lambda x, rank: x * 64,
    },
    "tiny": {"real": lambda x, rank: x * TINY},
}


def _holds(domain: str, x: Tensor) -> bool:
    if domain == "real":
        return True
    if domain == "unit":
        return has_unit_rows(x)
    if x.is_complex():
        return domain == "gate" and bool((x.abs() <= 1).all())
    return bool({"gate": (x >= 0) & (x <= 1), "log_gate": x <= 0, "positive": x > 0}[domain].all())


def _inferred(x: Tensor) -> str | None:
    """None for a constant or a mask."""
    values = (x.abs() if x.is_complex() else x).flatten()
    if x.numel() == 0 or bool(((values == values.min()) | (values == values.max())).all()):
        return None
    if has_unit_rows(x):
        return "unit"
    is_signed = x.is_complex() or bool((x < 0).any() and (x > 0).any())
    return next((domain for domain in ("gate", "log_gate") if _holds(domain, x)), "real" if is_signed else "positive")


def _is_bias(x: Tensor) -> bool:
    """Not a norm's gain, or anything else that keeps to one sign."""
    return x.ndim == 1 and x.is_floating_point() and bool((x < 0).any() == (x > 0).any())


def _like_the_first(inputs: Tensors) -> list[str]:
    """Where time axes are unknown, those that start with the same axis as the first input."""
    return [name for name, x in inputs.items() if x.shape[:1] == next(iter(inputs.values())).shape[:1]]


def _declared(instance: Instance, tensors: Tensors) -> dict[str, str | None]:
    """By the family's names. A position or a name covers every tensor inside that argument."""
    name_of = {id(x): name for name, x in zip(tensors, instance.tensors, strict=False)}
    declared: dict[str, str | None] = {}
    for key, domain in (instance.runner.domains or {}).items():
        if isinstance(key, int):
            arguments = list(instance.bundle.inputs)
            held = held_tensors(arguments[key], "").values() if -len(arguments) <= key < len(arguments) else ()
            names = [name_of[id(x)] for x in held if id(x) in name_of]
            cause = f"argument {key} holds no floating tensor (there are {len(arguments)}, counted from 0)"
        else:
            names = [name for name in tensors if name == key or name.startswith((f"{key}[", f"{key}."))]
            cause = f"{unknown_name('input', key, tensors)} (the reference names {', '.join(tensors)})"
        if not (names := [name for name in names if is_floating(tensors[name])]):
            raise DomainError(f"domains: {cause}{called_from()}")
        for name in names:
            if domain and not _holds(domain, tensors[name]):
                raise DomainError(
                    f"domains: {name} is declared {domain!r}, but is not {DOMAINS[domain]}{called_from()}"
                )
            if declared.setdefault(name, domain) != domain:
                raise DomainError(f"domains: {name} is declared {declared[name]!r} and {domain!r}{called_from()}")
    return declared
