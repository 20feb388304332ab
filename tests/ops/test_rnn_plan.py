"""The choice of path and of tiling, on chips that need not be here."""

import itertools
import re
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastrnn.ops import _rnn
from fastrnn.ops._rnn import chip, choice, copying, costs, packing, plan, small
from fastrnn.ops._rnn.tiling import SOURCES, Problem
from fastrnn.ops._runtime import nvrtc

from ..helpers import load_script
from .test_rnn_kernels import DTYPES

H100 = chip.Chip(90, 132, 227 * 1024, (0, 132, 66, 39, 30, 22, 17, 15, 15, 9, *[7] * 7))
A100 = chip.Chip(80, 108, 163 * 1024)
RTX_3060 = chip.Chip(86, 28, 99 * 1024)
CELLS, PRECISIONS = ["lstm", "gru"], ["fp16", "bf16", "tf32", "fp32"]


@settings(max_examples=150)
@given(
    st.sampled_from([H100, A100, RTX_3060]),
    st.builds(Problem, st.sampled_from(CELLS), st.sampled_from(PRECISIONS), st.integers(1, 2200)),
    st.booleans(),
    st.integers(1, 300) | st.integers(1, 30000),
    st.integers(1, 2),
)
def test_every_plan_covers_the_batch_and_fits_the_chip(found, problem, backward, batch, directions):
    plans = list(plan.plans(found, problem, backward, batch, directions))
    assert plans or batch > plan.largest_batch(found, problem, directions)
    for tiling, rows, tiles, teams, _ in plans:
        assert (teams - 1) * tiles * rows < batch <= teams * tiles * rows
        assert 1 <= rows <= tiling.most_rows
        assert tiling.shared_bytes + tiles * tiling.tile_bytes <= found.shared_bytes
        if tiling.exchange == "Mailbox":
            assert teams * directions * tiling.blocks <= found.multiprocessors
        if tiling.exchange == "Cluster":
            assert found.clusters[tiling.blocks] > 0


@pytest.mark.parametrize(
    ("found", "dtype", "hidden", "batch", "label"),
    [
        (H100, torch.float16, 256, 16, "cuda (cluster)"),
        (H100, torch.bfloat16, 1024, 32, "cuda (cooperative)"),
        (H100, torch.float32, 256, 16, "cuda (cluster; tf32 as scaled fp16)"),
        (A100, torch.float16, 256, 16, "cuda (cooperative)"),
        (A100, torch.float16, 64, 16, "cuda (one block)"),
        (H100, torch.float16, 2048, 64, "pytorch (cuDNN suits batches above 40 at this size)"),
        (H100, torch.float16, 4096, 1, "pytorch (weights too large for the chip)"),
        (RTX_3060, torch.float16, 2048, 1, "pytorch (weights too large for the chip)"),
        (H100, torch.float64, 256, 16, "pytorch (float64)"),
        ("NVRTC 12.1 is too old", torch.float16, 256, 16, "pytorch (NVRTC 12.1 is too old)"),
    ],
)
def test_the_backend_names_the_path(monkeypatch, found, dtype, hidden, batch, label):
    monkeypatch.setattr(chip, "describe", lambda device: found)
    assert _rnn.backend("lstm", torch.device("cuda", 0), dtype, hidden, 1, 2, batch, 8, False) == (
        label.startswith("cuda"),
        label,
    )


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("found", [H100, A100], ids=["sm_90", "sm_80"])
def test_every_kind_of_kernel_compiles(found, cell, precision, tmp_path):
    """Sizes are compile-time constants, so one kernel stands for those that differ from it in nothing else."""
    pytest.importorskip("cuda.bindings")
    kinds = {}
    for hidden, batch, backward in itertools.product((1, 64, 200, 512, 650, 1000, 2048), (1, 32, 256), (False, True)):
        if chosen := plan.best(found, Problem(cell, precision, hidden), backward, batch, 1):
            tiling = chosen.tiling
            overflows = tiling.fragments > tiling.in_registers
            kinds.setdefault(
                (backward, tiling.exchange, overflows, tiling.lends, tiling.warps, tiling.cell_warps), tiling
            )
    assert {kind[1] for kind in kinds} >= {"Local", "Mailbox"}
    # Packing changes only the cell threads' addresses, so the kinds take turns at it.
    for index, tiling in enumerate(kinds.values(), PRECISIONS.index(precision)):
        code = nvrtc.cubin(tiling.source, tiling.macros(packed=index % 2 == 1), found.architecture)
        assert not tiling.lends or usage(code, "REG", tmp_path) == tiling.launch_registers
    assert nvrtc.cubin(SOURCES / "upload.cu", packing.MACROS, found.architecture).startswith(b"\x7fELF")
    assert nvrtc.cubin(SOURCES / "small.cu", small.macros(tiling.problem, 16), found.architecture)
    assert nvrtc.cubin(SOURCES / "copy.cu", copying.macros(precision), found.architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(("architecture", "shared_kib"), [(86, 99), (100, 227), (120, 99)])
def test_other_cards_inline_every_role(architecture, shared_kib, tmp_path):
    """A call would put its arguments on the stack, as a spill does."""
    pytest.importorskip("cuda.bindings")
    found = (A100 if architecture < 90 else H100)._replace(architecture=architecture, shared_bytes=shared_kib * 1024)
    for precision, hidden, backward in ("fp16", 64, False), ("fp16", 256, False), ("tf32", 512, True):
        tiling = plan.best(found, Problem("lstm", precision, hidden), backward, 16, 1).tiling
        assert usage(nvrtc.cubin(tiling.source, tiling.macros(packed=False), architecture), "STACK", tmp_path) == 0


def usage(code, resource, folder):
    tool = pytest.importorskip("triton").knobs.nvidia.cuobjdump.path
    (folder / "code").write_bytes(code)
    text = subprocess.run([tool, "-res-usage", folder / "code"], capture_output=True, text=True, check=True).stdout
    return int(re.search(rf"Function recur:\s+.*?{resource}:(\d+)", text)[1])


@pytest.mark.parametrize("backward", [False, True])
def test_the_fit_recovers_the_prices_behind_its_timings(monkeypatch, backward):
    script = load_script("fit_rnn_costs", monkeypatch)
    plans = [each for problem in script.PROBLEMS for each in script.candidates(H100, problem, backward).values()]
    cases = [[(each, 3 * each.step_ns) for each in of_a_batch] for of_a_batch in plans]
    fitted = script.fit(H100, cases, overlapping=False)
    assert fitted == pytest.approx({name: 3 * row[2 * backward] for name, row in costs.PRICES.items()}, abs=1e-6)


@pytest.mark.parametrize(("precision", "hidden"), [("fp16", 200), ("bf16", 1024), ("tf32", 392), ("tf32", 4096)])
def test_no_wide_batch_is_handed_to_cudnn(monkeypatch, precision, hidden):
    monkeypatch.setattr(chip, "describe", lambda device: H100)
    monkeypatch.setattr(choice, "can_launch_triton", lambda device: True)
    for batch in 128, 600, 5000:
        assert _rnn.backend("lstm", torch.device("cuda", 0), DTYPES[precision], hidden, 2, 9, batch, 8, False).kernels


@pytest.mark.parametrize(
    ("found", "shape", "kinds"),
    [
        (H100, (24, 1024, 256, False), "wide batch"),
        (H100, (24, 1024, 256, True), "wide batch in steps"),
        (H100, (365, 256, 128, False), "cluster"),
        (H100, (34, 3208, 392, False), "wide batch in steps"),
        (A100, (24, 4096, 256, False), "wide batch in steps"),
    ],
)
def test_a_wide_batch_names_its_kernels(monkeypatch, found, shape, kinds):
    monkeypatch.setattr(chip, "describe", lambda device: found)
    monkeypatch.setattr(choice, "can_launch_triton", lambda device: True)
    steps, batch, hidden, is_packed = shape
    backend = _rnn.backend("lstm", torch.device("cuda", 0), torch.float32, hidden, 1, steps, batch, 47, is_packed)
    assert re.match(rf"cuda \((.*, )?{kinds}[,;]", backend.label)
