import copy
import random
import re

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.testing._internal.distributed.fake_pg import FakeStore

from fastrnn.nn import GRU, LSTM, Hgru1d, Recurrent, describe

from .rnn_helpers import FP32, H, I, assert_same


def rows(*arguments, **keywords):
    header, *lines = (tuple(re.split(r"  +", line)) for line in describe(*arguments, **keywords).splitlines())
    assert header == ("module", "class", "calls", "path")
    return lines


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.ours, self.theirs, self.cell = LSTM(I, H), nn.GRU(H, H), nn.RNNCell(H, H)
        self.compiled, self.hgru, self.spare = Recurrent(nn.GRUCell(H, H), backend="stepped"), Hgru1d(H), GRU(I, H)

    def forward(self, x):
        x = self.theirs.forward(self.ours(x)[0])[0]
        x = self.hgru(self.compiled(torch.stack([self.cell(step) for step in x]))[0])
        return self.hgru.inference(x[0])


def test_each_kind_of_module_has_its_path_and_the_reason():
    ours, theirs, cell, *others = rows(Mixed(), torch.randn(3, 2, I))
    assert ours == ("ours", "LSTM", "1", "pytorch (cpu)")
    assert theirs[:3] == ("theirs", "GRU", "1") and "fastrnn.nn.convert" in theirs[3]
    assert cell[:3] == ("cell", "RNNCell", "3") and "fastrnn.nn.Recurrent" in cell[3]
    assert others == [
        ("compiled", "Recurrent", "1", "stepped (cpu)"),
        ("hgru", "Hgru1d", "1", "pytorch (cpu)"),
        ("hgru", "Hgru1d", "1", "pytorch (one step of decoding)"),
        ("spare", "GRU", "0", "not called"),
    ]


def test_watching_keeps_hgru_on_its_kernels(kernel_device):
    ((*_, path),) = rows(Hgru1d(4).to(kernel_device), torch.randn(3, 2, 4, device=kernel_device))
    assert path.startswith("triton")


def test_a_subclass_with_its_own_arguments_and_two_paths(cuda_kernel_device):
    class Twice(GRU):
        def forward(self, *, batch):
            super().forward(batch["x"])
            return super().forward(batch["x"][:, :0])

    layer, x = Twice(I, H, device=cuda_kernel_device), torch.randn(3, 2, I, device=cuda_kernel_device)
    assert layer.backend(x).startswith("cuda")
    paths = layer.backend(x), "pytorch (empty input)"
    assert rows(layer, batch={"x": x}) == [("(model)", "Twice", "1", path) for path in paths]


class Restless(nn.Module):
    """Changes all that a forward can."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.rnn = nn.Embedding(5, I, max_norm=0.1), nn.BatchNorm1d(2), GRU(I, H, 2, dropout=0.5)
        self.register_buffer("steps", torch.zeros(1))
        self.register_buffer("grown", torch.zeros(1))
        self.h, self.history, self.generator, self.fails = None, [], torch.Generator(), False

    def forward(self, tokens):
        y, h = self.rnn(self.norm(self.embed(tokens)), self.h)
        self.h, self.steps, self.seen = h.detach(), self.steps + 1, True
        self.grown.resize_(len(self.grown) + 1).fill_(1)
        self.history.append(random.random() + np.random.rand() + torch.rand(1, generator=self.generator))
        y.sum().backward()
        tokens.zero_()
        if self.fails:
            raise KeyError("the model's own")
        return y


def state_of(model):
    generators = torch.get_rng_state(), model.generator.get_state(), random.getstate()[1], np.random.get_state()[1:3]
    grads = [parameter.grad for parameter in model.parameters()]
    return copy.deepcopy([model.state_dict(), grads, model.h, model.history, generators])


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_nothing_changes(has_run, fails):
    model, tokens = Restless(), torch.full((3, 2), 4)
    if has_run:
        model(torch.full((3, 2), 1))
    model.fails = fails
    before, buffers, names = state_of(model), list(model.buffers()), [list(vars(part)) for part in model.modules()]
    if fails:
        with pytest.raises(KeyError, match="the model's own"):
            describe(model, tokens)
    else:
        assert rows(model, tokens) == [("rnn", "GRU", "1", "pytorch (cpu)")]
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)
    assert all(new is old for new, old in zip(model.buffers(), buffers, strict=True))
    assert [list(vars(part)) for part in model.modules()] == names
    assert tokens.eq(4).all()


def test_a_backward_may_be_waiting():
    model, x = nn.Sequential(nn.BatchNorm1d(2), GRU(I, H)), torch.randn(3, 2, I)
    loss = model(x)[0].sum()
    expected = torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    describe(model, x + 1)
    assert_same(torch.autograd.grad(loss, list(model.parameters())), expected)


def test_unusual_tensors_and_inference_mode():
    layer = GRU(I, H)
    layer.kept = torch.eye(2).to_sparse(), torch.ones(1, device="meta"), torch.ones(1).expand(3), torch.ones(0)
    with torch.inference_mode():
        x = torch.full((3, 2, I), torch.nan)
        inside = rows(layer, x)
    with torch.no_grad():
        assert rows(layer, x) == inside == [("(model)", "GRU", "1", "pytorch (cpu)")]


def test_a_lazy_module_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(I), GRU(I, H))
    assert rows(model, torch.randn(3, 2, 7)) == [("1", "GRU", "1", "pytorch (cpu)")]
    assert model[0].has_uninitialized_params()


def test_a_compiled_model_is_described_and_runs_as_before():
    model, x = nn.Sequential(Hgru1d(I), Recurrent(nn.GRUCell(I, H))), torch.randn(3, 2, I)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = compiled(x)
    assert [path for *_, path in rows(compiled, x)] == ["pytorch (cpu)", "stepped (cpu)"]
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled(x), expected, FP32)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2), nn.GRU(I, H)))
    ((name, kind, calls, path),) = rows(model, torch.randn(3, 2, I))
    assert (name, kind, calls) == ("1", "GRU", "?") and "TorchScript" in path
    assert not any(buffer.any() for name, buffer in model.named_buffers() if "var" not in name)


def test_a_distributed_model_trains_on():
    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        layer, x = LSTM(I, H), torch.randn(3, 2, I)
        model = nn.parallel.DistributedDataParallel(layer)
        model.register_comm_hook(None, noop_hook)  # A fake group reduces nothing.
        assert rows(model, x) == [("module", "LSTM", "1", "pytorch (cpu)")]
        model(x)[0].sum().backward()
        assert_same(layer.weight_hh_l0.grad, torch.autograd.grad(layer(x)[0].sum(), layer.weight_hh_l0)[0], FP32)
    finally:
        distributed.destroy_process_group()


def test_no_recurrent_module_and_no_module():
    assert describe(nn.Linear(I, H), torch.ones(I)) == "The model has no recurrent module."
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got function"):
        describe(lambda: None)


def test_hgru_with_a_state_is_counted(kernel_device):
    layer, x = Hgru1d(4).to(kernel_device), torch.randn(3, 2, 4, device=kernel_device)
    path = layer.backend(x, output_final_state=True)
    assert rows(layer, x, output_final_state=True) == [("(model)", "Hgru1d", "1", path)]


def test_expanded_tensors_are_restored():
    layer, count = GRU(I, H), torch.zeros(1)
    layer.counts = count.expand(3)
    layer.register_forward_hook(lambda *_: count.add_(1))
    rows(layer, torch.full((I,), torch.nan).expand(3, 2, I))
    assert layer.counts.tolist() == [0, 0, 0]
