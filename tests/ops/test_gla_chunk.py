"""The chunked kernels. Most tests share one K and V, since each new pair is compiled anew on a GPU."""

from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import logsigmoid

from fastrnn.ops import _gla, gla
from fastrnn.ops.head_first import fused_chunk_gla
from fastrnn.runners._core.contexts import tf32_switches

from ..helpers import TOLERANCE, assert_close, assert_golden, assert_matches, golden_cases

BF16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # The interpreter has none.
every_precision = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BF16], ids=str)
pytestmark = pytest.mark.usefixtures("poisoned")


@pytest.fixture
def split_time(monkeypatch):
    monkeypatch.setattr("fastrnn.ops._gla.chunk.count_segments", lambda *_: 3)


def draw(device, dtype=torch.float16, B=1, T=70, H=1, K=8, V=3, sequences=None, strength=1 / 16):
    """q, k, v, gk and the initial state."""
    q, k, gk = (torch.randn(B, T, H, K, device=device) for _ in range(3))
    v, state = torch.randn(B, T, H, V, device=device), torch.randn(sequences or B, H, K, V, device=device)
    return [*(x.to(dtype) for x in (q, k, v, logsigmoid(gk) * strength)), state]


def sixteen_bits(device):
    return torch.bfloat16 if device == "cuda" else torch.float16


def chunked(q, k, v, gk, state, **options):
    return gla(q, k, v, gk, initial_state=state, output_final_state=True, mode="chunk", **options)


def exact(*inputs, **options):
    """In float64 this is the PyTorch path, which test_gla.py holds to the slow reference."""
    assert inputs[0].dtype == torch.float64
    return chunked(*inputs, **options)


def assert_chunks_match(*inputs, **options):
    assert_matches(lambda *x: chunked(*x, **options), lambda *x: exact(*x, **options), *inputs)


def step(attention, inputs, cotangents):
    leaves = [x.detach().requires_grad_() for x in inputs]
    outputs = attention(*leaves)
    cotangents = [g.to(y.dtype) for g, y in zip(cotangents, outputs, strict=True)]
    return [*(y.detach() for y in outputs), *torch.autograd.grad(outputs, leaves, cotangents)]


def both_steps(inputs):
    """Ours and float64's o, final state, dq, dk, dv, dgk and initial state's gradient."""
    cotangents = torch.randn_like(inputs[2]), torch.randn_like(inputs[4])
    return step(chunked, inputs, cotangents), step(exact, [x.double() for x in inputs], cotangents)


def mix_gates(gk):
    """Every head and channel has its own strength, with resets among them, and the second chunk is mild."""
    strengths = torch.tensor([1e-5, 1, 16, 500], device=gk.device)[torch.randint(4, gk.shape[2:])]
    mixed = (gk * strengths).masked_fill(torch.rand_like(gk) < 0.01, -torch.inf).to(gk.dtype)
    mixed[:, 64:128] = gk[:, 64:128]
    return mixed


@every_precision
@pytest.mark.parametrize("reverse", [False, True])
def test_a_gate_of_any_strength_for_each_head(kernel_device, dtype, reverse):
    q, k, v, gk, state = draw(kernel_device, dtype, T=150, H=3, sequences=3)
    gk = gk[..., :1] * torch.tensor([1e-3, 1, 300], device=kernel_device, dtype=dtype)[:, None]
    gk[:, 20, 1] = -torch.inf
    assert_chunks_match(q, k, v, gk, state, reverse=reverse, cu_seqlens=torch.tensor([0, 0, 131, 150]))


@pytest.mark.gpu
@every_precision
@pytest.mark.parametrize("sizes", [(128, 128), (60, 100), (256, 256), (16, 64)], ids=str)
def test_head_gates_at_real_widths(dtype, sizes):
    q, k, v, gk, state = draw("cuda", dtype, 2, 333, 3, *sizes)
    assert_chunks_match(q, k, v, gk[..., 0], state)


@pytest.mark.parametrize("case", golden_cases("gla"))
def test_golden(kernel_device, case):
    config = case["config"]
    leaves = {name: torch.tensor(x, device=kernel_device, requires_grad=True) for name, x in case["inputs"].items()}
    shared = {"scale": config["scale"], "output_final_state": config["output_final_state"]}
    if config["layout"] == "B,H,T,D":
        o, second = fused_chunk_gla(**leaves, **shared, causal=config["causal"])
    else:
        offsets = config["cu_seqlens"] and torch.tensor(config["cu_seqlens"], device=kernel_device)
        options = {"reverse": config["reverse"], "state_v_first": config["state_v_first"], "cu_seqlens": offsets}
        o, second = gla(**leaves, **shared, **options, mode="chunk")
    assert_golden(case, {"o": o, "final_state" if config["causal"] else "o_reverse": second}, leaves, case["tol"])


@every_precision
def test_lengths(kernel_device, dtype):
    slow = kernel_device == "cpu" and dtype == torch.float32
    for T in (1, 2, 31, 65) if slow else (1, 2, 31, 63, 64, 65, 129, 1000):
        assert_chunks_match(*draw(kernel_device, dtype, T=T), scale=0.3)


@every_precision
def test_mixed_gates_in_both_directions(kernel_device, dtype):
    q, k, v, gk, state = draw(kernel_device, dtype, T=150, H=2)
    for reverse in False, True:
        assert_chunks_match(q, k, v, mix_gates(gk), state, reverse=reverse)


@settings(max_examples=8)
@given(T=st.integers(1, 200), strength=st.sampled_from([0, 1e-4, 0.5, 1.4, 1.6, 8]), reverse=st.booleans())
def test_any_length_and_strength(kernel_device, T, strength, reverse):
    """Strengths near 1.5 put chunks on both sides of the limit of mild gates."""
    assert_chunks_match(*draw(kernel_device, T=T, strength=strength), reverse=reverse)


@pytest.mark.parametrize(("dtype", "gate"), [(torch.float32, -30), (torch.float16, -6), (torch.bfloat16, -30)], ids=str)
def test_strong_gates_keep_the_digits_of_their_tiny_gradient(kernel_device, dtype, gate):
    for T in 1, 2, 130:
        q, k, v, gk, state = draw(kernel_device, dtype, T=T)
        assert_chunks_match(q, k, v, torch.full_like(gk, gate), state)
    o, _ = chunked(q, k, v, torch.full_like(gk, -30), state)
    assert_close(o, 8**-0.5 * (q.float() * k).sum(-1, keepdim=True) * v, TOLERANCE[dtype])


@every_precision
def test_a_reset_equals_two_runs_and_has_no_gradient(kernel_device, dtype):
    *inputs, state = draw(kernel_device, dtype, T=140)
    before, _ = chunked(*(x[:, :75].clone() for x in inputs), state)
    after, _ = chunked(*(x[:, 75:].clone() for x in inputs), state * 0)
    for reset in torch.tensor([-1e30, -torch.inf]).to(dtype).unique():  # In fp16 they are the same.
        inputs[3][:, 75] = reset
        actual, expected = both_steps([*inputs, state])
        assert_close(actual[0], torch.cat((before, after), 1), TOLERANCE[dtype])
        assert_close(actual[5], expected[5], TOLERANCE[dtype])
        assert not actual[5][:, 75].any()


def test_odd_widths_and_fp32_gates_at_the_front_of_nans(kernel_device):
    def padded(*inputs):
        return chunked(*(torch.cat((x.flatten(), x.new_empty(8192)))[: x.numel()].view_as(x) for x in inputs))

    q, k, v, _, state = draw(kernel_device, sixteen_bits(kernel_device), T=140, K=60, V=100)
    gk = draw(kernel_device, torch.float32, T=140, K=60)[3]
    assert_matches(padded, exact, q, k, v, mix_gates(gk), state)


def test_no_gates_and_no_states(kernel_device):
    def plain(q, k, v):
        return gla(q, k, v, mode="chunk")[0]

    assert_matches(plain, plain, *draw(kernel_device, sixteen_bits(kernel_device), H=2)[:3])


def test_inputs_of_different_dtypes(kernel_device):
    q, k, v, gk, state = draw(kernel_device, torch.float32, T=130)
    assert_chunks_match(q.half(), k, v.double(), mix_gates(gk).double(), state.half())


def test_fp16_states_may_pass_its_range(kernel_device):
    q, k, v, gk, state = draw(kernel_device, T=130, strength=1e-3)
    inputs = [q / 4096, k.abs() * 100, v.abs() * 100, gk, state]
    results = chunked(*inputs)
    assert results[1].min() > torch.finfo(torch.float16).max
    for actual, expected in zip(results, exact(*(x.double() for x in inputs)), strict=True):
        assert_close(actual, expected, TOLERANCE[torch.float16])


@pytest.mark.filterwarnings("ignore:.*encountered in matmul")  # Scores above the diagonal overflow, and are dropped.
@pytest.mark.parametrize("size", [1e-8, 1e6])
def test_small_and_large_values_at_the_limit_of_mild_gates(kernel_device, size):
    q, k, v, gk, state = draw(kernel_device, torch.float32, T=128)
    with tf32_switches(True):
        results = both_steps([q * size, k * size, v * size, torch.full_like(gk, -1.2), state * size**2])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, TOLERANCE[torch.float16])


def test_loss_of_the_final_state_alone(kernel_device):
    assert_matches(lambda *x: chunked(*x)[1].sum(), lambda *x: exact(*x)[1].sum(), *draw(kernel_device))


@pytest.mark.parametrize("mode", ["chunk", "recurrent"])
def test_negated_views_and_a_gradient_of_zeros_that_has_no_memory(kernel_device, mode):
    def attend(q, k, v, gk, state):
        o, final = gla(q, k, torch._neg_view(v), gk, initial_state=state, output_final_state=True, mode=mode)
        return o.sgn(), final

    assert_matches(attend, attend, *draw(kernel_device, T=3))


def test_saved_tensors_may_come_back_with_other_strides(kernel_device):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        assert_chunks_match(*draw(kernel_device, T=3))


def test_carrying_the_state_without_gradients_equals_one_call(kernel_device):
    *inputs, state = draw(kernel_device, T=100)
    whole, final = chunked(*inputs, state.clone().requires_grad_())
    for start, end in pairwise([0, 1, 66, 100]):
        o, state = chunked(*(x[:, start:end].clone() for x in inputs), state)
        assert_close(o, whole[:, start:end], TOLERANCE[torch.float16])
    assert_close(state, final, TOLERANCE[torch.float16])


@every_precision
def test_time_split_across_programs(kernel_device, split_time, dtype):
    for B, T, H, reverse in (2, 20, 2, False), (1, 270, 1, True):
        assert_chunks_match(*draw(kernel_device, dtype, B=B, T=T, H=H, strength=1 / 256), reverse=reverse)


@pytest.mark.parametrize("dtype", [torch.float16, BF16], ids=str)
def test_packed_sequences(kernel_device, dtype, request):
    for offsets, H, reverse in [
        ([0, 0, 5, 5, 9], 2, False),
        ([0, 64, 65, 65, 260], 2, True),
        ([0, 63, 200, 256, 256], 1, False),
    ]:
        inputs = draw(kernel_device, dtype, T=offsets[-1], H=H, sequences=4)
        inputs[4] = inputs[4].mT
        packed = torch.tensor(offsets, device="cpu" if reverse else kernel_device, dtype=torch.int32)
        assert_chunks_match(*inputs, cu_seqlens=packed, reverse=reverse, state_v_first=True)
        request.getfixturevalue("split_time")


def test_nan_stays_in_its_sequence(kernel_device):
    for index in range(4):
        inputs = draw(kernel_device, T=20, sequences=3)
        inputs[index][:, 7] = torch.nan
        inputs[4] = inputs[4].mT
        packed = torch.tensor([0, 5, 12, 20], device=kernel_device, dtype=torch.int32)
        o, _ = chunked(*(x.requires_grad_() for x in inputs), cu_seqlens=packed, state_v_first=True)
        assert o[:, 7].isnan().all() and o[:, :5].isfinite().all() and o[:, 12:].isfinite().all()


@pytest.mark.parametrize("offsets", [[0, 170, 3, 200], [-5, 4, 4, 10**6], [70, 72, 80, 140]], ids=str)
def test_unchecked_offsets_are_made_to_rise_and_leave_zeros(kernel_device, monkeypatch, offsets):
    monkeypatch.setattr(_gla.offsets, "check_offset_values", lambda *_: None)  # As for offsets on a GPU.
    *inputs, state = draw(kernel_device, T=200, H=2, sequences=3)
    given_offsets = torch.tensor(offsets, device=kernel_device, dtype=torch.int32)
    rising = given_offsets.clamp(0, 200).cummax(0).values
    start, end = rising[0].item(), rising[-1].item()

    def covered(*x):
        o, final = exact(*(y[:, start:end] for y in x[:4]), x[4], cu_seqlens=rising - start, state_v_first=True)
        return torch.nn.functional.pad(o, (0, 0, 0, 0, start, 200 - end)), final

    assert_matches(lambda *x: chunked(*x, cu_seqlens=given_offsets, state_v_first=True), covered, *inputs, state.mT)


def test_head_first(kernel_device):
    def head_first(q, k, v, gk, state):
        return fused_chunk_gla(q, k, v, gk, None, -1, state, causal=False)

    *inputs, state = draw(kernel_device, B=2, H=3)
    assert_matches(head_first, head_first, *(x.transpose(1, 2).contiguous() for x in inputs), state)


@pytest.mark.parametrize(
    ("sizes", "dtype", "tf32", "options", "path"),
    [
        ({}, torch.float16, False, {}, "chunk, tf32"),
        ({}, torch.float32, True, {}, "chunk, tf32"),
        ({}, torch.float32, False, {}, "recurrent: exact fp32"),
        ({}, torch.float32, False, {"mode": "chunk"}, "chunk, tf32x3"),
        ({"T": 1}, torch.float16, False, {}, "recurrent: few tokens"),
        ({}, torch.float16, False, {"mode": "recurrent"}, "recurrent"),
        ({}, torch.float16, False, {"mode": "chunk", "gv": True}, "recurrent: gv"),
        ({"V": 257}, torch.float16, False, {"mode": "chunk"}, "recurrent: K or V above 256"),
    ],
)
def test_backend_names_what_runs(kernel_device, monkeypatch, sizes, dtype, tf32, options, path):
    ran = []
    monkeypatch.setattr("fastrnn.ops._gla.chunk.forward", lambda op, precision, _: ran.append(f"chunk, {precision}"))
    monkeypatch.setattr("fastrnn.ops._gla.recurrent.forward", lambda *_: ran.append("recurrent"))
    q, k, v, *_ = draw(kernel_device, dtype, **sizes)
    options = options | {"gv": v if "gv" in options else None}
    with tf32_switches(tf32):
        gla(q, k, v, **options)
        assert _gla.backend(q, k, v, **options).label.endswith(f" ({path})")
    assert ran == [path.partition(":")[0]]


def test_compiled_with_changing_lengths(kernel_device):
    torch.compiler.reset()
    compiled = torch.compile(chunked, fullgraph=True, backend="aot_eager", dynamic=True)
    for T in 70, 130:
        inputs = draw(kernel_device, T=T)
        cotangents = torch.randn_like(inputs[2]), torch.randn_like(inputs[4])
        assert all(map(torch.equal, step(compiled, inputs, cotangents), step(chunked, inputs, cotangents)))


def test_compiled_code_follows_the_tf32_switch(kernel_device):
    def attend(q, k, v, gk, state):
        return gla(q, k, v, gk, initial_state=state)[0]

    torch.compiler.reset()
    compiled, inputs = torch.compile(attend, fullgraph=True, backend="eager"), draw(kernel_device, torch.float32, T=16)
    for tf32 in True, False:
        with tf32_switches(tf32):
            assert torch.equal(compiled(*inputs), attend(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [
        (128, 128, torch.bfloat16),
        (256, 192, torch.bfloat16),
        (128, 128, torch.float16),
        (200, 256, torch.float16),
        (256, 136, torch.float32),
    ],
    ids=str,
)
def test_wide_heads_match_and_repeat_exactly(K, V, dtype):
    q, k, v, gk, state = draw("cuda", dtype, B=2, T=2100, H=3, K=K, V=V)
    inputs = [q, k, v, torch.cat((gk[:1], mix_gates(gk[1:]))), state]
    assert_chunks_match(*inputs)
    cotangents = torch.randn_like(v), torch.randn_like(state)
    first = step(chunked, inputs, cotangents)
    for _ in range(200):
        assert all(map(torch.equal, step(chunked, inputs, cotangents), first))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("K", "V", "dtype"),
    [(64, 64, torch.bfloat16), (128, 32, torch.bfloat16), (32, 64, torch.bfloat16), (64, 64, torch.float32)],
    ids=str,
)
def test_the_remaining_tile_shapes(K, V, dtype):
    """Each compiles to other tensor-core instructions, which the interpreter never sees."""
    q, k, v, gk, state = draw("cuda", dtype, B=2, T=200, H=2, K=K, V=V)
    if K != V:  # One load takes rows of both q and k, and must not assume that k is aligned as q is.
        k = k.new_empty(k.numel() + 1)[1:].view_as(k).copy_(k)
    with tf32_switches(True):
        results = both_steps([q, k, v, torch.cat((gk[:1], mix_gates(gk[1:]))), state])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected, max(TOLERANCE[dtype], TOLERANCE[torch.float16]))


@pytest.mark.gpu
def test_absolute_limits_in_fp32():
    """The interpreter cannot show these, since tensor cores truncate their sums."""
    shape = (4, 4, 512, 128)
    inputs = [*torch.randn(3, *shape, device="cuda"), logsigmoid(torch.rand(shape, device="cuda"))]
    cotangents, both_ways = torch.rand(2, *shape, device="cuda"), partial(fused_chunk_gla, causal=False)
    results = step(both_ways, inputs, cotangents), step(both_ways, [x.double() for x in inputs], cotangents)
    errors = [(actual - expected).abs().max().item() for actual, expected in zip(*results, strict=True)]
    assert max(errors[:5]) <= 1e-5 and errors[5] <= 1e-4, errors


@pytest.mark.gpu
@every_precision
def test_the_gates_gradient_does_not_drift(dtype):
    for T, strength in (32768, 1 / 16), (32768, 8), (65537, 1 / 1024):
        actual, expected = both_steps(draw("cuda", dtype, T=T, strength=strength))
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, TOLERANCE[dtype])
        errors = (actual[5] - expected[5]).square()
        assert errors[:, :4096].mean() < 4 * errors[:, -8192:-4096].mean()


@pytest.mark.gpu
def test_more_heads_than_a_grid_axis_holds():
    assert_chunks_match(*draw("cuda", torch.bfloat16, B=22000, T=5, H=3))


@pytest.mark.gpu
def test_packed_sequences_never_wait_for_the_gpu():
    *inputs, state = draw("cuda", torch.bfloat16, T=200, sequences=2)
    packed = torch.tensor([0, 70, 200], device="cuda", dtype=torch.int32)
    inputs, cotangents = [*inputs, state.mT], (torch.randn_like(inputs[2]), torch.randn_like(state.mT))

    def run():
        return step(lambda *x: chunked(*x, cu_seqlens=packed, state_v_first=True), inputs, cotangents)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    inputs[3].mul_(128)
    packed[1] = 131
    graph.replay()
    assert all(map(torch.equal, replayed, run()))
