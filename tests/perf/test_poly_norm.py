"""`pytest -m perf` verifies PolyNorm and times it against eager PyTorch. No time is asserted."""

import pandas as pd
import pytest
import torch

from fastrnn.factory._case import Case
from fastrnn.runners._data.frames import result_frame
from fastrnn.runners._select.selection import select
from fastrnn.runners._timing.benchmark import benchmark_together
from fastrnn.runners._timing.rounds import Sampling

SHAPES = [(1, 2048, 8192), (1, 2048, 16384), (1, 16384, 8192), (1, 16384, 16384)]


def check_and_time(shape, device):
    """One row for each clock and phase."""
    B, T, H = shape
    case = Case.of(miniBatch=B, seqLength=T, hiddenSize=H, device=device, dtype=torch.bfloat16, seed=17)
    (comparison,) = select(["polynorm"], [], [], ["eps=1e-5"], case)
    ((_, outcomes),) = benchmark_together([comparison], Sampling(nloops=20), inference=False, verified=True)
    assert [outcome.status for outcome in outcomes] == ["ok", "ok"], [outcome.notes for outcome in outcomes]
    frame = result_frame([(comparison, outcomes)], inference=False).set_index(["clock", "phase"]).sort_index()
    ours, eager = (frame[frame["name"] == name] for name in ("polynorm", "polynorm_torch"))
    times = {"kernel ms": ours["median_ms"], "torch ms": eager["median_ms"], "speedup": ours["speedup"]}
    return pd.DataFrame(
        {"shape": str(shape), **times, "backend": ours["backend"], "on": ours["hardware"], "note": ours["note"]}
    ).reset_index()


def draw(table, path):
    """A panel for each clock and phase."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(15, 8), layout="constrained")
    figure.suptitle(f"PolyNorm in bf16 on {table['on'].iloc[0]}")
    panels = figure.subplots(table["clock"].nunique(), table["phase"].nunique(), sharey=True).flat
    for axes, ((clock, phase), rows) in zip(panels, table.groupby(["clock", "phase"]), strict=True):
        rows.plot.bar("shape", ["kernel ms", "torch ms"], ax=axes, logy=True, rot=10, title=f"{phase}, {clock} clock")
        axes.bar_label(axes.containers[0], [f"{speedup:.1f}×" for speedup in rows["speedup"]])
    figure.savefig(path)


@pytest.fixture(scope="module")
def tables(pytestconfig):
    collected = []
    yield collected
    if collected and pytestconfig.getoption("--do-plot"):
        draw(pd.concat(collected), pytestconfig.rootpath / "polynorm.png")


@pytest.mark.perf
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_poly_norm(shape, tables, capsys):
    table = check_and_time(shape, "cuda")
    assert set(table["backend"]) == {"triton"}
    tables.append(table)
    with capsys.disabled():
        print("\n" + table.to_string(index=False, float_format="{:.4g}".format))


def test_the_table_and_the_plot(tmp_path):
    table = pd.concat([check_and_time(shape, "cpu") for shape in ((1, 2, 8), (1, 3, 8))])
    assert list(table["phase"]) == ["backward", "forward", "train"] * 2
    assert table[["kernel ms", "torch ms", "speedup"]].notna().all(axis=None)
    assert table["note"].notna().all()
    draw(table, tmp_path / "plot.svg")
    assert "train, wall clock" in (tmp_path / "plot.svg").read_text()
