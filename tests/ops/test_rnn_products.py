"""The products on padded and transposed copies, forced at small sizes, with new memory full of NaN."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.ops._rnn import products, small, stack, staged
from fastrnn.ops._rnn.copying import Copies, Copy
from fastrnn.ops._rnn.tiling import Problem
from fastrnn.ops._runtime import cublas, driver

from .test_rnn_kernels import DTYPES, Layer

pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def multiplied(monkeypatch, cuda_kernel_device):
    """Stages whatever can be, and collects each product's form, shape and strides."""
    seen, product = [], cublas.Product
    monkeypatch.setattr(cublas, "Product", lambda *problem: seen.append(problem[1:4]) or product(*problem))
    monkeypatch.setattr(staged, "_reaches", lambda *_: True)
    monkeypatch.setattr(small, "suits", lambda _: False)
    monkeypatch.setattr(stack, "prepared", stack.prepared.__wrapped__)
    return seen


@pytest.mark.parametrize("is_small", [False, True])
@pytest.mark.parametrize(
    ("cell", "precision", "inputs", "hidden", "steps"), [("lstm", "fp32", 33, 9, 3), ("gru", "fp16", 5, 70, 180)]
)
def test_one_launch_or_several_for_the_gradients(
    cuda_kernel_device, monkeypatch, is_small, cell, precision, inputs, hidden, steps
):
    monkeypatch.setattr(small, "suits", lambda _: is_small)
    monkeypatch.setattr(stack, "prepared", stack.prepared.__wrapped__)
    Layer(cuda_kernel_device, cell, precision, hidden, steps, 3, directions=2, inputs=inputs).check()


@pytest.mark.parametrize(
    ("cell", "precision", "inputs", "hidden", "directions", "packed"),
    [
        ("lstm", "tf32", 8, 16, 1, False),
        ("lstm", "fp16", 261, 10, 2, True),
        ("gru", "tf32", 133, 7, 2, False),
        ("gru", "bf16", 8, 6, 1, False),
    ],
)
def test_staged_products_match_and_are_aligned(
    cuda_kernel_device, multiplied, cell, precision, inputs, hidden, directions, packed
):
    Layer(cuda_kernel_device, cell, precision, hidden, 5, 3, directions, packed, inputs).check()
    assert len(multiplied) >= 3
    for form, (m, n, k), strides in multiplied:
        contiguous = m if form[0] == "T" else k, k if form[1] == "T" else n, n
        assert all(length * DTYPES[precision].itemsize % 16 == 0 for length in (*contiguous, *strides))


@pytest.mark.parametrize(("cell", "steps"), [("lstm", 1), ("gru", 23)])
def test_a_long_sum_is_split(cuda_kernel_device, multiplied, monkeypatch, cell, steps):
    monkeypatch.setattr(staged, "_LEAST_TO_SPLIT", 1)
    gradients = staged.gradients
    monkeypatch.setattr(staged, "gradients", lambda of, _: gradients(of, architecture=90))
    Layer(cuda_kernel_device, cell, "tf32", 7, steps + 1, 3, directions=2, inputs=9).check()
    assert ("TT", (28, 16, 4 if steps == 1 else 12)) in [(form, shape) for form, shape, _ in multiplied]


def test_a_misaligned_dz_is_multiplied_as_it_is(cuda_kernel_device, multiplied):
    Layer(cuda_kernel_device, "gru", "fp16", 7, 5, 3, inputs=3).check()
    assert [shape for _, shape, _ in multiplied[:2]] == [(15, 24, 8), (15, 3, 21)]


def test_a_nan_in_one_direction_stays_out_of_the_others_weights(cuda_kernel_device, multiplied):
    layer = Layer(cuda_kernel_device, "gru", "tf32", 7, 5, 3, directions=2)
    layer.cotangents[0][..., 7:] = torch.nan
    results = layer.run()
    assert results["dw_hh"].isfinite().all() and results["dw_hh_reverse"].isnan().all()


@pytest.mark.parametrize(
    ("precision", "tokens", "size", "architecture", "expected"),
    [
        ("tf32", 6400, 512, 90, [False, True, True]),
        ("tf32", 6400, 512, 80, [False] * 3),
        ("tf32", 700, 512, 90, [False] * 3),
        ("fp16", 6400, 512, 90, [False] * 3),
        ("fp16", 700, 650, 80, [True] * 3),
        ("fp16", 1, 650, 90, [False] * 3),
        ("fp32", 700, 650, 90, [False] * 3),
    ],
)
def test_only_products_that_gain_are_staged(monkeypatch, precision, tokens, size, architecture, expected):
    monkeypatch.setattr(cublas, "Product", lambda *_: None)
    monkeypatch.setattr(driver, "kernel", lambda *_: None)
    of = products.Operands(Problem("lstm", precision, size), tokens, size, 6 * size, 1, torch.device("cpu"))
    chosen = staged.gates(of), *staged.gradients(of, architecture)
    assert [type(product).__module__ == staged.__name__ for product in chosen] == expected


@given(st.sampled_from(["fp16", "tf32"]), st.data())
def test_copies_fill_their_places_and_no_more(cuda_kernel_device, precision, data):
    copies, pairs, wanted = [], [], []
    for _ in range(data.draw(st.integers(1, 3))):
        rows, columns, below, beside = (data.draw(st.integers(0, most)) for most in (130, 130, 3, 70))
        transposes, padded = data.draw(st.booleans()), (rows + below + 1, columns + beside + 1)
        source, target = (torch.randn(210, 211, device=cuda_kernel_device, dtype=DTYPES[precision]) for _ in range(2))
        expected = target.clone()
        expected[: padded[0], : padded[1]] = 0
        expected[:rows, :columns] = (source.T if transposes else source)[:rows, :columns]
        copies.append(Copy(211, 211, (rows, columns), padded, transposes))
        pairs.append((source, target))
        wanted.append(expected)
    addresses = [(source.data_ptr(), target.data_ptr()) for source, target in pairs]
    Copies(copies, precision, target.device)(driver.current_stream(target.device), *addresses)
    assert all(torch.equal(target, expected) for (_, target), expected in zip(pairs, wanted, strict=True))
