from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.ops import poly_norm
from fastrnn.ops._poly_norm.reference import poly_norm_reference

from ..helpers import REAL_DTYPES, TOLERANCE, assert_close, assert_golden, golden_cases

VIEWS = {
    "half of a wider tensor": lambda x: torch.cat([torch.full_like(x, torch.nan), x], -1).chunk(2, -1)[1],
    "axes that do not merge": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "one row for all": lambda x: x[:1, :1, :1].expand_as(x),
    "misaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x),
}


def draw(shape, device, dtype=torch.float32):
    """x, weight, bias and dy. The means of x and dy are not 0, so that no sum cancels."""
    weight, bias = torch.tensor([0.7, -0.4, 1.1, 0.3], device=device).to(dtype).split(3)
    x, dy = ((torch.randn(shape, device=device) + 0.5).to(dtype) for _ in range(2))
    return x, weight, bias, dy


def step(function, x, weight, bias, dy):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    y = function(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def assert_poly_norm_matches(*tensors, eps=1e-6):
    actual = step(partial(poly_norm, eps=eps), *tensors)
    expected = step(partial(poly_norm_reference, eps=eps), *(tensor.double() for tensor in tensors))
    names, dtypes = ("y", "dx", "dweight", "dbias"), [tensor.dtype for tensor in (tensors[0], *tensors[:3])]
    assert [result.dtype for result in actual] == dtypes
    for name, ours, exact in zip(names, actual, expected, strict=True):
        assert_close(ours, exact, max(TOLERANCE[ours.dtype], TOLERANCE[torch.float32]), name)


@pytest.mark.parametrize("case", golden_cases("poly_norm"))
def test_golden(device, case):
    for dtype, tolerance in (torch.float64, case["tol"]), (torch.float32, TOLERANCE[torch.float32]):
        leaves = {
            name: torch.tensor(values, dtype=dtype, device=device, requires_grad=True)
            for name, values in (case["inputs"] | case["params"]).items()
        }
        for function in poly_norm, poly_norm_reference:
            assert_golden(case, {"y": function(**leaves, eps=case["config"]["eps"])}, leaves, tolerance)


def test_fp16_powers_do_not_overflow(device):
    x = torch.tensor([[7, 1, -2, 0.5], [300, 1, -2, 0.5], [0, 0, 0, 0]], dtype=torch.float16, device=device)
    weight, bias = torch.full((3,), 1 / 3, device=device), torch.zeros(1, device=device)
    y = poly_norm(x, weight, bias)
    assert y[0, 0].item() == pytest.approx(1.964, abs=2e-3)
    assert y[1, 0].item() == 2
    assert poly_norm(x, weight, bias + 0.25)[2].tolist() == [0.25] * 4
    assert_poly_norm_matches(x[:2], weight, bias, torch.ones_like(x[:2]))


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_dtypes(device, dtype):
    assert_poly_norm_matches(*draw((3, 11, 40), device, dtype))


@pytest.mark.parametrize(
    "dtypes",
    [(torch.float16, torch.float32, torch.float32), (torch.float32, torch.float64, torch.float16)],
    ids=["wider", "mixed"],
)
def test_parameters_of_another_dtype(device, dtypes):
    *tensors, dy = draw((5, 40), device, dtypes[0])
    assert_poly_norm_matches(*(tensor.to(dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)), dy)


@pytest.mark.parametrize("W", [3, 250, 5120, 100003])
def test_widths(device, W):
    assert_poly_norm_matches(*draw((3 if W < 10**4 else 2, W), device))


@pytest.mark.gpu
@pytest.mark.parametrize("W", [8191, 16384, 40000])
def test_wide_rows_in_bf16(W):
    assert_poly_norm_matches(*draw((300, W), "cuda", torch.bfloat16))


@pytest.mark.gpu
def test_many_programs_sum_alike_every_time_and_without_temporaries():
    x, weight, bias, dy = draw((20000, 5120), "cuda")
    x = x.view(2, -1, 5120).transpose(0, 1)
    tensors = x, weight, bias, dy.view(x.shape)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    first = step(poly_norm, *tensors)
    assert torch.cuda.max_memory_allocated() - before < 2.1 * x.nbytes  # y and dx
    assert_close(first[3], dy.sum(dtype=torch.float64)[None], TOLERANCE[torch.float32])
    for _ in range(10):
        assert all(map(torch.equal, step(poly_norm, *tensors), first))


@given(leading=st.lists(st.integers(1, 4), max_size=3), scale=st.floats(-6, 5.5), eps=st.sampled_from([0, 1e-6, 0.1]))
def test_any_leading_axes_and_scale(device, leading, scale, eps):
    x, weight, bias, dy = draw((*leading, 40), device)
    assert_poly_norm_matches(x * 10**scale, weight, bias, dy * 1e-6, eps=eps)


def test_one_feature_is_its_sign(device):
    x, weight, bias, dy = draw((9, 1), device)
    x += x.sign()
    y, dx, *_ = step(partial(poly_norm, eps=0), x, weight, bias, dy)
    assert_close(y, (weight[0] + weight[2]) * x.sign() + weight[1] + bias, TOLERANCE[torch.float32])
    assert dx.abs().max() < 1e-5


@pytest.mark.parametrize("view", VIEWS)
def test_strided_input_and_gradient(device, view):
    x, weight, bias, dy = draw((2, 3, 5, 40), device)
    step(poly_norm, x, weight, bias, dy)  # Leaves a launch for this shape, which the view must not reuse.
    assert_poly_norm_matches(VIEWS[view](x), weight.repeat_interleave(2)[::2], bias, VIEWS[view](dy))


def test_a_negated_view(device):
    x, weight, bias, dy = draw((5, 40), device)
    assert_poly_norm_matches(torch.complex(x, -x).conj().imag, weight, bias, dy)


@pytest.mark.parametrize("shape", [(3, 1200, 40), (1, 1, 3, 50000)], ids=str)
def test_the_pytorch_path_across_its_blocks(shape):
    assert_poly_norm_matches(*draw(shape, "cpu"))


def test_nan_stays_in_its_row(device):
    x, weight, bias, dy = draw((5, 40), device)
    x[2, 7] = torch.nan
    for result in step(poly_norm, x, weight, bias, dy)[:2]:
        assert result.isnan().sum(1).tolist() == [0, 0, 40, 0, 0]


@pytest.mark.parametrize("shape", [(0, 40), (3, 0)], ids=str)
def test_an_empty_input_gives_zero_parameter_gradients(device, shape):
    y, dx, dweight, dbias = step(poly_norm, *draw(shape, device))
    assert (y.shape, dx.shape, dweight.tolist(), dbias.tolist()) == (shape, shape, [0, 0, 0], [0])


def test_gradcheck(hardware):
    leaves = [tensor.clone().requires_grad_() for tensor in draw((2, 3, 5), hardware, torch.float64)[:3]]
    assert torch.autograd.gradcheck(poly_norm, leaves)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.tensor(1.0)}, ValueError, "x has no axes"),
        ({"x": torch.ones(2, dtype=torch.int32)}, TypeError, "x has dtype torch.int32"),
        ({"weight": torch.ones(4)}, ValueError, r"weight has shape \[4\]; expected \[3\]"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight is on device meta; expected cpu"),
        ({"bias": torch.ones(2)}, ValueError, r"bias has shape \[2\]; expected \[1\]"),
        ({"bias": None}, TypeError, "bias must be a tensor"),
        ({"eps": -1}, ValueError, "eps is -1; expected"),
        ({"eps": float("nan")}, ValueError, "eps is nan; expected"),
        ({"eps": "1e-6"}, TypeError, "eps must be a number, got str"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        poly_norm(**{"x": torch.ones(2), "weight": torch.ones(3), "bias": torch.ones(1)} | change)
