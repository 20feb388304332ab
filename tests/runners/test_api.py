"""`fastrnn.verify`, `assert_matches` and `benchmark`."""

import copy
import inspect
import random
import re
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fastrnn
from fastrnn.runners._columns import RESULT


def running_sum(x):
    total, sums = torch.zeros_like(x[0]), []
    for x_t in x:
        sums.append(total := total + x_t)
    return torch.stack(sums)


def cumsum(x):
    return x.cumsum(0)


def failures(verdict):
    return set(verdict.frame.query("verdict == 'fail'")["tensor"])


def this_line(offset=0):
    return f"test_api.py:{inspect.currentframe().f_back.f_lineno + offset}"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64])
def test_another_summation_order_passes(hardware, dtype):
    verdict = fastrnn.verify(cumsum, running_sum, (torch.randn(12, 30, dtype=dtype, device=hardware),))
    assert (verdict.status, verdict.passed) == ("pass", True), verdict
    assert set(verdict.frame.query("regime == 'default'")["tensor"]) == {"output", "grad x"}


@given(st.integers(1, 9), st.integers(1, 5), st.integers(-20, 20))
def test_any_shape_and_scale_tells_honest_from_wrong(T, width, exponent):
    x = torch.randn(T, width) * 2.0**exponent
    assert fastrnn.verify(cumsum, running_sum, x, regime="default").status == "pass"
    assert fastrnn.verify(lambda x: cumsum(x) * 1.001, running_sum, x, regime="default").status == "fail"


def test_nested_inputs_and_outputs_with_whole_numbers():
    def reference(pair, options):
        x, (rows, factor) = pair
        return {"picked": x[rows] * factor * options["gain"], "largest": x.argmax()}

    def reordered(pair, options):
        return dict(reversed(reference(pair, options).items()))

    inputs = [torch.randn(5, 3), (torch.tensor([4, 0]), 2.5)], {"gain": torch.randn(3)}
    verdict = fastrnn.verify(reordered, reference, inputs)
    assert verdict.passed, verdict
    assert {"grad pair[0]", "grad options['gain']", "output['largest']"} <= set(verdict.frame["tensor"])
    wrong = fastrnn.verify(lambda *a: reference(*a) | {"largest": a[0][0].argmin()}, reference, inputs)
    assert failures(wrong) == {"output['largest']"}


class Swapped(nn.Module):
    """nn.Linear with its parameters in the other order."""

    def __init__(self, bias_gradient=True):
        super().__init__()
        self.bias, self.weight = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(4, 3))
        self.bias_gradient = bias_gradient

    def forward(self, x):
        return x @ self.weight.T + (self.bias if self.bias_gradient else self.bias.detach())


def test_parameters_are_matched_by_name_and_have_their_gradients_checked():
    reference, x = nn.Linear(3, 4), torch.randn(6, 3)
    verdict = fastrnn.verify(Swapped(), reference, (x,))
    assert verdict.passed
    assert "given the reference's parameter values" in str(verdict)
    assert failures(fastrnn.verify(Swapped(bias_gradient=False), reference, (x,))) == {"grad bias"}


def test_the_callers_objects_are_left_as_they_were():
    def mutating(x):
        return x.detach().mul_(2) + x

    reference = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4))
    candidate, x = copy.deepcopy(reference), torch.randn(6, 3)
    before, state = copy.deepcopy([x, reference.state_dict(), candidate.state_dict()]), torch.get_rng_state()
    assert fastrnn.verify(candidate, reference, (x,)).passed
    assert set(fastrnn.benchmark({"a": reference, "b": candidate}, (x,), nloops=2)["status"]) == {"ok"}
    assert "x was changed by the call" in str(fastrnn.verify(mutating, lambda x: 4 * x, (x,)))
    torch.testing.assert_close([x, reference.state_dict(), candidate.state_dict()], before, rtol=0, atol=0)
    assert not x.requires_grad
    assert all(p.grad is None for p in [*reference.parameters(), *candidate.parameters()])
    assert torch.equal(torch.get_rng_state(), state)


def test_our_lstm_against_torchs(hardware):
    from fastrnn.nn import LSTM

    x = torch.randn(9, 3, 16, device=hardware)
    layers = (kind(16, 256, device=hardware) for kind in (LSTM, nn.LSTM))
    fastrnn.assert_matches(*layers, (x,), precision="tf32" if hardware == "cuda" else None)


def test_a_reference_that_casts_to_fp32_still_gives_a_float64_oracle():
    def casting(x):
        return running_sum(x.float()).to(x.dtype)

    verdict = fastrnn.verify(casting, casting, (torch.randn(300, 20),), regime="default")
    assert verdict.passed
    assert verdict.frame["error"].min() > 2**-24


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


def test_a_yardstick_excuses_its_own_rounding_but_must_be_the_same_function():
    def from_sigmoid(x):
        return 2 * torch.sigmoid(2 * x) - 1

    x = torch.randn(500) / 1000
    assert fastrnn.verify(from_sigmoid, torch.tanh, x).status == "fail"
    assert fastrnn.verify(from_sigmoid, torch.tanh, x, yardsticks=[from_sigmoid]).passed
    with pytest.raises(ValueError, match=r"yardsticks\[0\] is not the reference's function"):
        fastrnn.verify(torch.sigmoid, torch.tanh, x, yardsticks=[torch.sigmoid])


def test_chaos_is_inconclusive_and_no_pass():
    def chaotic(x):
        for _ in range(60):
            x = 3.99 * x * (1 - x)
        return x

    x = torch.rand(200)
    verdict = fastrnn.verify(chaotic, chaotic, x)
    assert (verdict.status, verdict.passed) == ("inconclusive", False)
    with pytest.raises(AssertionError, match="inconclusive"):
        fastrnn.assert_matches(chaotic, chaotic, x)


def test_a_failure_names_its_place_and_first_step():
    def loses_carry(x):
        return torch.cat([cumsum(chunk) for chunk in x.split(64)])

    with pytest.raises(AssertionError) as caught:
        fastrnn.assert_matches(loses_carry, cumsum, (torch.randn(100, 3),), time_axis=0)
    for part in "error", "allowed", "worst at index [", "wrong within [64:100, :]", "first wrong at step 64: a border":
        assert part in str(caught.value)


def test_a_backward_that_spoils_what_it_saved_fails_the_second_time():
    class Spoiling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos()
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope.mul_(grad).clone()

    verdict = fastrnn.verify(Spoiling.apply, torch.sin, torch.randn(9))
    assert set(verdict.frame.query("verdict == 'fail'")["regime"]) == {"second_backward"}


def test_a_candidate_that_raises_fails_with_its_line():
    def broken(x):
        return x.no_such_method()

    line = this_line(-2)
    verdict = fastrnn.verify(broken, cumsum, torch.randn(3))
    assert verdict.status == "fail"
    assert f"{line}: return x.no_such_method()" in str(verdict)
    with pytest.raises(ValueError, match=f"the reference.* raised AttributeError.*{line}"):
        fastrnn.verify(cumsum, broken, torch.randn(3))


def test_a_random_reference_is_no_pass():
    verdict = fastrnn.verify(F.dropout, F.dropout, torch.randn(50))
    assert verdict.status == "inconclusive"
    assert "draws random numbers" in str(verdict)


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


def test_benchmark_gives_a_wrong_function_a_time_but_no_speedup(hardware):
    functions = {"loop": running_sum, "mine": cumsum, "wrong": lambda x: cumsum(x) + 1}
    frame = fastrnn.benchmark(functions, (torch.randn(20, 4, device=hardware),), nloops=6, warmup=1)
    assert list(frame.columns[: len(RESULT)]) == RESULT
    assert set(frame["clock"]) == ({"wall", "device"} if hardware == "cuda" else {"wall"})
    for _, train in frame.query("phase == 'train'").groupby("clock"):
        assert train["status"].tolist() == ["ok", "ok", "wrong"]
        assert train["samples"].tolist() == [6, 6, 6]
        assert train["speedup"].notna().tolist() == [True, True, False]
        assert train["speedup"].iloc[0] == 1


def test_benchmark_inference_runs_without_autograd():
    def forward_only(x):
        assert not torch.is_grad_enabled()
        return cumsum(x)

    frame = fastrnn.benchmark({"loop": running_sum, "mine": forward_only}, torch.randn(5, 2), inference=True, nloops=2)
    assert (set(frame["phase"]), set(frame["status"])) == ({"inference"}, {"ok"}), frame["note"].tolist()


@pytest.mark.parametrize("change", [{"nloops": 0}, {"warmup": -1}, {"budget": 0}, {"functions": [cumsum]}])
def test_benchmark_refuses_bad_arguments(change):
    with pytest.raises((TypeError, ValueError), match="expected"):
        fastrnn.benchmark(**{"functions": {"a": cumsum}, "inputs": torch.ones(2)} | change)


@pytest.mark.gpu
def test_a_failed_capture_does_not_spoil_the_other_functions():
    def waits(x):
        torch.cuda.synchronize()
        return cumsum(x)

    functions = {"before": cumsum, "waits": waits, "after": running_sum}
    frame = fastrnn.benchmark(functions, torch.randn(20, 4, device="cuda"), nloops=2)
    assert set(frame["status"]) == {"ok"}, frame["note"].tolist()
    assert set(frame.query("clock == 'device' and samples == 2")["name"]) == {"before", "after"}


@pytest.mark.filterwarnings("error:RNN module weights")
def test_torchs_rnns_have_their_gradients_checked_in_eval_mode(hardware):
    reference = nn.GRU(16, 256, 2, dropout=0.5, device=hardware).eval()
    fastrnn.assert_matches(copy.deepcopy(reference), reference, torch.randn(5, 3, 16, device=hardware))
    assert (reference.training, reference.dropout) == (False, 0.5)


def doubling(forward=lambda x: 2 * x, backward=lambda grad: 2 * grad):
    methods = {"forward": lambda ctx, x: forward(x), "backward": lambda ctx, grad: backward(grad)}
    return type("Doubling", (torch.autograd.Function,), {k: staticmethod(f) for k, f in methods.items()}).apply


def failed_regimes(candidate):
    return set(fastrnn.verify(candidate, lambda x: 2 * x, torch.randn(6, 8)).frame.query("verdict == 'fail'")["regime"])


def test_a_backward_that_remembers_its_result_or_shares_its_buffer_fails():
    first, workspace = {}, torch.empty(6, 8)
    assert "fresh" in failed_regimes(doubling(backward=lambda grad: first.setdefault(0, 2 * grad).clone()))
    assert failed_regimes(doubling(backward=lambda grad: workspace.copy_(2 * grad).detach())) == {"second_forward"}


def test_an_empty_like_that_is_filled_as_if_contiguous_fails():
    def kernel(x):
        y = torch.empty_like(x)
        y.as_strided([y.numel()], [1]).copy_(2 * x.contiguous().flatten())
        return y

    assert failed_regimes(doubling(kernel)) == failed_regimes(doubling(backward=kernel)) == {"transposed"}


@pytest.mark.parametrize(
    ("candidate", "reference"),
    [
        (lambda x: (None, x.sin()), lambda x: (x.sin(), None)),
        (lambda x: {"state": x.sin()}, lambda x: {"y": x.sin()}),
        (lambda x: (x.sin(), 3.0), lambda x: (x.sin(), x.max().item())),
        (lambda x: (x.sin(), 10**9 + 1), lambda x: (x.sin(), 10**9)),
        (lambda x: (x.sin(), SimpleNamespace(h=3 * x)), lambda x: (x.sin(), SimpleNamespace(h=2 * x))),
    ],
)
def test_every_part_of_the_output_counts(candidate, reference):
    x = torch.randn(9)
    fastrnn.assert_matches(reference, reference, x)
    assert fastrnn.verify(candidate, reference, x).status == "fail"


def test_outputs_may_be_nested_otherwise():
    fastrnn.assert_matches(lambda x: (x.sin(), [x.cos(), None]), lambda x: {"a": x.sin(), "b": x.cos()}, torch.ones(9))


def test_gradients_are_checked_inside_objects_modules_and_partials():
    x, layer = torch.randn(6, 3), nn.Linear(3, 4)
    inputs = SimpleNamespace(gain=torch.randn(3)), x
    verdict = fastrnn.verify(lambda p, x: p.gain.detach() * x, lambda p, x: p.gain * x, inputs)
    assert failures(verdict) == {"grad p.gain"}
    verdict = fastrnn.verify(lambda m, x: F.linear(x, m.weight, m.bias.detach()), lambda m, x: m(x), (layer, x))
    assert failures(verdict) == {"grad m.bias"}
    assert fastrnn.verify(partial(Swapped(bias_gradient=False)), partial(layer), x).status == "fail"
    assert "the gradients of layer are neither checked" in str(fastrnn.verify(lambda x: layer(x), torch.sin, x))


@pytest.mark.parametrize("mask", [-1e4, -1e9, "least", -torch.inf])
def test_a_mask_in_the_output_hides_nothing(mask):
    def masked(x, offset=0):
        return (x.sin() + offset).masked_fill(x < 0, torch.finfo(x.dtype).min if mask == "least" else mask)

    x = torch.randn(6, 8)
    fastrnn.assert_matches(masked, masked, x)
    assert failures(fastrnn.verify(partial(masked, offset=1e-4), masked, x)) == {"output"}
    assert failures(fastrnn.verify(lambda x: x.sin().masked_fill(x < 0, 0), masked, x)) == {"output"}


def test_a_gradient_that_cancels_to_zero_passes():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    fastrnn.assert_matches(copy.deepcopy(reference), reference, torch.randn(16, 3))

    def centred(x, bias):
        return (y := x + bias) - y.mean(0)

    def in_any_order(x, bias):
        order = torch.tensor(random.sample(range(len(x)), len(x)))
        return centred(x[order], bias)[order.argsort()]

    fastrnn.assert_matches(in_any_order, centred, (torch.randn(15, 40), torch.randn(40)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_unusual_modules_and_inputs_pass():
    x, layer = torch.randn(6, 3), nn.Linear(3, 4)
    fastrnn.assert_matches(torch.jit.script(layer), layer, x)
    fastrnn.assert_matches(layer, torch.jit.trace(layer, x), x)
    with torch.autocast("cpu", torch.bfloat16):
        fastrnn.assert_matches(layer, layer, x)
    for module, inputs in (
        (nn.utils.weight_norm(layer), x),
        (nn.Embedding(9, 4, sparse=True), torch.randint(9, (5,))),
        (nn.GRU(3, 4), nn.utils.rnn.pack_sequence([x, x[:2]])),
    ):
        fastrnn.assert_matches(module, module, inputs)


def test_what_a_call_leaves_in_the_buffers_is_judged(hardware):
    def norm(momentum):
        return nn.BatchNorm1d(4, momentum=momentum, device=hardware)

    x = torch.randn(16, 4, device=hardware)
    assert failures(fastrnn.verify(norm(0.9), norm(0.1), x)) == {"buffer['running_mean']", "buffer['running_var']"}
    frame = fastrnn.benchmark({"a": norm(0.1), "b": norm(0.1), "c": norm(0.9)}, x, nloops=2)
    train = frame.query("phase == 'train' and clock == 'wall'")
    assert (train["status"].tolist(), train["speedup"].notna().sum()) == (["ok", "ok", "wrong"], 2)


def test_every_call_starts_from_the_same_buffers():
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    layer.parametrizations.weight.original.data.normal_()
    fastrnn.assert_matches(layer, layer, torch.randn(6, 8))


def test_buffers_follow_into_a_declared_precision():
    reference = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)).eval()
    fastrnn.assert_matches(reference, reference, torch.randn(16, 3), precision="bf16")
    with pytest.raises(ValueError, match="ran in the declared bf16"):
        fastrnn.verify(torch.sin, torch.ones(3, 3).matmul, torch.randn(3, 3), precision="bf16")


def test_a_zero_gradient_may_be_as_far_off_as_the_others():
    def reference(x, gate):
        return running_sum(x) + 0 * gate

    def with_gate_gradient(size):
        return lambda x, gate: running_sum(x) + size * (gate - gate.detach())

    inputs = torch.randn(2, 400, 8).unbind()
    verdicts = [fastrnn.verify(with_gate_gradient(size), reference, inputs, regime="default") for size in (8e-6, 1e-3)]
    assert [failures(verdict) for verdict in verdicts] == [set(), {"grad gate"}]


def test_a_gradient_that_the_reference_stops_must_be_stopped():
    def reference(x):
        return x.sin(), x.cos().detach()

    assert fastrnn.verify(reference, reference, torch.randn(9)).passed
    assert failures(fastrnn.verify(lambda x: (x.sin(), x.cos()), reference, torch.randn(9))) == {"grad x"}
