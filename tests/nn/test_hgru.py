import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastrnn.nn import BiHgru1d, Hgru1d, HgruReal1d, _hgru
from fastrnn.ops._hgru.reference import ACTIVATIONS

from ..helpers import REAL_DTYPES, assert_close, assert_golden, assert_matches, golden_cases

LAYERS = {
    "causal": Hgru1d,
    "non-causal": lambda d: Hgru1d(d, causal=False, bias=False),
    "bi": BiHgru1d,
    "real": HgruReal1d,
    "real non-causal": lambda d: HgruReal1d(d, causal=False),
}


def perturbed(layer):
    """So that no parameter is at a value, such as 0 or 1, that hides a fault."""
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            if name.startswith(("theta", "norm")):
                parameter += torch.randn_like(parameter) / 4
    return layer


def assert_layer_matches(layer, *inputs, method="forward", **options):
    layer = perturbed(layer).to(inputs[0])
    assert_matches(
        lambda m, *x: getattr(m, method)(*x), lambda m, *x: m.forward_naive(*x), *inputs, module=layer, **options
    )


@pytest.mark.parametrize("case", golden_cases("hgru1d"))
@pytest.mark.parametrize(
    ("method", "dtype"), [("forward", torch.float64), ("forward_naive", torch.float64), ("forward", torch.float32)]
)
def test_golden(device, case, method, dtype):
    config = dict(case["config"])
    kind = {"hgru1d": Hgru1d, "bihgru1d": BiHgru1d, "hgru_real1d": HgruReal1d}[case["op"]]
    layer = kind(**{key: config[key] for key in ("embed_dim", "act_fun", "causal", "bias") if key in config})
    layer.to(device, dtype).load_state_dict({key: torch.tensor(x, dtype=dtype) for key, x in case["params"].items()})
    inputs = {key: torch.tensor(x, dtype=dtype, device=device, requires_grad=True) for key, x in case["inputs"].items()}
    y = getattr(layer, method)(inputs["x"], inputs.get("lower_bound", config.get("lower_bound")))
    tolerance = case["tol"] if dtype == torch.float64 else 1e-5
    assert_golden(case, {"y": y}, inputs | dict(layer.named_parameters()), tolerance)


@pytest.mark.parametrize("kind", LAYERS)
def test_layers(device, kind):
    assert_layer_matches(LAYERS[kind](5), torch.randn(11, 2, 5, device=device), torch.rand(5, device=device))


@pytest.mark.parametrize("act_fun", ACTIVATIONS)
def test_activations(device, act_fun):
    assert_layer_matches(Hgru1d(8, act_fun), torch.randn(5, 1, 8, device=device))


@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("method", ["forward", "forward_naive", "forward_triton"])
def test_methods_agree(hardware, method, dtype):
    assert_layer_matches(Hgru1d(32), torch.randn(512, 1, 32, dtype=dtype, device=hardware), method=method)


def test_fp16_kernels(kernel_device):
    assert_layer_matches(Hgru1d(8), torch.randn(20, 2, 8, dtype=torch.float16, device=kernel_device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", REAL_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(1024, 8, 1024), (4099, 1, 520), (33, 300, 96), (5, 2, 4100)], ids=str)
def test_large_sizes(shape, dtype):
    lower_bound = torch.rand(shape[-1], device="cuda").to(dtype)
    assert_layer_matches(Hgru1d(shape[-1]), torch.randn(shape, dtype=dtype, device="cuda"), lower_bound, long_sums=True)


@pytest.mark.parametrize("T", [1, 2, 31, 63, 65, 129])
def test_lengths(device, T):
    assert_layer_matches(Hgru1d(4), torch.randn(T, 1, 4, device=device))


@pytest.mark.parametrize("T", [1000, 65537])
def test_long_sequences(hardware, T):
    def on_hardware(layer, x):
        parameters = {name: parameter.to(hardware) for name, parameter in layer.named_parameters()}
        return torch.func.functional_call(layer, parameters, x.to(hardware)).cpu()

    reference = Hgru1d.forward_naive if hardware == "cpu" else Hgru1d.forward
    assert_matches(on_hardware, reference, torch.randn(T, 1, 4), module=Hgru1d(4), long_sums=True)


@pytest.mark.parametrize("kind", ["bi", "real"])
@pytest.mark.parametrize("tiling", [(2, 4, 4, 1, 2, None), (4, 1, 4, 1, 2, 8)], ids=["runs", "segments"])
def test_state_crosses_tiles_and_segments(kernel_device, monkeypatch, kind, tiling):
    from fastrnn.ops._hgru import launch

    monkeypatch.setattr(launch, "choose_tiling", lambda *_, **__: launch.Tiling(*tiling))
    lower_bound = torch.full((5,), 0.9, device=kernel_device)
    assert_layer_matches(LAYERS[kind](5), torch.randn(27, 2, 5, device=kernel_device), lower_bound)


@pytest.mark.parametrize("kind", ["non-causal", "real"])
def test_odd_widths_are_padded_for_the_projections(kernel_device, monkeypatch, kind):
    seen, padded = [], _hgru._padded_linear
    monkeypatch.setattr(_hgru, "_LEAST_TO_PAD", (0, 0))
    monkeypatch.setattr(_hgru, "_padded_linear", lambda *given: seen.append(1) or padded(*given))
    assert_layer_matches(LAYERS[kind](13), torch.randn(9, 2, 13, device=kernel_device, dtype=torch.float16))
    assert len(seen) == 2


@given(st.sampled_from(list(LAYERS)), st.integers(1, 70), st.integers(1, 3), st.integers(3, 6))
def test_vectorised_path_matches_at_any_size(kind, T, B, d):
    assert_layer_matches(LAYERS[kind](d), torch.randn(T, B, d, dtype=torch.float64), torch.rand(d, dtype=torch.float64))


@pytest.mark.parametrize("shape", [(), (1, 1, 6), (2, 6), (7, 1, 1)], ids=str)
def test_lower_bound_broadcasts(device, shape):
    assert_layer_matches(Hgru1d(6), torch.randn(7, 2, 6, device=device), torch.rand(shape, device=device))


def test_bf16_with_a_lower_bound_near_one(hardware):
    x = torch.randn(64, 2, 32, dtype=torch.bfloat16, device=hardware)
    assert_matches(lambda m, x: m(x, 0.99), lambda m, x: m.forward_naive(x, 0.99), x, module=Hgru1d(32).to(x))


def test_gradcheck(hardware):
    layer = perturbed(BiHgru1d(2)).to(hardware, torch.float64)
    names, parameters = zip(*layer.named_parameters(), strict=True)

    def call(x, lower_bound, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), (x, lower_bound))

    x, lower_bound = torch.randn(5, 2, 2).to(parameters[0]), torch.rand(2).to(parameters[0])
    assert torch.autograd.gradcheck(call, (x.requires_grad_(), lower_bound.requires_grad_(), *parameters))


@pytest.mark.parametrize("kind", ["causal", "real"])
def test_inference_steps_equal_one_call(device, kind):
    layer, x = perturbed(LAYERS[kind](6)).to(device), torch.randn(9, 2, 6, device=device)
    state, steps = None, []
    for x_t in x:
        y, state = layer.inference(x_t, state, 0.3)
        steps.append(y)
    assert [part.shape for part in state] == [(2, 6)] * (2 if kind == "causal" else 1)
    assert_close(torch.stack(steps), layer(x, 0.3), 4e-6)


def test_autocast(hardware):
    layer, x = Hgru1d(16).to(hardware), torch.randn(40, 2, 16, device=hardware)
    with torch.autocast(hardware, torch.bfloat16):
        y = layer(x)
    exact = layer.forward_naive(x)
    assert y.dtype == torch.bfloat16
    assert_close(y, exact, 2.4e-2)
    cotangent = torch.randn_like(y)
    grads = [torch.autograd.grad(out, list(layer.parameters()), cotangent.to(out)) for out in (y, exact)]
    for actual, expected in zip(*grads, strict=True):
        assert_close(actual, expected, 2.4e-2)


def test_initial_theta():
    assert_close(Hgru1d(4).theta, torch.tensor([[[1, 1e-2, 1e-4, 1e-6]]]), 1e-7)


def test_copies_work():
    layer, x = Hgru1d(4, "1+elu"), torch.randn(3, 1, 4)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Hgru1d(4, "swish"), ValueError, "act_fun is 'swish'; expected one of silu"),
        (lambda: Hgru1d(0), ValueError, "embed_dim must be a positive integer"),
        (lambda: Hgru1d(4)(torch.ones(3, 4)), ValueError, r"x has shape \[3, 4\]; expected \[T, B, 4\]"),
        (lambda: Hgru1d(4)(torch.ones(3, 1, 4).long()), TypeError, "x has dtype torch.int64"),
        (lambda: Hgru1d(4)(torch.ones(3, 1, 4).half()), TypeError, "expected the layer's torch.float32"),
        (lambda: Hgru1d(4)(torch.ones(3, 1, 4, device="meta")), ValueError, "x is on device meta; expected cpu"),
        (lambda: Hgru1d(4)(torch.ones(3, 1, 4), torch.ones(5)), ValueError, r"lower_bound has shape \[5\]"),
        (lambda: Hgru1d(4)(torch.ones(3, 1, 4), "0"), TypeError, "lower_bound must be a number or a tensor"),
        (lambda: BiHgru1d(4).inference(torch.ones(1, 4)), ValueError, "needs a causal layer"),
        (lambda: Hgru1d(4).inference(torch.ones(1, 4), [torch.ones(2, 4)] * 2), ValueError, r"state\[0\] has shape"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("kind", [Hgru1d, HgruReal1d])
@pytest.mark.parametrize("cut", [0, 3, 5])
def test_a_prompt_is_run_once_and_decoding_goes_on(device, kind, cut):
    layer, x = perturbed(kind(6)).to(device), torch.randn(5, 2, 6, device=device, requires_grad=True)
    prompt, state = layer(x[:cut], 0.2, output_final_state=True)
    in_one = torch.cat([prompt, layer(x[cut:], 0.2, initial_state=state)])
    steps = [prompt]
    for token in x[cut:]:
        y, state = layer.inference(token, state, 0.2)
        steps.append(y[None])
    results = [
        [y, *torch.autograd.grad(y.sin().sum(), [x, *layer.parameters()], retain_graph=True)]
        for y in (layer.forward_naive(x, 0.2), in_one, torch.cat(steps))
    ]
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-5)


def test_a_state_keeps_32_bits_and_holds_no_more_memory():
    layer, x = Hgru1d(6).bfloat16(), torch.randn(5, 2, 6).bfloat16()
    y, state = layer(x, output_final_state=True)
    assert y.dtype == torch.bfloat16 and [part.untyped_storage().nbytes() for part in state] == [4 * 2 * 6] * 2


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (Hgru1d(4, causal=False), {"output_final_state": True}, "needs a causal layer"),
        (BiHgru1d(4), {"initial_state": [torch.zeros(2, 4)] * 2}, "needs a causal layer"),
        (Hgru1d(4), {"initial_state": [torch.zeros(2, 4)]}, "initial_state must be None or a list of 2"),
        (HgruReal1d(4), {"initial_state": [torch.zeros(1, 4)]}, r"initial_state\[0\] has shape \[1, 4\]"),
    ],
)
def test_bad_states(layer, options, message):
    with pytest.raises(ValueError, match=message):
        layer(torch.zeros(3, 2, 4), **options)
