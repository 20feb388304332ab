"""The layer under PyTorch's other tools, in lower precision, and on a GPU."""

import copy
import functools
import io
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from examples import cells
from fastrnn._compiler.stepped import blocks, replay, step_product
from fastrnn.nn import Recurrent

from ..helpers import ROOT
from .support import Cell, H, assert_same, check, loop, outcome, prepared, rnn, sequence
from .test_changes import branches, counts, normalises


def error(results, truth):
    pairs = zip(tree_leaves(results), tree_leaves(truth), strict=True)
    return max(((x.double() - y).norm() / y.norm()).item() for x, y in pairs)


@pytest.mark.parametrize("autocast", [False, True], ids=["cast", "autocast"])
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(cells.ResetLstm, torch.bfloat16), (cells.NormGru, torch.float16), (cells.AttentionDecoder, torch.bfloat16)],
)
def test_low_precision_is_as_accurate_as_the_loop(kind, dtype, autocast, hardware):
    cell = kind(32).to(hardware, dtype)
    inputs = prepared(cell.example(20, 4), dtype, hardware)
    exact = copy.deepcopy(cell).double()
    truth = outcome(functools.partial(loop, exact), exact, *prepared(inputs, torch.float64, hardware))
    if autocast:
        cell, inputs = cell.float(), prepared(inputs, torch.float32, hardware)
    casting, layer = torch.autocast(hardware, dtype, enabled=autocast), Recurrent(cell, backend="stepped")
    theirs = outcome(casting(functools.partial(loop, cell)), cell, *inputs)
    for _ in range(3):
        ours = outcome(casting(layer), cell, *inputs)
        assert tree_map(lambda x: x.dtype, ours) == tree_map(lambda x: x.dtype, theirs)
        assert error(ours, truth) < 2 * error(theirs, truth)


@pytest.mark.parametrize("norm", [nn.GroupNorm(2, H), nn.BatchNorm1d(H).eval()], ids=["group", "batch"])
def test_norms_under_autocast(norm, hardware):
    cell = Cell(lambda m, x, h: rnn(m, m.norm(m.a(x)), m.norm(m.b(h))), norm=copy.deepcopy(norm)).to(hardware)
    casting, inputs = torch.autocast(hardware, torch.bfloat16), sequence(T=4, dtype=torch.float32, device=hardware)
    ours, theirs = (outcome(casting(Recurrent(cell, backend=name)), cell, *inputs) for name in ("stepped", "pytorch"))
    assert_same(ours, theirs, 0.1)


def test_the_first_call_leaves_distributions_checking_their_arguments():
    code = """if True:
        import torch
        from fastrnn.nn import Recurrent
        Recurrent(torch.nn.GRUCell(2, 2), backend="stepped")(torch.randn(9, 3, 2))
        print(torch.distributions.Distribution._validate_args)
        torch.compile(torch.sin, backend="eager")
        print(torch.distributions.Distribution._validate_args)
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split() == ["True", "False"]


def test_copies_and_pickles_have_their_own_weights():
    layer = check(cell := cells.LiGru(H).double(), *sequence())
    assert [name for name, _ in layer.named_parameters()] == [f"cell.{name}" for name, _ in cell.named_parameters()]
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        other.cell.u.weight.data.mul_(2)
        check(other.cell, *sequence(), layer=other)
    check(cell, *sequence(), layer=layer)


def test_threads(place):
    kinds = [cells.LiGru(H).double().to(place), Cell(rnn).double().to(place)]
    jobs = [(kinds[i % 2], *sequence(T=20 + i, device=place)) for i in range(8)]
    expected = [outcome(functools.partial(loop, cell), cell, xs, h) for cell, xs, h in jobs]

    def work(job):
        with torch.cuda.stream(stream := torch.cuda.Stream() if place == "cuda" else None):
            results = [outcome(Recurrent(job[0], backend="stepped"), *job) for _ in range(3)]
            if stream:
                stream.synchronize()
        return results

    if place == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(work, jobs)), [[result] * 3 for result in expected])


def test_ddp(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        cell, (xs, h) = cells.LiGru(H).double(), sequence()
        model = nn.parallel.DistributedDataParallel(Recurrent(cell, backend="stepped"), bucket_cap_mb=1e-5)
        for _ in range(2):
            model(xs, h)[0].sum().backward()
    finally:
        distributed.destroy_process_group()
    expected = torch.autograd.grad(2 * loop(cell, xs, h)[0].sum(), list(cell.parameters()))
    assert_same(tuple(p.grad for p in cell.parameters()), expected)


def compiled(layer, **options):
    torch.compiler.reset()
    sizes = []

    def backend(module, inputs):
        def count(graph, _):
            sizes.append(len(graph.graph.nodes))
            return graph.forward

        return torch._dynamo.backends.common.aot_autograd(fw_compiler=count)(module, inputs)

    return torch.compile(layer, backend=backend, **options), sizes


@pytest.mark.filterwarnings("ignore:.*make_boxed_func")
@pytest.mark.parametrize("kind", [cells.ResetLstm, cells.Spiking, cells.AttentionDecoder])
def test_compiling_does_not_unroll(kind):
    cell = kind(H).double()
    model, sizes = compiled(Recurrent(cell), fullgraph=True)
    for T, B in (200, 3), (7, 4), (9, 5):
        inputs = prepared(cell.example(T, B))
        assert_same(outcome(model, cell, *inputs), outcome(functools.partial(loop, cell), cell, *inputs))
    assert len(sizes) == 4 and max(sizes) < 150


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiling_follows_changes_and_options(backend):
    torch.compiler.reset()
    cell = Cell(lambda m, x, h: rnn(m, x * m.scale, h), scale=1.0).double()
    layer, (xs, h) = Recurrent(cell, batch_first=True, reverse=True), sequence(T=3, B=3)
    model = torch.compile(layer, backend=backend, fullgraph=True)
    for cell.scale in 0.5, 0.25, 2.0:
        ours, theirs = (functools.partial(run, lengths=torch.tensor([3, 1, 2])) for run in (model, layer))
        assert_same(outcome(ours, cell, xs, h), outcome(theirs, cell, xs, h))


@pytest.mark.parametrize("function", [branches, counts, normalises])
def test_compiling_a_cell_that_needs_the_loop(function):
    torch.compiler.reset()
    ours = Cell(function, count=0, norm=nn.BatchNorm1d(H)).double()
    theirs, inputs = copy.deepcopy(ours), sequence()
    model = torch.compile(Recurrent(ours), backend="aot_eager")
    assert_same(outcome(model, ours, *inputs), outcome(functools.partial(loop, theirs), theirs, *inputs))
    assert_same((ours.count, dict(ours.state_dict())), (theirs.count, dict(theirs.state_dict())))


def test_compiling_is_the_first_use():
    code = """if True:
        import sys, torch
        from fastrnn.nn import Recurrent
        layer, x = Recurrent(torch.nn.GRUCell(2, 2)), torch.randn(9, 3, 2)
        assert "torch._dynamo" not in sys.modules
        y, _ = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
        print(torch.allclose(y, layer(x)[0], atol=1e-6))
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "True"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tool", ["export", "strict export", "jit.trace", "make_fx"])
def test_tracers_record_pytorchs_own_operations(tool):
    layer, inputs = Recurrent(cells.LiGru(H).double()), sequence()
    if tool == "jit.trace":
        torch.jit.save(torch.jit.trace(layer, inputs), file := io.BytesIO())
        traced = torch.jit.load(io.BytesIO(file.getvalue()))
    else:
        traced = (
            make_fx(layer)(*inputs)
            if tool == "make_fx"
            else torch.export.export(layer, inputs, strict=tool != "export").module()
        )
    assert "fastrnn" not in traced.code
    with torch.no_grad():
        assert_same(tuple(traced(*(inputs := sequence()))), loop(layer.cell, *inputs))


def test_where_the_compiler_is_off_or_the_device_is_meta():
    layer = check(cell := Cell(rnn).double(), *sequence())
    with torch.compiler.set_stance("force_eager"):
        check(cell, *sequence(), layer=layer, backend="pytorch (")
    check(cell, *sequence(), layer=layer)
    assert layer.to("meta")(*sequence(device="meta"))[0].shape == (5, 3, H)


def test_a_forced_back_end_leaves_no_trace_behind():
    layer = Recurrent(cell := Cell(rnn).double())
    for _ in range(2):
        with torch.compiler.set_stance("default", force_backend="eager"):
            check(cell, *sequence(), layer=layer, backend="pytorch (set_stance", calls=2)
        check(cell, *sequence(), layer=layer)


def test_only_a_new_trace_goes_through_torch_compile(monkeypatch):
    calls, compile_ = [], torch.compile

    def counting(*args, **options):
        compiled = compile_(*args, **options)
        return lambda *inputs: calls.append(1) or compiled(*inputs)

    monkeypatch.setattr(torch, "compile", counting)
    layer = check(cell := Cell(rnn).double(), *sequence(), calls=3)
    assert len(calls) == 1
    torch.compiler.reset()
    check(cell, *sequence(), layer=layer, calls=3)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch.backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"),
        (torch.backends.cuda.matmul, "allow_fp16_accumulation"),
        (torch.backends.cudnn, "enabled"),
        (torch.backends.cudnn, "deterministic"),
    ],
)
def test_a_switch_among_kernels_calls_for_other_graphs(owner, name):
    before, value = replay._settings(), getattr(owner, name)
    setattr(owner, name, not value)
    try:
        assert replay._settings() != before
    finally:
        setattr(owner, name, value)


@pytest.mark.parametrize("reverse", [False, True])
def test_blocks_of_two_lengths_share_their_carries_and_sums(reverse, place, monkeypatch):
    monkeypatch.setattr(blocks, "LONGEST_GRAPH", 16)
    cell = cells.Lstm(H).double().to(place)
    ours, theirs = (Recurrent(cell, reverse=reverse, backend=name) for name in ("stepped", "pytorch"))
    for T, B in (35, 3), (35, 3), (35, 5), (19, 4), (35, 4), (35, 3):
        inputs = prepared(cell.example(T, B), device=place)
        assert_same(outcome(ours, cell, *inputs), outcome(theirs, cell, *inputs))


def on_gpu(kind, T=40, B=8, width=64):
    cell = kind(width).cuda()
    return cell, Recurrent(cell, backend="stepped"), prepared(cell.example(T, B), torch.float32, "cuda")


@pytest.mark.gpu
def test_inside_a_callers_cuda_graph():
    cell, layer, (xs, state) = on_gpu(cells.Lstm)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        outcome(layer, cell, xs, state)
    with torch.cuda.graph(graph, stream=stream):
        results = outcome(layer, cell, xs, state)
    results = tree_map(torch.Tensor.detach, results)
    for _ in range(2):
        xs.data.normal_(), cell.hh.weight.data.mul_(0.9)
        graph.replay()
        assert_same(results, outcome(functools.partial(loop, cell), cell, xs, state), 1e-5)
        assert_same(results, outcome(layer, cell, xs, state), 1e-5)


@pytest.mark.gpu
def test_the_graphs_follow_the_precision_switch():
    cell, layer, inputs = on_gpu(cells.Lstm)
    exact = copy.deepcopy(cell).double()
    truth = outcome(functools.partial(loop, exact), exact, *prepared(inputs, device="cuda"))
    for precision, lowest, highest in ("tf32", 1e-5, 1e-2), ("ieee", 0, 5e-6), ("tf32", 1e-5, 1e-2):
        torch.backends.cuda.matmul.fp32_precision = precision
        assert all(lowest < error(outcome(layer, cell, *inputs), truth) < highest for _ in range(3))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_under_inductor(mode):
    torch.compiler.reset()
    cell, layer, inputs = on_gpu(cells.Lstm)
    model, expected = (
        torch.compile(layer, fullgraph=True, mode=mode),
        outcome(functools.partial(loop, cell), cell, *inputs),
    )
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(outcome(model, cell, *inputs), expected, 1e-5)


@pytest.mark.gpu
def test_memory_stops_growing():
    cell, layer, _ = on_gpu(cells.LiGru)
    used = []
    for _ in range(4):
        for T in range(1, 51):
            outcome(layer, cell, *prepared(cell.example(3 * T, T % 20 + 1), torch.float32, "cuda"))
        used.append(torch.cuda.memory_reserved())
    assert used[-1] == used[-2]


@pytest.mark.gpu
def test_a_capture_that_fails_is_reported_and_spoils_nothing(monkeypatch):
    cell, layer, inputs = on_gpu(cells.Lstm)
    block = replay._Slot._block
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="without CUDA graphs"):
        patch.setattr(replay._Slot, "_block", lambda *args: (inputs[0].sum().item(), block(*args)))
        results = outcome(layer, cell, *inputs)
    assert_same(results, outcome(functools.partial(loop, cell), cell, *inputs), 1e-5)
    assert "without CUDA graphs" in layer.backend(*inputs)
    cell, layer, inputs = on_gpu(cells.Lstm)
    check(cell, *inputs, layer=layer, tolerance=1e-5, calls=3)
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize(
    ("M", "K", "N", "tile"), [(3, 5, 7, (16, 32)), (33, 300, 65, (32, 32)), (16, 256, 64, (16, 16))]
)
def test_the_steps_product(M, K, N, tile, kernel_device):
    if kernel_device == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("the kernel is for Hopper")
    a, weight = torch.randn(M, K, device=kernel_device), torch.randn(N, K, device=kernel_device)
    assert error(step_product.launch(a, weight, tile), a.double() @ weight.double().t()) < 4e-4  # Truncated: 8e-4
    a[0, 0], a[1, 1] = torch.nan, torch.inf
    result = step_product.launch(a, weight, tile)
    assert result[0].isnan().all() and result[1].isinf().all() and result[2:].isfinite().all()


def test_the_steps_product_compiles_for_hopper():
    pytest.importorskip("triton")
    code = """if True:
        import torch
        from fastrnn._compiler.stepped import step_product
        from tests.ahead_of_time import compiling_for
        with compiling_for(90) as kernels:
            step_product.launch(torch.empty(64, 512), torch.empty(2048, 512), (32, 32))
        print(*[kernel.metadata.shared for kernel in kernels.values()])
    """
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)) <= 227 * 1024
