"""`verify`, `assert_matches` and `benchmark`, for any functions or modules."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral
from typing import Any

import pandas as pd
import torch

from .._values import unknown_name
from ..factory._bundle import ModelDef
from ..factory._case import SIZES, Case
from ._core.comparison import Comparison, build, running
from ._core.errors import UserError, called_from, describe, is_out_of_memory
from ._core.outcome import Check, Outcome
from ._core.switches import isolated
from ._data.frames import result_frame
from ._output.verdicts import VERDICTS, check_frame, check_table
from ._select.callables import closed_over, comparisons_of, has_other_values
from ._select.copying import Function
from ._select.registry import nn_runners
from ._select.selection import select
from ._timing.benchmark import benchmark_together
from ._timing.rounds import Sampling
from ._verify.oracle import Oracles
from ._verify.trials import Scope, check_regime_names
from ._verify.verdict import verify_all, verify_runner

# In float64, a yardstick may differ from the reference by this much: an approximation, but not another function.
_SAME_FUNCTION = 1e-3
_COPIED = "it was given the reference's parameter values, as its own differ"


@dataclass(frozen=True, repr=False)
class Verdict:
    status: str  # pass, fail or inconclusive
    frame: pd.DataFrame = field(compare=False)  # a row for each regime and tensor
    report: str

    @property
    def passed(self) -> bool:
        return self.status == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.report


def verify(
    candidate: Function,
    reference: Function,
    inputs: object,
    *,
    precision: str | None = None,
    yardsticks: Iterable[Function] = (),
    time_axis: int | None = None,
    regime: str | None = None,
    domains: Mapping[Any, str | None] | None = None,
) -> Verdict:
    """Judges the candidate's outputs and gradients against the reference's in float64.

    `precision` declares "tf32", "fp16" or "bf16" arithmetic inside; `yardsticks` are further honest forms of the
    candidate's algorithm. With `time_axis`, a failure names its first wrong step. `regime` runs just that one.
    `domains` maps an input's position or name to "gate", "log_gate", "unit", "positive" or "real", or to None to leave
    its range alone. Those of other inputs are inferred, unless it is empty.
    """
    with _apart_from_the_caller():
        functions = {"reference": reference, "candidate": candidate}
        comparison, of_buffers = comparisons_of(functions, inputs, precision, yardsticks, time_axis, domains)
        scope = Scope(regimes=(regime,) if regime else ())
        check_regime_names(scope.regimes, [comparison.family])
        oracles, outcome = Oracles(comparison.family), Outcome(comparison.runners[1])
        outcome.notes += _notes(candidate, reference)
        with running(comparison):
            _check_yardsticks(comparison, oracles)
            try:
                verify_runner(build(outcome.runner, comparison), comparison, oracles, outcome, scope)
            except UserError:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                outcome.record_checks([Check("the call", "fail", note=f"raises {describe(error)}")])
        if regime in (None, "default"):
            _check_buffers(of_buffers, [outcome])
    report = check_table(outcome, lambda regime: f"pass regime={regime!r}")
    return Verdict(VERDICTS.get(outcome.status, "inconclusive"), check_frame([(comparison, [outcome])]), report)


def assert_matches(
    candidate: Function,
    reference: Function,
    inputs: object,
    *,
    precision: str | None = None,
    yardsticks: Iterable[Function] = (),
    time_axis: int | None = None,
    regime: str | None = None,
    domains: Mapping[Any, str | None] | None = None,
) -> None:
    """As `verify`. Any verdict but pass raises AssertionError with the table."""
    __tracebackhide__ = True
    verdict = verify(
        candidate,
        reference,
        inputs,
        precision=precision,
        yardsticks=yardsticks,
        time_axis=time_axis,
        regime=regime,
        domains=domains,
    )
    if not verdict.passed:
        raise AssertionError(f"\n{verdict.report}")


def benchmark(
    functions: Mapping[str, Function],
    inputs: object,
    *,
    precision: str | None = None,
    yardsticks: Iterable[Function] = (),
    inference: bool = False,
    nloops: int | None = None,
    warmup: int = Sampling.warmup,
    budget: float = Sampling.budget,
    versus: str | None = None,
    verify: bool = True,
    sizes: Mapping[str, int] | None = None,
    domains: Mapping[Any, str | None] | None = None,
) -> pd.DataFrame:
    """Verifies, then times, as `python -m fastrnn.bench` does. The first function is the control and the reference.

    Speedups are over `versus`, which is one of the functions, or a runner that is built at `sizes`. Those also fill the
    size columns. Without `verify`, the functions need share only their inputs. `domains` is as in `verify`.
    """
    if not isinstance(functions, Mapping) or not functions or not all(isinstance(name, str) for name in functions):
        raise TypeError(f"expected a dict from names to functions, with the control first{called_from()}")
    if not isinstance(sizes := {} if sizes is None else sizes, Mapping):
        raise TypeError(
            f"sizes is a {type(sizes).__name__}; expected a dict such as {{'seqLength': 100}}{called_from()}"
        )
    if unknown := [name for name in sizes if name not in SIZES]:
        raise ValueError(f"{unknown_name('size', str(unknown[0]), SIZES)}{called_from()}")
    for name, count in {"nloops": 1 if nloops is None else nloops, "warmup": warmup, **sizes}.items():
        least = 0 if name == "warmup" else 1
        if not isinstance(count, Integral) or int(count) < least:
            raise ValueError(f"{name} is {count!r}; expected a whole number of at least {least}{called_from()}")
    if not 0 < budget < float("inf"):
        raise ValueError(f"budget is {budget!r}; expected a number of seconds above 0{called_from()}")
    with _apart_from_the_caller(), isolated():
        if verify:
            comparison, of_buffers = comparisons_of(functions, inputs, precision, yardsticks, domains=domains)
            with running(comparison):
                _check_yardsticks(comparison, Oracles(comparison.family))
        else:
            comparison, of_buffers = _unverified_comparison(functions, inputs, precision), None
        group = [replace(comparison, versus=versus)]
        if versus is not None and versus not in functions:
            group.append(_comparison_for(versus, functions, sizes, comparison.case))
        results = benchmark_together(group, Sampling(warmup, nloops, budget), inference, verify)
        _check_buffers(of_buffers, results[0][1])
    for outcome, function in zip(results[0][1], functions.values(), strict=True):
        outcome.notes += _notes(function, functions[comparison.control.name] if verify else function)
        if precision not in (None, comparison.case.precision):
            outcome.notes.append(f"declared precision {precision}")
    frame = result_frame(results, inference)
    for size, count in sizes.items():
        frame.loc[frame["name"].isin(list(functions)), size] = int(count)
    return frame


def _unverified_comparison(functions: Mapping[str, Function], inputs: object, precision: str | None) -> Comparison:
    """Each function keeps its own parameters, in their own dtype."""

    def creator(alone: Comparison, **keywords: Any) -> ModelDef:
        return alone.control.creator(**keywords | {"dtype": alone.case.dtype})

    singles = [comparisons_of({name: function}, inputs, precision, ())[0] for name, function in functions.items()]
    return replace(singles[0], runners=[replace(one.control, creator=partial(creator, one)) for one in singles])


def _comparison_for(versus: str, functions: Mapping[str, Function], sizes: Mapping[str, int], case: Case) -> Comparison:
    """For a runner of the commands. No size that would change its time is guessed."""
    if versus not in nn_runners:
        raise ValueError(f"versus: {unknown_name('runner', str(versus), [*functions, *nn_runners])}{called_from()}")
    if missing := [size for size in nn_runners[versus].family.sizes if size not in (*sizes, "numLayers")]:
        raise ValueError(f"versus={versus!r} needs sizes for {', '.join(missing)}{called_from()}")
    counts: dict[str, Any] = {size: int(count) for size, count in sizes.items()}
    (comparison,) = select([], [], [versus], [], replace(case, **counts), versus)
    return comparison


def _notes(function: Function, reference: Function) -> list[str]:
    notes = [_COPIED] if has_other_values(function, reference) else []
    if names := closed_over(function):
        notes.append(f"the gradients of {', '.join(names)} are neither checked nor timed, as it only closes over them")
    return notes


def _check_buffers(comparison: Comparison | None, outcomes: list[Outcome]) -> None:
    """Adds what one call leaves in the buffers, such as running statistics, to the verdicts."""
    if comparison is None:
        return
    found = {one.runner.name: one for one in verify_all(comparison, Scope(gradients=False, regimes=("default",)))}
    for outcome in outcomes:
        if outcome.status in ("ok", "inconclusive"):
            own = found[outcome.runner.name]
            outcome.record_checks(
                [replace(one, tensor=one.tensor.replace("output", "buffer", 1)) for one in own.checks]
            )
            if not own.checks:
                outcome.notes.append(f"its buffers are not checked: {'; '.join(own.notes)}")


def _check_yardsticks(comparison: Comparison, oracles: Oracles) -> None:
    """A wrong one, such as the candidate itself, would excuse the same fault in the candidate."""
    for place, yardstick in enumerate(comparison.family.yardsticks):
        name, error = oracles.get(comparison.case).disagreement(yardstick)
        if error > _SAME_FUNCTION:
            raise UserError(
                f"yardsticks[{place}] is not the reference's function: even in float64, its {name} is off by "
                f"{error:.1e}{called_from()}"
            )


@contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    # Seeding reaches every GPU, even before CUDA has started.
    devices = range(torch.cuda.device_count()) if torch.cuda.is_available() else []
    with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices):
        yield
