"""What `fastrnn.verify` says about a failure or a bad argument."""

import inspect
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fastrnn

from .api_helpers import Swapped, cumsum


def this_line(offset=0):
    return f"test_api_messages.py:{inspect.currentframe().f_back.f_lineno + offset}"


def test_a_rounding_sized_failure_points_to_the_declarations_that_excuse_it():
    def in_bf16(x, w):
        return F.linear(x.bfloat16(), w.bfloat16()).to(x.dtype)

    inputs = torch.randn(20, 30), torch.randn(10, 30)
    verdict = fastrnn.verify(in_bf16, F.linear, inputs)
    assert verdict.status == "fail"
    assert re.search("precision=.*yardsticks=", str(verdict))
    assert fastrnn.verify(in_bf16, F.linear, inputs, precision="bf16").passed
    assert fastrnn.verify(lambda x, w: in_bf16(x, w) * 1.05, F.linear, inputs, precision="bf16").status == "fail"
    assert "precision=" not in str(fastrnn.verify(lambda x, w: -in_bf16(x, w), F.linear, inputs))


def test_a_failure_names_its_place_and_first_step():
    def loses_carry(x):
        return torch.cat([cumsum(chunk) for chunk in x.split(64)])

    with pytest.raises(AssertionError) as caught:
        fastrnn.assert_matches(loses_carry, cumsum, (torch.randn(100, 3),), time_axis=0)
    for part in "error", "allowed", "worst at index [", "wrong within [64:100, :]", "first wrong at step 64: a border":
        assert part in str(caught.value)


def test_a_candidate_that_raises_fails_with_its_line():
    def broken(x):
        return x.no_such_method()

    line = this_line(-2)
    verdict = fastrnn.verify(broken, cumsum, torch.randn(3))
    assert verdict.status == "fail"
    assert f"{line}: return x.no_such_method()" in str(verdict)
    with pytest.raises(ValueError, match=f"the reference.* raised AttributeError.*{line}"):
        fastrnn.verify(cumsum, broken, torch.randn(3))


def test_parameters_that_do_not_match_are_named_with_the_users_lines():
    with pytest.raises(ValueError, match=r"its weight is \[4, 3\].* not \[5, 3\]") as caught:
        fastrnn.verify(Swapped(), nn.Linear(3, 5, bias=False), (torch.randn(2, 3),))
    assert f"called at tests/runners/{this_line(-1)}" in str(caught.value)
    assert "the reference lacks bias" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputs": {"x": torch.ones(2)}}, "inputs is a dict"),
        ({"precision": "fp8"}, "precision is 'fp8'"),
        ({"precision": "fp32", "inputs": torch.ones(2).half()}, "finer than the inputs'"),
        ({"candidate": 3}, "candidate is a int"),
        ({"regime": "strides"}, "'strided'"),
        ({"time_axis": "T"}, "time_axis is .T."),
        ({"yardsticks": cumsum}, "expected a list"),
        ({"inputs": torch.eye(2).to_sparse()}, "expected a dense tensor"),
        ({"reference": nn.LazyLinear(2)}, "call the module once"),
        ({"reference": lambda x: None}, "returned no tensors"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fastrnn.verify(**{"candidate": cumsum, "reference": cumsum, "inputs": torch.ones(2)} | change)
