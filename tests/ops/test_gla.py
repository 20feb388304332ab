from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import logsigmoid

from fastrnn.ops import gla
from fastrnn.ops._gla.reference import gla_reference
from fastrnn.ops.head_first import fused_recurrent_gla, naive_recurrent_gla

from ..helpers import REAL_DTYPES, assert_close, assert_golden, assert_matches, golden_cases


def draw(B=1, T=9, H=1, K=4, V=3, dtype=torch.float32, device="cpu", sequences=None):
    """q, k, v, gk, gv and the initial state."""
    q, k, gk = torch.randn(3, B, T, H, K, device=device)
    v, gv = torch.randn(2, B, T, H, V, device=device)
    state = torch.randn(sequences or B, H, K, V, device=device)
    return [x.to(dtype) for x in (q, k, v, logsigmoid(gk) / 8, logsigmoid(gv) / 8, state)]


def ours(q, k, v, gk=None, gv=None, state=None, **options):
    return gla(q, k, v, gk, gv, initial_state=state, output_final_state=True, mode="recurrent", **options)


def reference(q, k, v, gk=None, gv=None, state=None, **options):
    return gla_reference(q, k, v, gk, gv, initial_state=state, **options)


def assert_gla_matches(*inputs, **options):
    assert_matches(lambda *x: ours(*x, **options), lambda *x: reference(*x, **options), *inputs)


@pytest.mark.parametrize("case", golden_cases("gla"))
def test_golden(device, case):
    config = case["config"]
    leaves = {name: torch.tensor(x, device=device, requires_grad=True) for name, x in case["inputs"].items()}
    shared = {"scale": config["scale"], "output_final_state": config["output_final_state"]}
    if config["layout"] == "B,H,T,D":
        calls = [
            fused_recurrent_gla(**leaves, **shared, causal=config["causal"]),
            naive_recurrent_gla(**leaves, causal=config["causal"]),
        ]
    else:
        offsets = config["cu_seqlens"] and torch.tensor(config["cu_seqlens"], device=device)
        options = {"reverse": config["reverse"], "state_v_first": config["state_v_first"], "cu_seqlens": offsets}
        calls = [gla(**leaves, **shared, **options)]
    for o, second in calls:
        assert_golden(case, {"o": o, "final_state" if config["causal"] else "o_reverse": second}, leaves, case["tol"])


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("gates", ["", "k", "v", "kv"])
def test_gates_and_directions(device, gates, reverse):
    q, k, v, gk, gv, state = draw(B=2, T=19, H=2, device=device)
    assert_gla_matches(q, k, v, gk if "k" in gates else None, gv if "v" in gates else None, state, reverse=reverse)


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
def test_dtypes(device, dtype):
    inputs = draw(T=21, dtype=dtype, device=device)
    o, state = ours(*inputs)
    assert (o.dtype, state.dtype) == (dtype, torch.float32)
    assert_gla_matches(*inputs, scale=0.3)


@pytest.mark.parametrize("T", [1, 2, 31, 63, 65, 129, 1000])
def test_lengths(device, T):
    assert_gla_matches(*draw(T=T, device=device)[:4])


def test_65537_steps(hardware):
    def on_hardware(*inputs):
        return [y.cpu() for y in ours(*(x.to(hardware) for x in inputs))]

    # The CPU case vouches for the PyTorch path, which spares the GPU case the slow reference.
    assert_matches(on_hardware, reference if hardware == "cpu" else ours, *draw(T=65537)[:4])


@pytest.mark.parametrize(("K", "V"), [(8, 3), (60, 100), (1, 1)])
def test_odd_widths_never_read_past_the_gates(device, K, V):
    def at_front_of_nans(x):
        return torch.cat((x.flatten(), x.new_full((4096,), torch.nan)))[: x.numel()].view_as(x)

    def padded(q, k, v, gk, gv, state):
        return ours(q, k, v, at_front_of_nans(gk), at_front_of_nans(gv), state)

    assert_matches(padded, reference, *draw(T=3, K=K, V=V, device=device))


@given(st.integers(1, 140), st.sampled_from([1e-3, 1, 300]), st.booleans(), st.booleans())
def test_vectorised_path_matches_for_any_length_and_decay(T, strength, reverse, has_gv):
    q, k, v, gk, gv, state = draw(B=2, T=T, H=2, dtype=torch.float64)
    assert_gla_matches(q, k, v, gk * strength, gv if has_gv else None, state, reverse=reverse)


def test_gradcheck(hardware):
    inputs = [x.requires_grad_() for x in draw(T=5, K=2, dtype=torch.float64, device=hardware)]
    assert torch.autograd.gradcheck(ours, inputs)


def test_strong_gates_keep_only_the_current_token(device):
    q, k, v, *_ = draw(T=130, device=device)
    gk = torch.full_like(k, -30)
    assert_close(ours(q, k, v, gk)[0], 0.5 * (q * k).sum(-1, keepdim=True) * v, 1e-6)
    assert_gla_matches(q, k, v, gk)


@pytest.mark.parametrize("reset", [-1e30, -torch.inf])
def test_a_reset_equals_two_runs(device, reset):
    inputs = draw(T=20, device=device)[:4]
    inputs[3][:, 11] = reset
    parts = [ours(*(x[:, part] for x in inputs))[0] for part in (slice(11), slice(11, None))]
    assert_close(ours(*inputs)[0], torch.cat(parts, 1), 1e-6)
    assert_gla_matches(*inputs)


def test_stepping_equals_one_call(device):
    *inputs, state = draw(T=5, device=device)
    whole, final = ours(*inputs, state)
    for t in range(5):
        o, state = ours(*(x[:, t : t + 1] for x in inputs), state)
        assert_close(o, whole[:, t : t + 1], 2e-6)
    assert_close(state, final, 1e-6)


def test_reverse_equals_flip_scan_flip(device):
    inputs = draw(T=21, device=device)[:5]
    assert_close(ours(*inputs, reverse=True)[0], ours(*(x.flip(1) for x in inputs))[0].flip(1), 1e-6)


def test_loss_of_the_final_state_alone(device):
    assert_matches(lambda *x: ours(*x)[1].sum(), lambda *x: reference(*x)[1].sum(), *draw(device=device))


def test_results_may_be_edited_in_place(device):
    def edited(*inputs):
        return [y.mul_(2) for y in ours(*inputs)]

    assert_matches(edited, lambda *x: [2 * y for y in reference(*x)], *draw(device=device))


def test_state_v_first(device):
    def transposed(*inputs):
        o, state = ours(*inputs[:5], inputs[5].mT, state_v_first=True)
        return o, state.mT

    assert_matches(transposed, reference, *draw(H=2, device=device))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("offsets", [[0, 0, 5, 5, 9], [0, 17, 18, 53, 53]], ids=str)
def test_packed_sequences(device, offsets, reverse):
    def separately(*inputs):
        runs = [
            reference(*(x[:, start:end] for x in inputs[:5]), inputs[5][n : n + 1], reverse=reverse)
            for n, (start, end) in enumerate(pairwise(offsets))
        ]
        return torch.cat([o for o, _ in runs], 1), torch.cat([state for _, state in runs])

    packed = torch.tensor(offsets, device=device, dtype=torch.int32 if reverse else torch.int64)
    inputs = draw(T=offsets[-1], H=2, sequences=4, device=device)
    assert_matches(lambda *x: ours(*x, cu_seqlens=packed, reverse=reverse), separately, *inputs)


@pytest.mark.parametrize(
    ("offsets", "message"), [([0, 6, 4, 9], "falls from 6 to 4"), ([0, 4, 8], "T = 9"), ([1, 9], "runs from 1")]
)
def test_bad_offsets_on_the_host(device, offsets, message):
    with pytest.raises(ValueError, match=message):
        gla(*draw(device=device)[:4], cu_seqlens=torch.tensor(offsets))


def test_head_first(device):
    def time_first(q, k, v, gk, gv, state):
        inputs = [x.transpose(1, 2) for x in (q, k, v, gk, gv)]
        return reference(*inputs, state)[0].transpose(1, 2), reference(*inputs, reverse=True)[0].transpose(1, 2)

    *inputs, state = draw(B=2, T=7, H=3, device=device)
    inputs = [x.transpose(1, 2).contiguous() for x in inputs]
    assert_matches(lambda *x: fused_recurrent_gla(*x[:5], -1, x[5], causal=False), time_first, *inputs, state)
    assert fused_recurrent_gla(*inputs)[1] is None


def test_absolute_limits_in_fp32(hardware):
    shape = (4, 4, 512, 128)
    inputs = [*torch.randn(3, *shape, device=hardware), logsigmoid(torch.rand(shape, device=hardware))]
    cotangents = list(torch.rand(2, *shape, device=hardware))
    results = []
    for attention in fused_recurrent_gla, naive_recurrent_gla:
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = attention(*leaves, causal=False)
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, cotangents)])
    for actual, expected, limit in zip(*results, [1e-5] * 5 + [1e-4], strict=True):
        assert (actual - expected).abs().max() <= limit


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.ones(9, 1, 4)}, ValueError, r"q has shape \[9, 1, 4\]; expected \[B, T, H, K\]"),
        ({"k": torch.ones(1, 9, 1, 5)}, ValueError, r"k has shape .*expected \[1, 9, 1, 4\]"),
        ({"v": torch.ones(1, 8, 1, 3)}, ValueError, r"v has shape .*expected \[1, 9, 1, 3\]"),
        ({"gv": torch.ones(1, 9, 1, 4)}, ValueError, "gv has shape"),
        ({"gk": torch.ones(1, 9, 1, 4, dtype=torch.int32)}, TypeError, "gk has dtype torch.int32"),
        ({"v": torch.ones(1, 9, 1, 3, device="meta")}, ValueError, "v is on device meta; expected cpu"),
        ({"initial_state": torch.ones(1, 1, 3, 4)}, ValueError, r"initial_state .*expected \[1, 1, 4, 3\]"),
        ({"cu_seqlens": torch.tensor([0.0, 9.0])}, TypeError, "cu_seqlens has dtype"),
        ({"cu_seqlens": torch.tensor([9])}, ValueError, "cu_seqlens has shape"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale must be a number"),
        ({"mode": "fast"}, ValueError, "mode is 'fast'; expected one of auto, chunk, recurrent"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        gla(**dict(zip("qkv", draw(), strict=False)) | change)


@pytest.mark.parametrize("mode", ["chunk", "recurrent"])
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 5, 3, 1)], ids=str)
def test_a_gate_for_each_head(device, shape, mode):
    q, k, v, *_ = draw(2, 5, 3, device=device)
    assert_matches(
        lambda q, k, v, g: gla(q, k, v, g, mode=mode)[0],
        lambda q, k, v, g: gla_reference(q, k, v, g.view(2, 5, 3, 1).expand_as(k))[0],
        *(q, k, v, -torch.rand(shape, device=device)),
    )


def test_a_gate_for_each_head_beside_value_gates(device):
    q, k, v = (torch.randn(1, 19, 2, width, device=device) for width in (11, 11, 70))
    assert_matches(
        lambda *inputs: gla(*inputs, reverse=True)[0],
        lambda *inputs: gla_reference(*inputs, reverse=True)[0],
        *(q, k, v, -torch.rand_like(k[..., :1]), -torch.rand_like(v)),
    )
