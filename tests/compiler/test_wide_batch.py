"""The generated kernels for wide batches, on a GPU or else in the emulator, against the plain loop in float64."""

import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fastrnn.nn import Recurrent
from fastrnn.ops._rnn.generated import plan
from fastrnn.ops._rnn.generated.warpgroups import WarpgroupLayout

from . import test_persistent
from .support import Cell, loop, prepared
from .test_persistent import DTYPES, TOLERANCES, build, check

device, pytestmark = test_persistent.device, test_persistent.pytestmark


def widen(monkeypatch, seed, blocks=None):
    """A layout for wide batches at random, which often holds only some of its weights in registers."""
    draw = random.Random(seed)

    def best(found, schedule, precision, batch):
        if found.architecture != 90:
            pytest.skip("wgmma is Hopper's")
        layouts = plan.wide_layouts(found, schedule, precision, draw.choice([128, 200, 2000]))
        layout = draw.choice([x for x in layouts if (x.team == blocks if blocks else x.team > 1)])
        lighter = layout.holding(draw.randrange(min(6, sum(form.held for form in layout.tiling.forms)) + 1))
        assert isinstance(layout, WarpgroupLayout)
        return lighter if lighter.shared_bytes() <= found.shared_bytes else layout

    monkeypatch.setattr(plan, "best", best)


@pytest.mark.parametrize(
    ("name", "width", "precision", "blocks"),
    [
        ("Lstm", 64, "fp16", 1),
        ("ResetLstm", 84, "tf32", 3),
        ("LayerNormLstm", 84, "tf32", 2),
        ("LiGru", 45, "tf32", 1),
        ("NormGru", 70, "fp16", None),
        ("heads_a_norm_and_a_reset", 40, "tf32", None),
        ("ResetFirstGru", 83, "bf16", None),
        ("projection", 40, "tf32", None),
    ],
)
def test_a_wide_batch(name, width, precision, blocks, device, monkeypatch):
    widen(monkeypatch, name, blocks)
    cell, example = build(name, width)
    # A GPU gets 43 sequences over and over. Among a thousand different ones, rounding takes some across a ReLU's kink.
    rows = torch.arange(43 if device == "cpu" else 1001) % 43

    def repeated():
        xs, state = example(4, 43)
        xs = tree_map_only(torch.Tensor, lambda x: x[:, rows], xs)
        return xs, tree_map_only(torch.Tensor, lambda x: x[rows], state)

    # That norm is of a state just reset, whose variance is small: a plain loop in tf32 loses up to 6e-3.
    layer = check(cell, repeated, device, precision, slack=2 if name == "heads_a_norm_and_a_reset" else 1)
    assert "wide batch" in layer.backend(*prepared(example(4, 43), DTYPES.get(precision, torch.float32), device))


def test_the_blocks_of_a_wide_batch_agree_on_a_scale(device, monkeypatch):
    """Each sequence's largest units are another block's, and the weights make up for their sizes."""
    widen(monkeypatch, 0, 3)
    sizes = torch.tensor([1e-3, 1.0, 1e3]).repeat_interleave(16)
    u = nn.Parameter(torch.rand(48, 48) / 48 / sizes[:, None] * sizes)
    cell = Cell(lambda m, x, h: 2 * (h @ m.u + x,), u=u).to(device)
    h = torch.rand(5, 48) * sizes * torch.tensor([1e-20, 1, 1e20, 1, 1])[:, None]
    h[3, 16:], h[4, 7] = 0, torch.nan
    xs, h = torch.zeros(3, 5, 48, device=device), h.to(device)
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with torch.no_grad():
        found, _ = Recurrent(cell, backend="persistent")(xs, h)
        expected, _ = loop(cell.double(), xs.double(), h.double())
    torch.testing.assert_close(found.double(), expected, rtol=TOLERANCES["tf32"], atol=0, equal_nan=True)
