import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.ops import RelativeShiftFunction, relative_shift
from fastrnn.ops._relative_shift.reference import relative_shift_reference

from ..helpers import REAL_DTYPES, assert_golden, golden_cases

VIEWS = {
    "whole": lambda x: x,
    "one matrix for the batch": lambda x: x[:1].expand_as(x),
    "one row for all": lambda x: x[:1, :1].expand_as(x),
    "one column": lambda x: x[..., :1].expand_as(x),
    "batch in the middle": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "transposed": lambda x: x.mT.contiguous().mT,
    "negated": torch._neg_view,
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x),
    "among NaN": lambda x: torch.nn.functional.pad(x, (0, 3), value=torch.nan)[..., :-3],
}


def assert_exact(shape, device, dtype=torch.float16, view=VIEWS["whole"]):
    x, dy = (view(torch.randn(shape, device=device).to(dtype)) for _ in range(2))
    x.requires_grad_()
    y, expected = relative_shift(x), relative_shift_reference(x)
    assert y.dtype == dtype and y.is_contiguous()
    assert torch.equal(y, expected)
    assert torch.equal(*(torch.autograd.grad(result, x, dy)[0] for result in (y, expected)))


def test_known_values(device):
    square = torch.arange(1.0, 10, device=device).view(1, 3, 3)
    assert relative_shift(square).tolist() == [[[3, 0, 4], [5, 6, 0], [7, 8, 9]]]
    countdown = torch.arange(4.0, -1, -1, device=device).expand(1, 2, 5)
    assert RelativeShiftFunction.apply(countdown, True, False).tolist() == [[[3, 2, 1, 0, 0], [4, 3, 2, 1, 0]]]


@pytest.mark.parametrize("case", golden_cases("relative_shift"))
def test_golden(device, case):
    x = torch.tensor(case["inputs"]["x"], dtype=torch.float64, device=device, requires_grad=True)
    for shift in relative_shift, relative_shift_reference:
        assert_golden(case, {"y": shift(x)}, {"x": x}, case["tol"])


@given(B=st.integers(1, 3), Q=st.integers(1, 20), R=st.integers(1, 12) | st.integers(125, 270))
def test_any_shape(device, B, Q, R):
    assert_exact((B, Q, R), device)


@pytest.mark.parametrize(
    "shape", [(3, 1, 1), (2, 9, 1), (2, 1, 300), (1, 270, 131), (2, 9, 2072), (1, 3, 4200)], ids=str
)
def test_tall_and_wide(device, shape):
    assert_exact(shape, device)


@pytest.mark.parametrize("dtype", [*REAL_DTYPES, torch.float64], ids=str)
def test_every_misalignment_in_every_dtype(device, dtype):
    assert_exact((2, 19, 195), device, dtype)


@pytest.mark.parametrize("view", VIEWS)
def test_strided_and_expanded(device, view):
    assert_exact((3, 5, 200), device, view=VIEWS[view])


def test_a_gradient_of_zeros_that_has_no_memory(device):
    x = torch.randn(2, 3, 4, device=device, requires_grad=True)
    assert not torch.autograd.grad(relative_shift(x).sgn().sum(), x)[0].any()


@given(divisor=st.integers(1, 2**31 - 1), n=st.integers(0, 2**31 - 1))
def test_reciprocals_divide_exactly(divisor, n):
    multiplier, shift = pytest.importorskip("fastrnn.ops._relative_shift.launch").reciprocal(divisor)
    assert multiplier < 2**32
    last_multiple = (2**31 - 1) // divisor * divisor
    for dividend in n, divisor - 1, divisor, last_multiple - 1, last_multiple, 2**31 - 1:
        assert dividend * multiplier >> shift == dividend // divisor


def test_indices_of_64_bits(kernel_device, monkeypatch):
    monkeypatch.setattr("fastrnn.ops._relative_shift.launch._INDEX_LIMIT", 0)
    assert_exact((4, 23, 29), kernel_device)


def test_infinities_and_nan_are_moved_bit_for_bit(device):
    bits = torch.arange(-(2**15), 2**15, 31, device=device)[:2100].to(torch.int16).view(1, 10, 210)
    bits[0, -1, :3] = torch.tensor([-(2**15), 0x7C00, -0x400])  # -0, inf and -inf
    assert torch.equal(relative_shift(bits.view(torch.float16)).view(torch.int16), relative_shift_reference(bits))


@pytest.mark.parametrize("shape", [(3, 2, 5), (1, 5, 2), (1, 2, 49)], ids=str)
def test_gradcheck(hardware, shape):
    x = torch.randn(shape, dtype=torch.float64, device=hardware, requires_grad=True)
    assert torch.autograd.gradcheck(RelativeShiftFunction.apply, (x, True, False))
    assert torch.autograd.gradgradcheck(lambda x: relative_shift(x).square(), x, fast_mode=True)


def test_the_input_may_be_freed_and_the_output_edited(device):
    leaf = torch.randn(2, 3, 4, device=device, requires_grad=True)
    x = leaf + 1
    y, storage = relative_shift(x), weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is None
    assert torch.equal(*(torch.autograd.grad(z.mul_(2).sum(), leaf)[0] for z in (y, relative_shift_reference(leaf))))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(2, 3),), ValueError, r"x has shape \[2, 3\]; expected \[B, Q, R\]"),
        ((torch.ones(1, 2, 3, dtype=torch.int64),), TypeError, "x has dtype torch.int64"),
        (([[[1.0]]],), TypeError, "x must be a tensor"),
        ((torch.ones(1, 2, 3), False), ValueError, "batch_first is False; expected True"),
        ((torch.ones(1, 2, 3), True, True), ValueError, "emb_last is True; expected False"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        RelativeShiftFunction.apply(*arguments)
