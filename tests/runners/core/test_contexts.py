import pytest
import torch

from fastrnn.runner import DisableCuDNN, DummyContext, RNNRunner, get_nn_runners, nn_runners
from fastrnn.runners._core.contexts import ScriptSettings, tf32_switches


def test_runners_unpack_to_three():
    name, creator, context = get_nn_runners("aten")[0]
    assert (name, creator, context) == ("aten", nn_runners["cudnn"].creator, DisableCuDNN)
    assert tuple(RNNRunner("mine", creator, DummyContext)) == ("mine", creator, DummyContext)
    with pytest.raises(KeyError, match="nearest is 'jit'"):
        get_nn_runners("jti")


def test_cudnn_comes_back_after_an_error():
    with pytest.raises(ZeroDivisionError), DisableCuDNN():
        assert not torch.backends.cudnn.enabled
        raise ZeroDivisionError
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("enabled", [False, True])
def test_tf32_is_one_setting_and_is_restored(enabled):
    def switches():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return matmul.fp32_precision, cudnn.rnn.fp32_precision, matmul.allow_tf32, cudnn.allow_tf32

    before = switches()
    with tf32_switches(enabled):
        assert switches() == (*["tf32" if enabled else "ieee"] * 2, enabled, enabled)
    assert switches() == before


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_the_callers_matmul_precision_is_restored(precision):
    with tf32_switches(False):
        torch.set_float32_matmul_precision(precision)
        with tf32_switches(False):
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == precision


def test_script_settings_are_restored():
    def switches():
        profiling = torch._C._jit_set_profiling_mode(True)
        torch._C._jit_set_profiling_mode(profiling)
        return torch._C._jit_texpr_fuser_enabled(), profiling, torch._C._jit_get_te_cuda_pointwise_block_size()

    before = switches()
    with ScriptSettings("none", "simple", block_size=64).applied():
        assert switches() == (False, False, 64)
    assert switches() == before
