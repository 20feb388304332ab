"""The functions and output formats of PyTorch's fastrnns."""

import json
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..factory import varlen_lstm_creator, varlen_pytorch_lstm_creator
from ..factory._bundle import Creator
from ..factory._case import Case
from ._core.comparison import Comparison, build, running
from ._core.contexts import on_device
from ._core.outcome import GRADIENT, Outcome, Samples
from ._core.runner import Instance, RNNRunner
from ._data.frames import Results
from ._output.verdicts import check_table
from ._select.registry import nn_runners
from ._select.selection import in_family_of, with_own_family
from ._timing.clocks import wall_clock
from ._verify.oracle import Oracles
from ._verify.trials import Scope
from ._verify.verdict import verify_runner


class BenchResult(NamedTuple):
    """Milliseconds on the wall clock. What was not measured is None."""

    name: str
    avg_fwd: float | None
    std_fwd: float | None
    info_fwd: Tensor
    avg_bwd: float | None
    std_bwd: float | None
    info_bwd: Tensor


def trainbench(
    name: str,
    rnn_creator: Creator | None = None,
    nloops: int = 100,
    warmup: int = 10,
    seqLength: int = 100,
    numLayers: int = 1,
    inputSize: int = 512,
    hiddenSize: int = 512,
    miniBatch: int = 64,
    device: str | torch.device | None = None,
    seed: int | None = None,
    *,
    creator: Creator | None = None,
    **keywords: Any,
) -> BenchResult:
    """Times one creator, unverified, under the caller's own TF32 switches. `rnn_creator` is fastrnns' name for it."""
    creator = creator or rnn_creator
    if creator is None:
        raise TypeError("trainbench needs a creator")
    if nloops < 1 or warmup < 0:
        raise ValueError(f"expected nloops >= 1 and warmup >= 0, got {nloops} and {warmup}")
    sizes = {"seqLength": seqLength, "numLayers": numLayers, "inputSize": inputSize, "hiddenSize": hiddenSize}
    case = Case.of(**sizes, miniBatch=miniBatch, device=device, seed=seed, **keywords)
    with on_device(case):
        sample = wall_clock(Instance(RNNRunner(name, creator), case), inference=False)
        taken = [sample() for _ in range(warmup + nloops)][warmup:]
    return _summary(name, {phase: [times[phase] for times in taken] for phase in taken[0]})


def test_rnns(
    experim_creator: Creator,
    control_creator: Creator,
    check_grad: bool = True,
    verbose: bool = False,
    seqLength: int = 100,
    numLayers: int = 1,
    inputSize: int = 512,
    hiddenSize: int = 512,
    miniBatch: int = 64,
    device: str | torch.device | None = None,
    seed: int = 17,
    **keywords: Any,
) -> None:
    """Raises AssertionError unless both creators start from equal values and match their family's oracle.

    A creator that no runner has is taken to be laid out as the other one is. If neither has a runner and the control
    is no LSTM, the control in float64 is the oracle.
    """
    sizes = {"seqLength": seqLength, "numLayers": numLayers, "inputSize": inputSize, "hiddenSize": hiddenSize}
    case = Case.of(**sizes, miniBatch=miniBatch, device=device, seed=17 if seed is None else seed, **keywords)
    control, experiment = _registered(control_creator), _registered(experim_creator)
    known = control or experiment or nn_runners["cudnn"]
    model = replace(known, yardsticks=None, yardsticks_for=None, unverifiable=None)
    runners = [
        replace(control or model, name="control", creator=control_creator),
        replace(experiment or model, name="experiment", creator=experim_creator),
    ]
    outcomes = _checked(Comparison(runners, case), check_grad)
    if not (control or experiment) and _computes_something_else(outcomes[0]):
        print("control is no LSTM, so its own float64 results are the oracle")
        own = with_own_family(RNNRunner("control", control_creator))
        runners = [own, in_family_of(own, RNNRunner("experiment", experim_creator))]
        outcomes = _checked(Comparison(runners, case), check_grad)
    for outcome in outcomes:
        runner = outcome.runner
        if outcome.status == "wrong":
            raise AssertionError(
                f"{runner.name} does not match the {runner.family.name} oracle:\n{check_table(outcome)}"
            )
        if outcome.status == "unverified":
            raise AssertionError(f"{runner.name} cannot be verified: it is {runner.unverifiable}")
        if verbose or outcome.status != "ok":
            print(check_table(outcome))


def _computes_something_else(outcome: Outcome) -> bool:
    """An LSTM that fails only in a gradient, or only in a harder regime, is still an LSTM, and a wrong one."""
    return any(
        found.verdict == "fail" and found.regime == "default" and not found.tensor.startswith(GRADIENT)
        for found in outcome.checks
    )


def _checked(comparison: Comparison, check_grad: bool) -> list[Outcome]:
    """Up to the first that is wrong."""
    oracles, outcomes = Oracles(comparison.family), []
    with running(comparison):
        for runner in comparison.runners:
            outcomes.append(Outcome(runner))
            verify_runner(build(runner, comparison), comparison, oracles, outcomes[-1], Scope(check_grad))
            if outcomes[-1].status == "wrong":
                break
    return outcomes


def test_vl_py(**test_args: Any) -> None:
    """Checks the variable-length Python loop against cuDNN's packed LSTM."""
    test_rnns(varlen_lstm_creator, varlen_pytorch_lstm_creator, **test_args)


for _function in test_rnns, test_vl_py:
    _function.__dict__["__test__"] = False  # or pytest would collect them from users' test files


def assertEqual(tensor: Any, expected: Any, threshold: float = 0.001) -> None:
    """Tensors, or nested lists of them, have equal shapes and differ by at most `threshold`. NaN never passes."""
    if isinstance(tensor, list | tuple):
        if not isinstance(expected, list | tuple) or len(tensor) != len(expected):
            raise AssertionError(f"got a list of {len(tensor)} items, which is not what was expected")
        for pair in zip(tensor, expected, strict=True):
            assertEqual(*pair, threshold=threshold)
    else:
        torch.testing.assert_close(tensor, expected, rtol=0, atol=threshold, check_dtype=False)


def separated(results: Results, separator: str) -> str:
    """The seven columns of `trainbench`. As in fastrnns, the samples' columns say None."""

    def cell(value: object) -> str:
        if isinstance(value, str):
            return '"' + value.replace('"', '""') + '"' if separator and separator in value else value
        if isinstance(value, float):
            return f"{value:.4g}"
        # Between spaces, an empty cell would shift the ones after it.
        return "" if value is None and separator.strip(" ") else "None"

    rows = [_summary(o.runner.name, o.samples.get("wall", {})) for _, outcomes in results for o in outcomes]
    return "\n".join(separator.join(map(cell, row)) for row in [BenchResult._fields, *rows])


def as_json(results: Results, style: str) -> str:
    """oss is one line of means; pep is one line a sample. Both hold wall-clock milliseconds."""
    metrics: dict[str, dict[str, list[float]]] = {}
    for comparison, outcomes in results:
        group = comparison.family.group or comparison.family.name
        for outcome in outcomes:
            for phase, times in outcome.samples.get("wall", {}).items():
                if phase != "train":
                    metric = f"{group}-backward" if phase == "backward" else group
                    metrics.setdefault(metric, {})[outcome.runner.name] = times
    if style == "oss":
        return json.dumps(
            {metric: {name: sum(t) / len(t) for name, t in runners.items()} for metric, runners in metrics.items()}
        )
    return "\n".join(
        "Caffe2Observer " + json.dumps({"type": "NET", "metric": f"{metric}-{name}", "unit": "ms", "value": str(time)})
        for metric, runners in metrics.items()
        for name, times in runners.items()
        for time in times
    )


def _summary(name: str, samples: Samples) -> BenchResult:
    def columns(times: list[float]) -> tuple[float | None, float | None, Tensor]:
        info = torch.tensor(times, dtype=torch.float64, device="cpu")
        return info.mean().item() if times else None, info.std().item() if len(times) > 1 else None, info

    forward = samples.get("forward") or samples.get("inference", [])
    return BenchResult(name, *columns(forward), *columns(samples.get("backward", [])))


def _registered(creator: Creator) -> RNNRunner | None:
    """The runner with this creator, perhaps under other fixed arguments."""

    def bare(creator: Creator) -> Creator:
        return getattr(creator, "func", creator)

    return next((runner for runner in nn_runners.values() if bare(runner.creator) is bare(creator)), None)
