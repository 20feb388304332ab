"""Code that is right in one plain training call, and wrong in another ordinary use."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fastrnn
from fastrnn import test
from fastrnn.nn import Hgru1d
from tests.planted.forms import fused_attention, softmax_attention


def failed_regimes(candidate, reference, *inputs):
    verdict = fastrnn.verify(candidate, reference, inputs)
    assert verdict.status != "inconclusive", verdict
    return set(verdict.frame.query("verdict == 'fail'")["regime"])


def as_a_kernel_reads(x, fault):
    is_dense_in_rows = x.stride(-1) == 1 and x.stride(0) >= x.shape[1]
    if fault == "offset" and x.is_contiguous():
        return x.as_strided(x.shape, x.stride(), 0)
    if (fault == "padded" and is_dense_in_rows) or (fault == "expanded" and 0 in x.stride()):
        return x.as_strided(x.shape, (x.shape[1], 1))
    return x


class ProductAndSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, fault, a, b):
        ctx.fault, a = fault, as_a_kernel_reads(a, fault)
        ctx.save_for_backward(a, b)
        ctx.set_materialize_grads(False)
        return a * b, a + b

    @staticmethod
    def backward(ctx, d_product, d_sum):
        a, b = ctx.saved_tensors
        if d_product is None:
            d_product = d_sum if ctx.fault == "unused" else torch.zeros_like(a)
        d_product, d_sum = as_a_kernel_reads(d_product, ctx.fault), 0 if d_sum is None else d_sum
        if ctx.fault == "frozen" and not ctx.needs_input_grad[1]:
            d_sum = 0
        return None, d_product * b + d_sum, d_product * a + d_sum


@pytest.mark.parametrize("fault", [None, "offset", "padded", "expanded", "unused", "frozen"])
def test_each_regime_finds_its_own_fault(hardware, fault):
    a, b = torch.randn(2, 6, 5, device=hardware)
    found = failed_regimes(lambda a, b: ProductAndSum.apply(fault, a, b), lambda a, b: (a * b, a + b), a, b)
    assert found == ({"expanded", "broadcast"} if fault == "expanded" else {fault} - {None})


@pytest.mark.parametrize(
    ("is_wrong", "regime"),
    [
        (lambda x: not torch.is_grad_enabled(), "no_grad"),
        (lambda x: torch.is_inference_mode_enabled(), "inference_mode"),
        (lambda x: not x.requires_grad, "frozen"),
    ],
)
def test_a_path_for_inference(is_wrong, regime):
    assert regime in failed_regimes(lambda x: x.sin() + 0.01 * is_wrong(x), torch.sin, torch.randn(20))


class Packing(nn.Linear):
    """Keeps a copy of its weight for calls without gradients."""

    def __init__(self, drops_it_on=("training", "loading"), eval_scale=1):
        super().__init__(4, 4)
        self.drops_it_on, self.eval_scale, self.packed = drops_it_on, eval_scale, None

    def _load_from_state_dict(self, *arguments):
        self.packed = None if "loading" in self.drops_it_on else self.packed
        super()._load_from_state_dict(*arguments)

    def forward(self, x):
        if torch.is_grad_enabled():
            self.packed = None if "training" in self.drops_it_on else self.packed
            return super().forward(x)
        self.packed = self.weight.T.clone() if self.packed is None else self.packed
        return (x @ self.packed + self.bias) * (1 if self.training else self.eval_scale)


@pytest.mark.parametrize(
    ("keywords", "regimes"),
    [
        ({}, set()),
        ({"drops_it_on": ["loading"]}, {"no_grad"}),
        ({"drops_it_on": ["training"]}, {"eval", "inference_mode"}),
        ({"eval_scale": 1.01}, {"eval"}),
    ],
)
def test_a_cached_weight_must_follow_steps_and_loading(keywords, regimes):
    assert failed_regimes(Packing(**keywords), nn.Linear(4, 4), torch.randn(7, 4)) == regimes


def test_a_reference_may_differ_between_modes():
    def modules(momentum):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4, momentum=momentum))

    def with_gradients_doubled(x):
        return x * (1 + torch.is_grad_enabled())

    assert not failed_regimes(modules(0.1), modules(0.1), torch.randn(16, 3))
    assert not failed_regimes(with_gradients_doubled, with_gradients_doubled, torch.randn(9))


@pytest.mark.parametrize("is_deterministic", [False, True])
def test_the_users_settings_hold_in_every_call(is_deterministic):
    seen = set()
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        fastrnn.verify(
            lambda x: seen.add(torch.are_deterministic_algorithms_enabled()) or -x, torch.neg, torch.randn(9)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == {is_deterministic}


def test_new_memory_holds_nan(hardware):
    x = torch.randn(40, 8, device=hardware)
    verdict = fastrnn.verify(lambda x: x + 0 * torch.empty_like(x), lambda x: x + 0, x)
    assert "NaN" in verdict.report and verdict.status == "fail"


def test_a_reentrant_checkpoint_can_be_verified_and_timed():
    functions = {"plain": torch.sin, "checkpointed": lambda x: checkpoint(torch.sin, x, use_reentrant=True)}
    with pytest.warns(UserWarning, match="None of the inputs"):
        assert set(fastrnn.benchmark(functions, torch.randn(9), nloops=1)["status"]) == {"ok"}


def test_hgrus_oracle_is_not_the_layer(monkeypatch):
    flags = ["--rnns", "hgru", "--device", "cpu", "--seqLength", "4", "--hiddenSize", "4", "--regime", "default"]
    assert test.main(flags) == 0
    monkeypatch.setattr(Hgru1d, "_thetas", lambda layer: [-layer.theta])
    assert test.main(flags) == 1


@pytest.mark.parametrize("seed", range(4))
def test_spectral_norm_iterates_only_in_training(seed):
    torch.manual_seed(seed)
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 16))
    assert not failed_regimes(layer, layer, torch.randn(5, 8))


def test_equal_rows_do_not_trouble_a_norm():
    def written_out(x):
        return (x - x.mean(0)) / (x.var(0, correction=0) + 1e-5).sqrt()

    assert not failed_regimes(
        written_out, lambda x: torch.batch_norm(x, *[None] * 4, True, 0, 1e-5, False), torch.randn(7, 5)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pytorchs_attention_survives_every_view(hardware, dtype):
    inputs = [torch.randn(9, 2, 16, device=hardware, dtype=dtype) for _ in "qkv"]
    assert not failed_regimes(fused_attention, softmax_attention, *inputs)
