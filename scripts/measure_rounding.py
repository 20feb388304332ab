#!/usr/bin/env python3
"""Verifies honest code at random sizes, seeds and dtypes, and counts the verdicts. It exits 1 if any fails."""

import argparse
import random
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import pandas as pd
import torch
from tqdm import tqdm

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import fastrnn
from fastrnn.factory._case import DTYPES
from fastrnn.runners import nn_runners
from fastrnn.runners._core.comparison import Comparison
from fastrnn.runners._output.verdicts import VERDICTS, verdict_text
from fastrnn.runners._verify.trials import Scope
from fastrnn.runners._verify.verdict import verify_all
from tests.planted import HONEST, case_of
from tests.planted.forms import FORMS

BUILT_IN = ["cudnn", "aten", "py", "gru_cudnn", "vl_cudnn", "py_layernorm", "hgru_naive", "hgru", "gla", "polynorm"]
BUILT_IN += ["fused", "gru_fused"]


def run(device: str, seed: int) -> dict[str, str]:
    warnings.filterwarnings("ignore", "None of the inputs have requires_grad")  # a checkpoint, with all frozen
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    draw = random.Random(seed)
    T, B, inputs, H = (round(most ** draw.random()) for most in (160, 8, 48, 48))
    precision = draw.choice(["fp32", "tf32" if device != "cpu" else "fp32", "fp16", "bf16"])
    if draw.random() < 0.7:
        form = draw.choice(list(FORMS))
        candidate, reference, makers = FORMS[form]
        tensors = [make(T, B, H + 1).to(device, DTYPES[precision]) for make in makers]
        verdict = fastrnn.verify(candidate, reference, tensors, precision=precision)
        status, text = verdict.status, verdict.report.partition("\ncandidate: ")[2]
    else:
        runner = draw.choice([*(variant.runner() for variant in HONEST), *map(nn_runners.get, BUILT_IN)])
        form, precision = f"{runner.family.name}: {runner.name}", "fp32" if runner.family.name == "scan" else precision
        case = case_of(precision, seed, device, seqLength=T, miniBatch=B, inputSize=inputs, hiddenSize=2 * H)
        (outcome,) = verify_all(Comparison([runner], replace(case, tf32=precision == "tf32")), Scope())
        status, text = VERDICTS.get(outcome.status, outcome.status), verdict_text(outcome)
    return {"dtype": precision, "verdict": status, "about": f"seed {seed}, {form}, T={T} B={B} H={H}: {text}"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="default: %(default)s")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, help="default: one for each core")
    flags = parser.parse_args()
    if flags.runs < 1:
        parser.error("--runs must be at least 1")
    rows = []
    with ProcessPoolExecutor(flags.processes, get_context("spawn")) as pool:
        seeds = range(flags.first_seed, flags.first_seed + flags.runs)
        for row in tqdm(pool.map(partial(run, flags.device), seeds), total=flags.runs, disable=None):
            rows.append(row)
            if row["verdict"] != "pass":
                print(f"{row['verdict']}: {row['dtype']}, {row['about']}", flush=True)
    frame = pd.DataFrame(rows)
    print(pd.crosstab(frame["dtype"], frame["verdict"], margins=True).to_markdown())
    return int(not frame["verdict"].isin(["pass", "inconclusive", "skipped"]).all())


if __name__ == "__main__":
    sys.exit(main())
