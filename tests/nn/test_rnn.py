"""LSTM and GRU against torch.nn's, on both paths."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves

from fastrnn.nn import GRU, LSTM

from ..helpers import transposing_saved_tensors
from .rnn_helpers import (
    FP32,
    H,
    I,
    as_hx,
    assert_like_torch,
    assert_same,
    call,
    cells,
    original,
    random_state,
)

# LSTM(1, 1) with weights 0.5 and no biases, on three ones.
KNOWN_Y = [0.1742697187, 0.3090589306, 0.4071906551]


def known_layer(device, **options):
    layer = LSTM(1, 1, device=device, **options)
    for name, parameter in layer.named_parameters():
        nn.init.constant_(parameter, 0.5 if name.startswith("weight") else 0)
    return layer


def assert_values(actual, expected, tolerance=1e-6):
    assert actual.flatten().tolist() == pytest.approx(expected, abs=tolerance)


def test_gradients_and_saved_tensors_whose_memory_is_unusual(rnn_device):
    layer, x = LSTM(I, H, device=rnn_device), torch.randn(4, 2, I, device=rnn_device, requires_grad=True)
    assert not torch.autograd.grad(layer(x)[0].sgn().sum(), x)[0].any()
    if layer.backend(x).startswith("cuda"):
        expected = torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()])
        with transposing_saved_tensors():
            assert_same(torch.autograd.grad(layer(x)[0].sum(), [x, *layer.parameters()]), expected)


def test_known_values_and_gradient_in_eval_mode(rnn_device):
    x = torch.ones(3, 1, 1, device=rnn_device, requires_grad=True)
    y, (_, c) = known_layer(rnn_device).eval()(x)
    c.sum().backward()
    assert_values(y, KNOWN_Y)
    assert_values(c, [0.7230616145])
    assert_values(x.grad, [0.2181280599, 0.2884628359, 0.3439763101])


def test_known_values_with_unsorted_lengths(rnn_device):
    layer, (a, b, c) = known_layer(rnn_device, bidirectional=True), KNOWN_Y
    y, h, _ = call(layer, torch.ones(3, 3, 1, device=rnn_device), lengths=[1, 3, 2])
    assert_values(h[0], [a, c, b])
    assert_values(y[0, :, 1], [a, c, b])


def test_known_values_with_full_dropout(rnn_device):
    layer, x = known_layer(rnn_device, num_layers=2, dropout=1.0), torch.ones(3, 1, 1, device=rnn_device)
    assert_values(layer(x)[0], [0, 0, 0])
    assert_values(layer.eval()(x)[0], [0.0236458695, 0.0613642765, 0.1058952771])


def test_known_values_in_bf16(rnn_device):
    y, _ = known_layer(rnn_device, dtype=torch.bfloat16)(torch.ones(3, 1, 1, device=rnn_device).bfloat16())
    assert y.dtype == torch.bfloat16
    assert_values(y, KNOWN_Y, 5e-3)


def test_known_values_under_autocast(cuda_kernel_device):
    layer, x = known_layer(cuda_kernel_device), torch.ones(3, 1, 1, device=cuda_kernel_device)
    with torch.autocast(cuda_kernel_device, torch.bfloat16):
        assert_values(layer(x)[0], KNOWN_Y, 5e-3)


@cells
@pytest.mark.parametrize(
    ("options", "shape", "batch"),
    [
        pytest.param({}, (4, 2, I), (2,), id="plain"),
        pytest.param({"num_layers": 3}, (4, 2, I), (2,), id="layers"),
        pytest.param({"num_layers": 2, "bidirectional": True}, (4, 2, I), (2,), id="bidirectional"),
        pytest.param({"num_layers": 2, "bias": False}, (4, 2, I), (2,), id="no bias"),
        pytest.param({"batch_first": True}, (2, 4, I), (2,), id="batch first"),
        pytest.param({"bidirectional": True}, (4, I), (), id="unbatched"),
        pytest.param({"batch_first": True}, (4, I), (), id="unbatched, batch first"),
        pytest.param({}, (1, 1, I), (1,), id="one step"),
    ],
)
def test_options_with_initial_states(rnn_device, kind, options, shape, batch):
    layer = kind(I, H, device=rnn_device, **options)
    assert_like_torch(layer, torch.randn(shape, device=rnn_device), *random_state(layer, *batch))


@cells
@pytest.mark.parametrize("lengths", [[2, 5, 1, 5], [5, 3, 3, 1]], ids=["unsorted", "sorted"])
@pytest.mark.parametrize("with_state", [True, False])
def test_packed(rnn_device, kind, lengths, with_state):
    layer = kind(I, H, 2, batch_first=True, bidirectional=True, device=rnn_device)
    state = random_state(layer, 4) if with_state else []
    x = torch.randn(5, 4, I, device=rnn_device)
    assert_like_torch(layer, x, *state, lengths=lengths, enforce_sorted=lengths[0] == 5)


@given(
    kind=st.sampled_from([LSTM, GRU]),
    layers=st.integers(1, 2),
    flags=st.fixed_dictionaries(dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans())),
    width=st.integers(1, 9),
    lengths=st.lists(st.integers(1, 5), min_size=1, max_size=9),
    form=st.sampled_from(["packed", "batched", "unbatched"]),
    with_state=st.booleans(),
)
def test_any_configuration(cuda_kernel_device, kind, layers, flags, width, lengths, form, with_state):
    torch.manual_seed(0)
    layer = kind(width, H, layers, device=cuda_kernel_device, **flags)
    batch = () if form == "unbatched" else (len(lengths),)
    x = torch.randn(max(lengths), *batch, width, device=cuda_kernel_device)
    if form == "batched" and layer.batch_first:
        x = x.transpose(0, 1)
    state = random_state(layer, *batch) if with_state else []
    assert_like_torch(layer, x, *state, lengths=lengths if form == "packed" else None)


@pytest.mark.parametrize(("kind", "result"), [(LSTM, 0), (LSTM, 1), (LSTM, 2), (GRU, 0), (GRU, 1)])
def test_gradient_of_one_summed_result(rnn_device, kind, result):
    layer = kind(I, H, bidirectional=True, device=rnn_device)
    x = torch.randn(4, 2, I, device=rnn_device)
    assert_like_torch(layer, x, *random_state(layer, 2), use=lambda *given: call(*given)[result].sum(0))


@cells
@pytest.mark.parametrize(
    "restride",
    [lambda x: x.repeat_interleave(2, -1)[..., ::2], lambda x: x.transpose(0, -1).contiguous().transpose(0, -1)],
    ids=["sliced", "transposed"],
)
def test_strided_arguments_and_a_stride_zero_gradient(cuda_kernel_device, kind, restride):
    layer = kind(I, H, bidirectional=True, device=cuda_kernel_device)
    inputs = [torch.randn(4, 2, I, device=cuda_kernel_device), *random_state(layer, 2)]

    def step(change, cotangent):
        leaves = [change(x.detach()).requires_grad_() for x in inputs]
        weights = {name: change(w.detach()).requires_grad_() for name, w in layer.named_parameters()}
        results = tree_leaves(torch.func.functional_call(layer, weights, (leaves[0], as_hx(leaves[1:]))))
        return results, torch.autograd.grad(results, [*leaves, *weights.values()], [cotangent(y) for y in results])

    assert_same(step(restride, lambda y: y.new_ones(()).expand_as(y)), step(torch.clone, torch.ones_like), FP32)


@cells
def test_backward_twice_changes_nothing(rnn_device, kind):
    layer, x = kind(H, H, device=rnn_device), torch.randn(4, 2, H, device=rnn_device)
    leaves, g = [t.requires_grad_() for t in (x, *random_state(layer, 2))], torch.randn_like(x)
    before = [t.detach().clone() for t in (g, *leaves)]
    expected = torch.autograd.grad(call(original(layer), *leaves)[0] + x, leaves, g)
    y = call(layer, *leaves)[0] + x
    layer(x / 2)  # A second forward must not disturb what the first one saved.
    for _ in range(2):
        assert_same(torch.autograd.grad(y, leaves, g, retain_graph=True), expected, FP32)
    assert_same([g, *leaves], before)


@cells
@pytest.mark.parametrize("trained", ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"])
def test_one_trained_parameter(cuda_kernel_device, kind, trained):
    layer = kind(I, H, device=cuda_kernel_device).requires_grad_(False)
    x, parameter = torch.randn(3, 2, I, device=cuda_kernel_device), getattr(layer, trained).requires_grad_()
    assert_same(*[torch.autograd.grad(m(x)[0].square().sum(), parameter) for m in (layer, original(layer))], FP32)


@cells
def test_training_in_chunks_with_a_carried_state(rnn_device, kind):
    ours = kind(I, H, device=rnn_device)
    theirs, x = copy.deepcopy(original(ours)), torch.randn(9, 2, I, device=rnn_device)
    for layer in ours, theirs:
        optimiser, state = torch.optim.SGD(layer.parameters(), lr=0.1), []
        for chunk in x.split(3):
            y, *state = call(layer, chunk, *state)
            optimiser.zero_grad()
            y.square().sum().backward()
            # Clipping edits gradients in place, which is wrong if two of them share memory.
            nn.utils.clip_grad_norm_(layer.parameters(), 0.5)
            optimiser.step()
            for part in state:
                part.detach_()  # Refused for a view.
    assert_same(list(ours.parameters()), list(theirs.parameters()), FP32)


@cells
def test_editing_the_final_state_leaves_the_output(rnn_device, kind):
    with torch.no_grad():
        y, *state = call(kind(I, H, device=rnn_device), torch.randn(3, 2, I, device=rnn_device))
    before = y.clone()
    for part in state:
        part.zero_()
    assert torch.equal(y, before)


@cells
def test_dropout_follows_the_seed(rnn_device, kind):
    layer, x = kind(I, H, 2, dropout=0.5, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)

    def seeded(seed):
        torch.manual_seed(seed)
        return layer(x)[0]

    assert torch.equal(seeded(1), seeded(1))
    assert not torch.equal(seeded(1), seeded(2))


def test_dropout_is_scaled_and_only_between_layers(cuda_kernel_device):
    stack = GRU(I, H, 2, dropout=0.5, device=cuda_kernel_device)
    first, second = nn.GRU(I, H, device=cuda_kernel_device), nn.GRU(H, H, device=cuda_kernel_device)
    for layer, weights in zip((first, second), stack.all_weights, strict=True):
        layer.load_state_dict(dict(zip(layer.state_dict(), weights, strict=True)))
    x = torch.randn(3, 2, I, device=cuda_kernel_device)
    middle, h_first = first(x)
    torch.manual_seed(1)
    y, h_second = second(F.dropout(middle, 0.5))
    torch.manual_seed(1)
    assert_same(stack(x), (y, torch.cat([h_first, h_second])), FP32)


@cells
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_saves_nothing(rnn_device, kind, mode):
    layer, x, saved = kind(I, H, 2, device=rnn_device), torch.randn(3, 2, I, device=rnn_device), []
    with mode(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        results = call(layer, x)
    assert not saved
    assert not any(y.requires_grad for y in results)
    assert_same(results, call(original(layer), x), FP32)


@cells
@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing(cuda_kernel_device, kind, reentrant):
    layer = kind(I, H, device=cuda_kernel_device)
    x = torch.randn(3, 2, I, device=cuda_kernel_device, requires_grad=True)
    torch.utils.checkpoint.checkpoint(lambda x: layer(x)[0], x, use_reentrant=reentrant).sum().backward()
    leaves = [x, *layer.parameters()]
    assert_same([leaf.grad for leaf in leaves], torch.autograd.grad(layer(x)[0].sum(), leaves))


@pytest.mark.parametrize(("kind", "dtype"), [(LSTM, torch.float16), (GRU, torch.bfloat16)], ids=str)
def test_autocast_takes_mixed_dtypes(cuda_kernel_device, kind, dtype):
    layer, x = kind(I, H, 2, device=cuda_kernel_device), torch.randn(4, 2, I, device=cuda_kernel_device).to(dtype)

    def use(layer, x, *state):
        with torch.autocast(cuda_kernel_device, dtype, enabled=isinstance(layer, kind)):
            results = call(layer, x, *state)
        assert {y.dtype for y in results} == {x.dtype}
        return results

    assert_like_torch(layer, x, *random_state(layer, 2), use=use)


@cells
def test_nan_stays_in_its_sequence(rnn_device, kind):
    layer, x = kind(I, H, bidirectional=True, device=rnn_device), torch.randn(4, 3, I, device=rnn_device)
    x[1, 1, 0] = torch.nan
    results = call(layer, x.requires_grad_())
    for tensor in *results, *torch.autograd.grad(results[0].sum(), x):
        assert tensor.isnan().any(0).any(-1).tolist() == [False, True, False]


@cells
def test_empty_batch(rnn_device, kind):
    layer, x = kind(I, H, device=rnn_device), torch.randn(4, 0, I, device=rnn_device, requires_grad=True)
    y, *state = call(layer, x)
    y.sum().backward()
    assert (y.shape, state[0].shape, x.grad.shape) == ((4, 0, H), (1, 0, H), x.shape)


@cells
def test_construction_and_checkpoints_equal_torch(kind):
    arguments = I, H, 2, False, True, 0.25, True
    torch.manual_seed(1)
    ours = kind(*arguments)
    torch.manual_seed(1)
    theirs = getattr(nn, kind.__name__)(*arguments)
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())
    assert isinstance(ours, type(theirs))


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@cells
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_are_independent(rnn_device, kind, duplicate):
    layer, x = kind(I, H, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)
    expected, twin = layer(x), duplicate(layer)
    layer.reset_parameters()
    assert type(twin) is kind
    assert_same(twin(x), expected)


def drop_weights(layer):
    raw = layer._parameters.pop("weight_hh_l0")
    layer.weight_hh_l0 = F.dropout(raw, 0.5)


def other_weights(layer):
    return {name: torch.randn_like(weight) / 4 for name, weight in layer.state_dict().items()}


def normalise_weights(layer):
    parametrizations.weight_norm(layer, "weight_hh_l0")
    layer.parametrizations.weight_hh_l0.original0.data *= 2


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda m: m.weight_hh_l0.data.mul_(2), id="through data"),
        pytest.param(lambda m: setattr(m, "weight_hh_l0", nn.Parameter(m.weight_hh_l0 * 2)), id="new parameter"),
        pytest.param(lambda m: m.load_state_dict(other_weights(m)), id="loaded"),
        pytest.param(lambda m: m.load_state_dict(other_weights(m), assign=True), id="assigned"),
        pytest.param(lambda m: prune.l1_unstructured(m, "weight_hh_l0", 0.5), id="pruned"),
        drop_weights,
        normalise_weights,
    ],
)
def test_changed_weights_are_used(rnn_device, change):
    ours, x = LSTM(I, H, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)
    theirs, before = copy.deepcopy(original(ours)), ours(x)[0]
    results = []
    for layer in ours, theirs:
        raw = layer.weight_hh_l0
        torch.manual_seed(1)
        change(layer)
        y = layer(x)[0]
        results.append([y, torch.autograd.grad(y.sum(), [raw, *layer.parameters()], materialize_grads=True)])
    assert_same(*results, FP32)
    assert not torch.allclose(results[0][0], before)


def test_an_edit_of_torchs_own_list_of_weights_is_used(rnn_device):
    layer, x = LSTM(I, H, device=rnn_device), torch.randn(3, 2, I, device=rnn_device)
    halved = copy.deepcopy(layer)
    halved.weight_hh_l0.data /= 2
    layer._flat_weights[1] = layer.weight_hh_l0 / 2
    assert_same(layer(x), halved(x), FP32)
