"""The delta family's tensors, reference, yardstick and regimes. tests/planted has its faults."""

import dataclasses

import pytest
import torch

from fastrnn.factory import Case, Family, delta
from fastrnn.factory._delta_reference import like_chunks, stepwise
from fastrnn.factory._regimes import has_unit_rows
from fastrnn.runners import RNNRunner, nn_runners
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._select.selection import select
from fastrnn.runners._verify.oracle import Form, Oracle, View

FAMILY = delta.FAMILY
REGIMES = {regime.name: regime for regime in FAMILY.regimes}


def case_of(**keywords):
    sizes = {"seqLength": 131, "miniBatch": 2, "hiddenSize": 32, "numHeads": 2, "device": "cpu", "seed": 0}
    return Case.of(**sizes | keywords)


@pytest.mark.parametrize("form", [stepwise, like_chunks])
def test_an_example_small_enough_to_follow(form):
    ones, halves = torch.ones(1, 3, 1, 1), torch.full((1, 3, 1), 0.5)
    tensors = {"q": ones, "k": ones, "v": torch.tensor([2.0, 4, 8]).view_as(ones), "g": halves.log(), "beta": halves}
    assert form(tensors, case_of())["o"].flatten().tolist() == pytest.approx([1, 2.25, 4.5625])


def test_the_draw_is_what_the_peers_take():
    q, k, v, g, beta = FAMILY.draw(case_of(dtype=torch.bfloat16)).values()
    assert [x.dtype for x in (q, k, v, g, beta)] == [torch.bfloat16] * 3 + [torch.float32] * 2
    assert has_unit_rows(q) and has_unit_rows(k) and g.max() < 0 < beta.min() and beta.max() < 1
    torch.testing.assert_close(FAMILY.draw(case_of(gateScale=8))["g"], g * 16 * 8)


@pytest.mark.parametrize("regime", ["saturated", "resets", "large_beta"])
@pytest.mark.parametrize("gate", ["head", "channel", "none"])
def test_the_yardstick_is_the_reference_across_chunks(gate, regime):
    oracle = Oracle(FAMILY, case_of(gate=gate, valueHeads=2, valueSize=5, miniBatch=1), REGIMES[regime])
    assert oracle.disagreement(like_chunks)[1] < 1e-11


@pytest.mark.parametrize(
    ("dtype", "precision", "u"),
    [(torch.float32, None, 2**-24), (torch.float32, "tf32", 2**-11), (torch.bfloat16, None, 2**-8)],
)
def test_the_yardstick_loses_a_few_roundings_of_its_precision(dtype, precision, u):
    oracle, view = Oracle(FAMILY, case_of(dtype=dtype)), View((), True)
    (errors,) = oracle.distances([Form(like_chunks, precision)], view)
    for name, exact in oracle.truth(view).exact.items():
        assert u / 2 < errors[name].rms / exact.signal.rms < 8 * u, name


@pytest.mark.parametrize("form", [stepwise, like_chunks])
def test_no_state_is_kept_for_every_token(form):
    case = case_of(seqLength=1100, miniBatch=1, hiddenSize=128, numHeads=1)
    tensors, kept = {name: x.requires_grad_() for name, x in FAMILY.draw(case).items()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.numel()), x)[1], lambda x: x):
        o = form(tensors, case)["o"]
    assert o.requires_grad and sum(kept) < 1100 * 128 * 128 / 10


def test_the_work_counts_gates_in_fp32():
    case = case_of(dtype=torch.bfloat16, gate="channel", valueHeads=2)
    tensors = FAMILY.draw(case)
    assert 2 * FAMILY.work(case).forward_elements == sum(x.nbytes for x in tensors.values()) + tensors["v"].nbytes


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("triton (recurrent: few tokens)", ()),
        ("triton (chunk, bf16)", (like_chunks,)),
        ("pytorch (cpu)", (like_chunks,)),
    ],
)
def test_ours_gets_the_allowance_of_chunks_only_when_they_run(backend, expected):
    runner = dataclasses.replace(nn_runners["delta"], backend=lambda bundle, case: backend)
    assert Instance(runner, case_of()).yardsticks() == expected


def test_a_users_family_of_the_same_name_takes_its_place_among_all(monkeypatch):
    own = Family(name="delta", control="mine", draw=FAMILY.draw, reference=stepwise)
    monkeypatch.setitem(nn_runners, "mine", RNNRunner("mine", delta.delta_naive_creator, family=own))
    assert [each.family for each in select(["all"], [], [], [], case_of()) if each.family.name == "delta"] == [own]


def test_the_control_stays_ours_when_a_user_has_its_name(monkeypatch):
    monkeypatch.setitem(nn_runners, "delta_naive", RNNRunner("delta_naive", nn_runners["py"].creator))
    (comparison,) = select(["delta"], [], [], [], case_of())
    assert comparison.control.creator is delta.delta_naive_creator
