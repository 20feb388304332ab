"""The generated kernels' plans for real GPUs, which are made and compiled without one."""

import random

import pytest
import torch
from torch import nn

from fastrnn.nn import Recurrent
from fastrnn.ops._rnn import chip
from fastrnn.ops._rnn.generated import costs
from fastrnn.ops._rnn.tiling import SOURCES
from fastrnn.ops._runtime import nvrtc

from ..helpers import load_script
from ..ops.test_rnn_plan import A100, H100


@pytest.mark.parametrize(
    ("found", "case"),
    [
        (H100, ("NormGru", 16, 512, "tf32")),
        (H100, ("Lstm", 512, 384, "fp16")),
        (A100, ("SLstm", 16, 512, "bf16")),
        (A100, ("Spiking", 8, 100, "fp16")),
    ],
)
def test_the_kernels_compile_for_real_gpus(found, case, monkeypatch):
    if reason := nvrtc.obstacle(found.architecture):
        pytest.skip(reason)
    monkeypatch.setattr(chip, "describe", lambda device: found)
    for kernel in load_script("fit_generated_costs", monkeypatch).kernels(case, "cpu"):
        text = nvrtc.Generated(SOURCES / "core.cu", kernel.source())
        assert nvrtc.cubin(text, (), found.architecture).startswith(b"\x7fELF")


def test_a_batch_that_would_take_many_waves_is_stepped(monkeypatch):
    monkeypatch.setattr(chip, "describe", lambda device: H100)
    layer = Recurrent(nn.LSTMCell(8, 1536, dtype=torch.float16))
    labels = [layer.backend(torch.zeros(2, B, 8, dtype=torch.float16)) for B in (8, 256)]
    assert labels == ["cuda (cooperative)", "stepped (it suits a batch of 256 better at this size)"]


def test_the_fit_recovers_the_prices_behind_its_timings(monkeypatch):
    draw = random.Random(0)
    works = [{name: draw.random() for name in costs.PRICES} for _ in range(99)]
    rows = [{"case": i % 4, "work": work, "ns": 3 * costs.price(work)} for i, work in enumerate(works)]
    fitted = load_script("fit_generated_costs", monkeypatch).fit(rows)
    assert fitted == pytest.approx({name: 3 * price for name, price in costs.PRICES.items()}, abs=1e-6)
