"""Sizes at which grids, 32-bit offsets and the choice of tiling matter."""

import pytest
import torch

from fastrnn.nn import Hgru1d, PolyNorm
from fastrnn.ops import delta_rule, gla, linear_scan, relative_shift

from ..helpers import TOLERANCE, assert_close, assert_matches
from . import test_gla, test_scan

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(300, 70000), (1000, 8200), (4099, 1024), (5000, 200), (9001, 77), (3001, 3965), (700, 3966)], ids=str
)
def test_scan_at_every_width(shape, dtype):
    test_scan.assert_scan_matches(*test_scan.draw(shape, dtype, "cuda", floor=0.9), reverse=shape[0] % 200 == 0)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("share", [30, 60, 90, 120, 180, 240, 360, 500, 1000, 1200])
def test_scan_at_every_share_of_a_multiprocessor(share, dtype):
    channels = share * torch.cuda.get_device_properties().multi_processor_count // dtype.itemsize // 16 * 16
    test_scan.assert_scan_matches(*test_scan.draw((1100, channels), dtype, "cuda", floor=0.9), reverse=share % 60 == 0)


@pytest.mark.parametrize(("K", "V"), [(64, 64), (128, 256), (16, 520), (2048, 8)])
def test_gla_at_every_width(K, V):
    test_gla.assert_gla_matches(*test_gla.draw(B=2, T=150, H=2, K=K, V=V, device="cuda"))


def test_gla_with_more_heads_than_a_grid_axis_holds():
    assert_matches(test_gla.ours, test_gla.reference, *test_gla.draw(B=22000, T=5, H=3, device="cuda")[:4])


@pytest.mark.parametrize("offsets", [[0, 7, 3, 9], [-5, 4, 10**6], [0, 2, 4]], ids=str)
def test_unchecked_offsets_stay_inside_the_tensors(offsets):
    inputs = [x.requires_grad_() for x in test_gla.draw(device="cuda")[:4]]
    o, _ = gla(*inputs, cu_seqlens=torch.tensor(offsets, device="cuda"))
    assert all(x.isfinite().all() for x in (o, *torch.autograd.grad(o.sum(), inputs)))


@pytest.mark.whole_gpu
def test_more_than_2_to_the_31_elements():
    """The last sequence equals a run of it alone."""
    if torch.cuda.get_device_properties(0).total_memory < 64 << 30:
        pytest.skip("needs 64 GiB of GPU memory")

    def chunked_gla(q):
        return gla(q, q, q[..., :64], -q, mode="chunk")[0]

    def delta(q, mode="chunk"):
        return delta_rule(q, q, q[..., :16], -q[..., 0], normalize_qk=True, mode=mode)[0]

    layer = Hgru1d(512).to("cuda", torch.bfloat16)
    for op, count, shape, axis in [
        (linear_scan, 2, (1025, 2048, 1024), 1),
        (layer, 1, (2050, 410, 512), 1),
        (lambda q, k: gla(q, k, k, -q, mode="recurrent")[0], 2, (2049, 2048, 32, 16), 0),
        (chunked_gla, 1, (2049, 512, 8, 256), 0),
        (delta, 1, (2049, 512, 8, 256), 0),
        (lambda q: delta(q, "recurrent"), 1, (2049, 2048, 2, 256), 0),
        (PolyNorm().cuda(), 1, (2049, 128, 8192), 0),
        (relative_shift, 1, (1026, 1024, 2047), 0),
        (relative_shift, 1, (16600, 1024, 127), 0),
    ]:
        inputs = [torch.rand(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(count)]
        alone = [x.detach().narrow(axis, -1, 1).clone().requires_grad_() for x in inputs]
        results = []
        for leaves in inputs, alone:
            y = op(*leaves)
            cotangent = leaves[0][..., : y.shape[-1]]
            results.append([x.narrow(axis, -1, 1).clone() for x in (y, *torch.autograd.grad(y, leaves, cotangent))])
        for ours, theirs in zip(*results, strict=True):
            assert_close(ours, theirs, TOLERANCE[torch.bfloat16])
        del inputs, results, leaves, y, cotangent
        torch.cuda.empty_cache()
