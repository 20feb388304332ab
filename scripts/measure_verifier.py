#!/usr/bin/env python3
"""Counts the planted faults that are caught and the honest variants that are rejected, beside two fixed tolerances."""

import argparse
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from fastrnn.factory import Case
from fastrnn.factory._bundle import tensors_in
from fastrnn.runners import RNNRunner, nn_runners
from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._verify.trials import Scope
from fastrnn.runners._verify.verdict import verify_all
from tests.planted import FAULTS, HONEST, case_of

TOLERANCES: dict[str, Callable[..., None]] = {
    "absolute 1e-3": partial(torch.testing.assert_close, rtol=0, atol=1e-3),
    "assert_close": torch.testing.assert_close,
}


def results_of(runner: RNNRunner, case: Case) -> list[torch.Tensor | None]:
    """One call, with a random gradient into every output."""
    instance = Instance(runner, case)
    outputs = tensors_in(instance.forward())
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator, dtype=y.dtype).to(y.device) for y in outputs]
    gradients = torch.autograd.grad(outputs, instance.leaves, cotangents, allow_unused=True) if outputs else ()
    return [*outputs, *gradients]


def rejects(tolerance: Callable[..., None], ours: object, controls: object) -> bool:
    try:
        tolerance(ours, controls)
    except (AssertionError, TypeError):
        return True
    return False


def trials(precision: str, seed: int, device: str, families: list[str]) -> Iterator[dict[str, Any]]:
    for group in dict.fromkeys(variant.group for variant in FAULTS if variant.family.name in families):
        variants = [variant for variant in FAULTS + HONEST if variant.group == group]
        case, control = case_of(precision, seed, device, **variants[0].keywords), variants[0].control
        runners = [variant.runner() for variant in variants]
        for variant, runner, outcome in zip(
            variants, runners, verify_all(Comparison(runners, case), Scope()), strict=True
        ):
            if outcome.status == "skipped":
                continue
            if outcome.status == "error":
                raise RuntimeError(f"{variant}: {outcome.traceback}")
            ours, controls = results_of(runner, case), results_of(nn_runners[control], case)
            yield {
                "dtype": precision,
                "variant": str(variant),
                "honest": variant.kind == "honest",
                "inconclusive": outcome.status == "inconclusive",
                "fastrnn": outcome.status == "wrong",
                **{name: rejects(tolerance, ours, controls) for name, tolerance in TOLERANCES.items()},
            }


def run(precision: str, seed: int, device: str, families: list[str]) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    return list(trials(precision, seed, device, families))


def table(frame: pd.DataFrame) -> str:
    rows = []
    for precision, of_dtype in frame.groupby("dtype", sort=False):
        faults, honest = of_dtype[~of_dtype["honest"]], of_dtype[of_dtype["honest"]]
        for check in "fastrnn", *TOLERANCES:
            caught = f"{faults[check].sum()} of {len(faults)} ({faults[check].mean():.1%})"
            rows.append([precision, check, caught, f"{honest[check].sum()} of {len(honest)}"])
    return pd.DataFrame(rows, columns=["dtype", "Check", "Faults caught", "Honest runs rejected"]).to_markdown(
        index=False
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["fp32", "fp16", "bf16"], choices=["fp32", "fp16", "bf16"])
    parser.add_argument("--seeds", type=int, default=5, help="how many, from 0 (default: %(default)s)")
    families = list(dict.fromkeys(variant.family.name for variant in FAULTS))
    parser.add_argument("--family", nargs="+", default=families, choices=families)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    flags = parser.parse_args()
    if flags.seeds < 1:
        parser.error("--seeds must be at least 1")
    with ProcessPoolExecutor(flags.processes, get_context("spawn")) as pool:
        runs = [
            pool.submit(run, dtype, seed, flags.device, flags.family)
            for dtype in flags.dtype
            for seed in range(flags.seeds)
        ]
        frame = pd.DataFrame([row for one in tqdm(runs, disable=None) for row in one.result()])
    faults, honest = (sum(one.family.name in flags.family for one in kind) for kind in (FAULTS, HONEST))
    print(f"{faults} faults and {honest} honest variants, {flags.seeds} seeds\n\n{table(frame)}\n")
    for title, chosen in (
        ("missed", ~frame["honest"] & ~frame["fastrnn"]),
        ("false alarm", frame["honest"] & frame["fastrnn"]),
        ("inconclusive", frame["inconclusive"]),
    ):
        for (precision, variant), count in frame[chosen].groupby(["dtype", "variant"]).size().items():
            print(f"{title}: {precision}, {variant}, {count} of {flags.seeds} seeds")
    return 0


if __name__ == "__main__":
    sys.exit(main())
