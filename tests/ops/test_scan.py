from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.ops import linear_scan
from fastrnn.ops._scan.reference import scan_reference

from ..helpers import REAL_DTYPES, assert_close, assert_matches

DTYPES = [*REAL_DTYPES, torch.complex64]


def draw(shape, dtype=torch.complex64, device="cpu", floor=0.5):
    a = floor + (1 - floor) * torch.rand(shape, device=device)
    if dtype.is_complex:
        a = torch.polar(a, 6 * torch.rand_like(a))
    return a.to(dtype), torch.randn(shape, dtype=dtype, device=device), torch.randn(shape[1:], device=device).to(dtype)


def assert_scan_matches(*inputs, reverse=False):
    assert_matches(partial(linear_scan, reverse=reverse), partial(scan_reference, reverse=reverse), *inputs)


def test_known_values(device):
    a, x = torch.tensor([[9.0, 2, 3], [1, 1, 1]], device=device)
    assert linear_scan(a, x).tolist() == [1, 3, 10]
    assert linear_scan(a, x, reverse=True).tolist() == [28, 3, 1]
    assert linear_scan(a, x, x[0]).tolist() == [10, 21, 64]
    assert linear_scan(a * 1j, x).tolist() == [1, 1 + 2j, -5 + 3j]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(device, dtype, reverse):
    assert_scan_matches(*draw((37, 2, 3), dtype, device), reverse=reverse)


@pytest.mark.parametrize("T", [1, 2, 31, 63, 65, 129, 1000])
def test_lengths(device, T):
    assert_scan_matches(*draw((T, 3), device=device)[:2], reverse=T % 4 == 1)


@pytest.mark.parametrize("reverse", [False, True])
def test_65537_steps(hardware, reverse):
    a, x, _ = draw((65537, 3), device=hardware)
    inputs = [tensor.cpu() for tensor in (a, x)]
    assert_matches(
        lambda a, x: linear_scan(a.to(hardware), x.to(hardware), reverse=reverse).cpu(),
        partial(scan_reference if hardware == "cpu" else linear_scan, reverse=reverse),
        *inputs,
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
@pytest.mark.parametrize("tiling", [(2, 4, 4, 1, 2, None), (4, 2, 8, 1, 1, 8)], ids=["runs", "chain"])
@pytest.mark.parametrize("reverse", [False, True])
def test_state_crosses_tiles_and_segments(kernel_device, monkeypatch, dtype, tiling, reverse):
    from fastrnn.ops._scan import launch

    monkeypatch.setattr(launch, "choose_tiling", lambda *_, **__: launch.Tiling(*tiling))
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    assert_scan_matches(*draw((83, 9), dtype, kernel_device, floor=0.95), reverse=reverse)


@given(st.integers(1025, 1 << 16), st.integers(1 << 10, 1 << 18), st.sampled_from([2, 4, 8]), st.booleans())
def test_a_long_scan_leaves_few_multiprocessors_idle(T, channels, itemsize, backward):
    launch = pytest.importorskip("fastrnn.ops._scan.launch")
    dtype = {2: torch.bfloat16, 4: torch.float32, 8: torch.complex64}[itemsize]
    tiling = launch.choose_tiling(T, channels, dtype, 132, backward)
    assert tiling.segments(T) * tiling.blocks(channels) * tiling.warps >= 2 * 132


@given(st.integers(1, 300), st.integers(1, 5), st.booleans(), st.booleans())
def test_vectorised_path_matches_at_any_length(T, width, reverse, has_state):
    a, x, state = draw((T, width), torch.complex128, floor=0.95)
    assert_scan_matches(a, x, state if has_state else None, reverse=reverse)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
@pytest.mark.parametrize("reverse", [False, True])
def test_gradcheck(hardware, dtype, reverse):
    inputs = [tensor.requires_grad_() for tensor in draw((19, 2), dtype, hardware)]
    assert torch.autograd.gradcheck(partial(linear_scan, reverse=reverse), inputs)


def test_carried_state_equals_one_call(device):
    a, x, _ = draw((65, 4), device=device)
    head = linear_scan(a[:31], x[:31])
    assert_close(torch.cat((head, linear_scan(a[31:], x[31:], head[-1]))), linear_scan(a, x), 1e-6)


def test_zero_decay_equals_two_runs(device):
    a, x, _ = draw((65, 4), device=device)
    a[40] = 0
    assert_close(linear_scan(a, x), torch.cat((linear_scan(a[:40], x[:40]), linear_scan(a[40:], x[40:]))), 1e-6)


def test_reverse_equals_flip_scan_flip(device):
    a, x, _ = draw((70, 5), device=device)
    assert_close(linear_scan(a, x, reverse=True), linear_scan(a.flip(0), x.flip(0)).flip(0), 1e-6)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1), (21, 1, 1), (1, 2, 3)], ids=str)
def test_a_broadcasts(device, shape):
    _, x, state = draw((21, 2, 3), device=device)
    assert_scan_matches(0.5 + torch.rand(shape, device=device) / 2, x, state[0])


def test_x_may_be_edited_in_place(device):
    def residual(scan, a, x):
        x = x.clone()
        return x.add_(scan(a, x))

    assert_matches(partial(residual, linear_scan), partial(residual, scan_reference), *draw((9, 3), device=device)[:2])


def test_lazy_conjugates(device):
    def conjugated(scan, a, x, state):
        return scan(a.conj(), x.conj(), state.conj()).conj()

    assert_matches(partial(conjugated, linear_scan), partial(conjugated, scan_reference), *draw((9, 3), device=device))


def test_nan_stays_in_its_channel_and_future(device):
    a, x, _ = draw((70, 3), torch.float32, device)
    x[41, 1] = torch.nan
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[41:, 1] = True
    assert torch.equal(linear_scan(a, x).isnan(), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(3, 2), torch.ones(3, 2, dtype=torch.int64)), TypeError, "x has dtype torch.int64; expected"),
        ((0.5, torch.ones(3)), TypeError, "a must be a tensor"),
        ((torch.ones(3, 4), torch.ones(3, 2)), ValueError, r"a has shape \[3, 4\]; expected one that broadcasts"),
        ((torch.ones(2, 3), torch.ones(3)), ValueError, "expected no more axes"),
        ((torch.ones(()), torch.ones(())), ValueError, "x has no axes"),
        ((torch.ones(3, 2, device="meta"), torch.ones(3, 2)), ValueError, "a is on device meta; expected cpu"),
        ((torch.ones(3, 2), torch.ones(3, 2), torch.ones(3)), ValueError, r"initial_state has shape \[3\]"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        linear_scan(*arguments)
