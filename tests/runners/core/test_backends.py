import pytest
import torch

from fastrnn.factory._case import Case
from fastrnn.runners import nn_runners
from fastrnn.runners._core.contexts import ScriptSettings
from fastrnn.runners._core.runner import Instance
from fastrnn.runners._timing.clocks import wall_clock


@pytest.fixture
def cpu_fuser():
    """The fuser's slow interpreter, which needs no LLVM."""
    before = torch._C._jit_can_fuse_on_cpu(), torch._C._jit_get_te_must_use_llvm_cpu()
    torch._C._jit_override_can_fuse_on_cpu(True)
    torch._C._jit_set_te_must_use_llvm_cpu(False)
    yield
    torch._C._jit_override_can_fuse_on_cpu(before[0])
    torch._C._jit_set_te_must_use_llvm_cpu(before[1])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(("fuser", "label"), [("te", "TorchScript (fused)"), ("none", "TorchScript (not fused)")])
def test_fusion_is_reported_as_it_happens(cpu_fuser, hardware, fuser, label, inference):
    case = Case.of(seqLength=3, inputSize=4, hiddenSize=4, miniBatch=2, device=hardware)
    with ScriptSettings(fuser).applied():
        instance = Instance(nn_runners["jit"], case)
        for _ in range(5):
            wall_clock(instance, inference)()
        with torch.set_grad_enabled(not inference):
            assert instance.runner.backend(instance.bundle, case) == label
