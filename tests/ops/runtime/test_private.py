"""What private.py relies on in torch and Triton, and that nothing else relies on their private names."""

import ctypes
import importlib.metadata
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from fastrnn._compiler import internals
from fastrnn.ops import linear_scan
from fastrnn.ops._runtime import private

from ...helpers import ROOT
from .private_scan import private_uses

KNOWN_VERSIONS = {"torch": ["2.11", "2.13", "2.14"], "triton": ["3.6"]}
HOMES = ROOT / "fastrnn/ops/_runtime/private.py", ROOT / "fastrnn/_compiler/internals.py"


@pytest.mark.parametrize("package", KNOWN_VERSIONS)
def test_the_installed_version_is_known(package):
    version = ".".join(pytest.importorskip(package).__version__.split(".")[:2])
    if version not in KNOWN_VERSIONS[package]:
        advice = (
            f"{package} {version} is new to private.py; if this file's tests pass on a GPU, add it to KNOWN_VERSIONS"
        )
        warnings.warn(advice, stacklevel=1)
        pytest.skip(advice)


def test_importing_loads_no_compiler_and_starts_no_gpu():
    code = f"import sys, torch, {private.__name__}; print(torch.cuda.is_initialized(), *sys.modules)"
    started, *loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert (started, {"torch._dynamo", "triton"} & set(loaded)) == ("False", set())


def test_import_compiler():
    private.import_compiler()
    assert "torch._dynamo" in sys.modules and private.compiler_is_loaded()


def test_the_shapes_of_an_lstm_cell_without_biases():
    internals.load_tracing()  # tests/compiler relies on the rest of what serves the cell compiler.
    gates, c = torch.empty(3, 8, device="meta"), torch.empty(3, 2, device="meta")
    assert torch.ops.aten._thnn_fused_lstm_cell(gates, gates, c)[0].shape == (3, 2)


def test_dispatch_modes():
    seen = []

    class Watching(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(private.mutates(operator))
            return operator(*args, **(kwargs or {}))

    x = torch.ones(1)
    with Watching():
        x.sin().cos_()
        assert private.count_dispatch_modes() == 1
        with private.disable_dispatch_modes():
            x.sin()
            assert private.count_dispatch_modes() == 0
    assert seen == [False, True]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def in_dual_level(function, x):
    with forward_ad.dual_level():
        function(x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("is_inside", "run"),
    [
        (private.in_func_transform, lambda function, x: torch.vmap(function)(x)),
        (private.in_jit_trace, lambda function, x: torch.jit.trace(function, x, check_trace=False)),
        (private.in_forward_ad, in_dual_level),
        (private.is_exporting, lambda function, x: torch.export.export(Calling(function), (x,), strict=False)),
    ],
    ids=["transform", "trace", "forward mode", "export"],
)
def test_what_records_a_call(is_inside, run):
    def look():
        return is_inside(), private.is_plain_eager()

    seen = [look()]
    run(lambda x: seen.append(look()) or x + 1, torch.ones(2))
    assert [*seen, look()] == [(False, True), (True, False), (False, True)]


def test_a_dispatch_mode_is_not_plain_eager():
    with FlopCounterMode(display=False):
        assert not private.is_plain_eager()


def test_what_the_compiler_traces():
    layer = nn.Linear(1, 1)

    @private.assume_constant_result
    def untraceable():
        return len(importlib.metadata.version("torch")) > 0

    def function(x):
        is_plain = not (private.is_exporting() or private.in_func_transform() or private.is_intercepted(layer))
        return x + 1 if is_plain and untraceable() and not private.is_plain_eager() else x

    torch.compiler.reset()
    assert torch.compile(function, fullgraph=True, backend="eager")(torch.zeros(())) == 1


def test_tensors():
    x = torch.ones(2, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert (private.is_zero_tensor(zeros), private.is_zero_tensor(torch.zeros(2))) == (True, False)
    assert (private.has_python_dispatch(TwoTensor(x, x)), private.has_python_dispatch(x)) == (True, False)
    assert private.unwrap_if_dead(x) is x and not private.is_func_wrapper(x)
    assert private.tree_map_only(torch.Tensor, len, {"a": [x, "b"]}) == {"a": [2, "b"]}


def test_tracing_tensors():
    seen = []
    torch.export.export(Calling(lambda x: seen.append(type(x)) or x + 1), (torch.ones(2),), strict=False)
    assert seen[0] in private.TRACING_TENSORS


def test_modules():
    layer = nn.GRU(1, 1)
    assert private.rnn_weight_names(layer) == ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
    assert private.plain_rnn_weights(layer)[3] is layer.bias_hh_l0
    outer = nn.Sequential(layer, nn.Sequential(nn.Linear(1, 1, bias=False, device="meta")))
    assert private.parameter_devices(outer) == {x.device for x in outer.parameters()}
    assert private.linear is F.linear
    assert not private.is_intercepted(layer)
    with layer.register_forward_hook(print):  # tests/nn/test_plain.py tries the other ways.
        assert private.is_intercepted(layer)


def test_where_the_call_methods_are_defined():
    methods = [*private.call_methods(nn.Linear)]
    make_fx(lambda x: methods.extend(private.call_methods(nn.Linear)) or x + 1)(torch.ones(1))
    assert {f"{f.__globals__['__name__']}.{f.__code__.co_qualname}" for f in methods} == set(private.CALL_DEFINITIONS)


@pytest.mark.parametrize("value", ["ieee", "tf32"])
def test_fp32_precision(monkeypatch, value):
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", value)
    assert private.fp32_precision("cuda", "rnn") == value


def test_filling_new_cpu_memory():
    with private.filling_new_cpu_memory():
        assert torch.empty(100).isnan().all()
        assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("name", private._SCRIPT_SWITCHES)
def test_script_switches(name):
    first, second = (1, 2) if name.startswith(("loop", "block")) else (True, False)
    if name == "fuse_on_gpu" and not torch.backends.cuda.is_built():
        pytest.skip("a build without CUDA always reads this one as off")
    original = private.set_script_switch(name, first)
    assert (private.set_script_switch(name, second), private.set_script_switch(name, original)) == (first, second)


def test_the_extension_is_a_library():
    assert hasattr(ctypes.CDLL(private.EXTENSION_PATH), "PyInit__C")


def test_a_launch_passes_what_tritons_own_does():
    compiler, calls = pytest.importorskip("triton.compiler"), []
    kernel = SimpleNamespace(run=lambda *args: calls.append(args), function="function", packed_metadata="metadata")
    kernel._init_handles = kernel.launch_metadata = lambda *_: None
    compiler.CompiledKernel.__getitem__(kernel, (3, 1, 1))(256, 0.5, stream=7)
    private.launch_compiled(kernel, 3, 7, [256], [0.5])
    theirs, ours = calls
    assert ours == (*theirs[:7], None, None, *theirs[9:])  # Without its two hooks


@pytest.mark.gpu
def test_a_second_launch_equals_the_first():
    a, x = torch.rand(2, 37, 3, 11, device="cuda")
    first = linear_scan(a, x)
    assert torch.equal(linear_scan(a, 2 * x), 2 * first)


@pytest.mark.gpu
def test_the_current_gpu_stream_and_handle():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.current_gpu() == torch.cuda.current_device()
        assert private.current_raw_stream(private.current_gpu()) == stream.cuda_stream
        assert private.current_blas_handle() == torch.cuda.current_blas_handle()
    assert hasattr(ctypes.CDLL(private.EXTENSION_PATH), "cublasGemmEx")


@pytest.mark.gpu
def test_ending_a_pool_that_takes_no_allocations_raises():
    torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError):
        private.end_allocating_to(torch.cuda.graph_pool_handle())


def test_no_other_file_uses_a_private_name():
    files = [path for folder in ("fastrnn", "factory", "runners", "scripts") for path in (ROOT / folder).rglob("*.py")]
    files += [p for p in (ROOT / "scripts").iterdir() if p.is_file() and re.match(r"#!.*python", p.read_text())]
    uses = {path: private_uses(path.read_text()) for path in files}
    assert all(map(uses.pop, HOMES))
    assert [f"{path.relative_to(ROOT)}:{line}: {name}" for path in uses for line, name in uses[path]] == []


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "import triton._C.libtriton as ir",
        "from torch._inductor import config",
        "from torch.utils import _pytree",
        "import torch\ntorch._VF.lstm",
        "import torch as t\nt.cuda._sleep(1)",
        "from torch.autograd import forward_ad\nforward_ad._current_level",
        "import torch\nswitches: object = torch.backends\nswitches._anything",
        "import triton\ntriton.runtime.driver._active",
        "import torch\ngetattr(torch.jit, '_state')",
        "importlib.import_module('torch._dynamo')",
        "x._base",
        "getattr(x, '_version')",
        "model.layer._forward_hooks",
        "operator._schema",
        "kernel.packed_metadata",
        "vars(f)['_dynamo_marked_constant'] = True",
        "class Layer(Base):\n    def names(self): return self._flat_weights_names",
        "from torch import nn\nclass Layer(nn.Module):\n    def _apply(self): pass",
        "from torch import nn\nclass Layer(nn.Module):\n    def clear(self): self._buffers = {}",
    ],
)
def test_the_scan_finds(source):
    assert private_uses(source)


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.__version__",
        "from ._runtime import _thing",
        "row._replace(a=1)",
        "class Table:\n    def fill(self): self._values = []; return self._values",
    ],
)
def test_the_scan_allows(source):
    assert private_uses(source) == []
