import ctypes

import pytest
import torch

from fastrnn.ops._runtime import driver


@pytest.mark.gpu
def test_a_raw_call_names_its_error():
    torch.zeros(1, device="cuda")
    with pytest.raises(RuntimeError, match="reported CUDA_ERROR_INVALID_DEVICE for cuDeviceGet"):
        driver.call("cuDeviceGet", ctypes.byref(ctypes.c_int()), 1000)
